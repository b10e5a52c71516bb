package bench_test

import (
	"flag"
	"fmt"
	"math"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/moe"
	"github.com/sluice/sluice/moe/train"
	"github.com/sluice/sluice/ops"
)

var (
	trainGB     = flag.Float64("train-gb", 0.5, "the size of the experts in BenchmarkTrainStreamed, of which the arena holds an eighth")
	trainTokens = flag.Int("train-tokens", 256, "the tokens in each of its steps")
	trainDir    = flag.String("train-dir", "", "where stores keep their working files (default the temporary folder)")
)

const learningRate = 1e-3

// A stepFunc takes one training step towards an output of zero, and returns the loss before it.
type stepFunc func(tb testing.TB, x *tensor.Dense) float32

// meanSquare makes the mean square of y the graph's cost, and returns where each run leaves it.
func meanSquare(tb testing.TB, y *gorgonia.Node, wrt ...*gorgonia.Node) *gorgonia.Value {
	cost, loss := gorgonia.Must(gorgonia.Mean(gorgonia.Must(gorgonia.Square(y)))), new(gorgonia.Value)
	gorgonia.Read(cost, loss)
	_, err := gorgonia.Grad(cost, wrt...)
	check(tb, err)
	return loss
}

// stockStep trains as one must in a static graph of stock ops: every expert takes every token, and
// the router's weights, worked out in plain Go, zero what was not chosen.
func stockStep(tb testing.TB, w layerWeights, tokens int, solver gorgonia.Solver) stepFunc {
	m, g := newStockMoE(tb, w), gorgonia.NewGraph()
	x := gorgonia.NewMatrix(g, tensor.Float32, gorgonia.WithShape(tokens, w.hidden), gorgonia.WithName("x"))
	var y *gorgonia.Node
	var parameters gorgonia.Nodes
	masks := make([][]float32, w.experts)
	for expert := range masks {
		times := func(x *gorgonia.Node, part int) *gorgonia.Node {
			weight := gorgonia.NodeFromAny(g, m.weights[expert][part], gorgonia.WithName(fmt.Sprint("weight ", expert, part)))
			parameters = append(parameters, weight)
			return gorgonia.Must(gorgonia.Mul(x, weight))
		}
		masks[expert] = make([]float32, tokens*w.width)
		h := gorgonia.NodeFromAny(g, tensor.New(tensor.WithShape(tokens, w.width), tensor.WithBacking(masks[expert])),
			gorgonia.WithName(fmt.Sprint("mask ", expert)))
		gate := times(x, 0)
		for _, factor := range []*gorgonia.Node{gate, gorgonia.Must(gorgonia.Sigmoid(gate)), times(x, 1)} {
			h = gorgonia.Must(gorgonia.HadamardProd(h, factor))
		}
		if out := times(h, 2); y == nil {
			y = out
		} else {
			y = gorgonia.Must(gorgonia.Add(y, out))
		}
	}
	loss := meanSquare(tb, y, append(parameters, x)...)
	machine := gorgonia.NewTapeMachine(g, gorgonia.BindDualValues(parameters...))
	tb.Cleanup(func() { check(tb, machine.Close()) })
	return func(tb testing.TB, input *tensor.Dense) float32 {
		for expert, choices := range m.route(input.Float32s()) {
			clear(masks[expert])
			for _, c := range choices {
				for i := range w.width {
					masks[expert][c.token*w.width+i] = c.weight
				}
			}
		}
		machine.Reset()
		check(tb, gorgonia.Let(x, input), machine.RunAll(), solver.Step(gorgonia.NodesToValueGrads(parameters)))
		return (*loss).Data().(float32)
	}
}

// A sluiceTrainer trains the experts of residual layers, or of one bare layer.
type sluiceTrainer struct {
	rt       *ops.Runtime
	store    *train.Store
	x        *gorgonia.Node
	loss     *gorgonia.Value
	machine  *ops.Machine
	updating time.Duration // in Store.Step
}

func newSluiceTrainer(tb testing.TB, layers []moe.Layer, tokens int, optimizer train.Optimizer, opts ...ops.Option) *sluiceTrainer {
	store, err := train.New(*trainDir, optimizer, layers...)
	check(tb, err)
	rt, err := ops.NewRuntime(append(opts, ops.Device(dev))...)
	check(tb, err)
	tb.Cleanup(func() { check(tb, rt.Close(), store.Close()) })

	g := gorgonia.NewGraph()
	x := gorgonia.NewMatrix(g, tensor.Float32, gorgonia.WithShape(tokens, layers[0].Hidden), gorgonia.WithName("x"))
	h := gorgonia.Must(ops.Upload(x, rt))
	for _, description := range store.Layers() {
		layer, err := rt.NewMoE(description)
		check(tb, err)
		if out := gorgonia.Must(ops.MoE(h, layer)); len(layers) == 1 {
			h = out
		} else {
			h = gorgonia.Must(ops.Add(h, out))
		}
	}
	loss := meanSquare(tb, gorgonia.Must(ops.Download(h)), x)
	machine, err := ops.NewMachine(g)
	check(tb, err)
	return &sluiceTrainer{rt: rt, store: store, x: x, loss: loss, machine: machine}
}

func (t *sluiceTrainer) step(tb testing.TB, input *tensor.Dense) float32 {
	check(tb, gorgonia.Let(t.x, input), t.machine.Run(tb.Context()))
	start := time.Now()
	check(tb, t.store.Step())
	t.updating += time.Since(start)
	return (*t.loss).Data().(float32)
}

func sluiceStep(tb testing.TB, w layerWeights, tokens int, optimizer train.Optimizer) stepFunc {
	description, err := w.Layer(w.router, w.topK)
	check(tb, err)
	return newSluiceTrainer(tb, []moe.Layer{description}, tokens, optimizer, ops.ExpertShare(0.25)).step
}

var optimizers = []struct {
	name   string
	sluice train.Optimizer
	stock  func(...gorgonia.SolverOpt) gorgonia.Solver
}{
	{"sgd", train.SGD{Rate: learningRate}, func(o ...gorgonia.SolverOpt) gorgonia.Solver { return gorgonia.NewVanillaSolver(o...) }},
	{"adam", train.AdamW{Rate: learningRate}, func(o ...gorgonia.SolverOpt) gorgonia.Solver { return gorgonia.NewAdamSolver(o...) }},
}

// BenchmarkTrainStep takes a forward pass, a backward pass and an update of one layer's experts.
// Sluice has a quarter of them resident.
func BenchmarkTrainStep(b *testing.B) {
	const tokens = 64
	shape, rng := layerShape{hidden: 2048, width: 768, experts: 16, topK: 2}, rand.New(rand.NewPCG(1, 0))
	weights := sync.OnceValue(func() layerWeights { return shape.weights(rng) })
	measure := func(b *testing.B, step stepFunc) {
		x := random(rng, tokens, shape.hidden)
		step(b, x)
		for b.Loop() {
			step(b, x)
		}
	}
	for _, o := range optimizers {
		b.Run("optimizer="+o.name+"/with=stock", func(b *testing.B) {
			measure(b, stockStep(b, weights(), tokens, o.stock(gorgonia.WithLearnRate(learningRate))))
		})
		b.Run("optimizer="+o.name+"/with=sluice", func(b *testing.B) { measure(b, sluiceStep(b, weights(), tokens, o.sluice)) })
	}
}

func TestBothTrainersTakeTheSameSteps(t *testing.T) {
	const tokens, rate = 64, 1e6
	rng := rand.New(rand.NewPCG(1, 0))
	w := layerShape{hidden: 64, width: 96, experts: 16, topK: 2}.weights(rng)
	stock := stockStep(t, w, tokens, gorgonia.NewVanillaSolver(gorgonia.WithLearnRate(rate)))
	sluice := sluiceStep(t, w, tokens, train.SGD{Rate: rate})
	x := random(rng, tokens, w.hidden)
	last := float32(math.Inf(1))
	for step := range 4 {
		got, want := sluice(t, x), stock(t, x)
		if !(math.Abs(float64(got/want-1)) <= 1e-3 && got < 0.99*last) {
			t.Errorf("at step %d the loss is %g after %g, and stock Gorgonia's is %g", step, got, last, want)
		}
		last = got
	}
}

// noise is a source of any number of experts, which are all windows on the same random values.
type noise []byte

func (n noise) ReadExpert(expert int, part moe.Part, offset int, dst []byte) error {
	copy(dst, n[4*(3*expert+int(part))+offset:])
	return nil
}

// noisyLayers returns layers of 18.9 MB experts, top-2, that come to at least size bytes.
func noisyLayers(tb testing.TB, rng *rand.Rand, size float64) (layers []moe.Layer, bytes int) {
	const hidden, width, most = 2048, 768, 64
	experts := int(math.Ceil(size / (3 * 4 * hidden * width)))
	count := (experts + most - 1) / most
	experts = max((experts+count-1)/count, 2)
	for range count {
		router, err := moe.NewMatrix(experts, hidden, random(rng, experts, hidden).Float32s())
		check(tb, err)
		l := moe.Layer{
			Hidden: hidden, Experts: experts, FFN: moe.FFN{Width: width}, Router: moe.Router{Weight: router, TopK: 2, Normalize: true},
			Source: noise(reference.Bytes(random(rng, hidden*width+3*experts).Float32s())),
		}
		layers, bytes = append(layers, l), bytes+l.ExpertBytes()
	}
	return layers, bytes
}

// BenchmarkTrainStreamed trains experts that are eight times the arena. A step's floor is the time
// that the link, measured now, takes to move each expert that saw tokens twice, less one arena.
func BenchmarkTrainStreamed(b *testing.B) {
	for _, o := range optimizers {
		b.Run("optimizer="+o.name, func(b *testing.B) {
			rng := rand.New(rand.NewPCG(1, 0))
			layers, bytes := noisyLayers(b, rng, *trainGB*1e9)
			t := newSluiceTrainer(b, layers, *trainTokens, o.sluice, ops.ExpertMemory(int(*trainGB*1e9/8)), ops.HostMemory(0))
			x := random(rng, *trainTokens, layers[0].Hidden)
			first := t.step(b, x)
			before, loss := t.rt.Stats().Cache, first
			for t.updating = 0; b.Loop(); {
				loss = t.step(b, x)
			}
			stats, steps := t.rt.Stats(), float64(b.N)
			asked := float64(stats.Cache.Hits+stats.Cache.Misses-before.Hits-before.Misses) / steps
			due := asked*float64(layers[0].ExpertBytes()/layers[0].Experts) - float64(stats.ArenaBytes)
			link := linkRate(b)
			b.ReportMetric(due/link/1e6, "floor-ms")
			b.ReportMetric(link, "link-GB/s")
			b.ReportMetric(t.updating.Seconds()*1e3/steps, "update-ms")
			b.ReportMetric((stats.Cache.Stalled-before.Stalled).Seconds()*1e3/steps, "stalled-ms")
			b.ReportMetric(float64(stats.Cache.BytesLoaded-before.BytesLoaded)/1e9/steps, "loaded-GB")
			b.ReportMetric(float64(bytes)/1e9, "experts-GB")
			b.ReportMetric(float64(stats.ArenaBytes)/1e9, "arena-GB")
			b.ReportMetric(float64(stats.PeakDeviceBytes)/1e9, "device-GB")
			b.ReportMetric(float64(loss/first), "loss/first")
		})
	}
}
