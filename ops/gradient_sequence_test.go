package ops_test

import (
	"fmt"
	"math"
	"slices"
	"testing"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/moe"
	"github.com/sluice/sluice/moe/train"
	"github.com/sluice/sluice/ops"
)

type nodes = []*gorgonia.Node

func vectorOf(rt *ops.Runtime, t *tensor.Dense) *ops.Weight { return must(rt.NewVector(t.Float32s())) }

func weightOf(rt *ops.Runtime, t *tensor.Dense) *ops.Weight {
	return must(rt.NewWeight(must(moe.NewMatrix(t.Shape()[0], t.Shape()[1], t.Float32s())), nil))
}

// differentiate returns f's result for some inputs, and their gradients if its own is random(0, …).
func differentiate(t *testing.T, rt *ops.Runtime, f func(nodes) (*gorgonia.Node, error), inputs []*tensor.Dense, back bool) (y []float32, grads [][]float32) {
	t.Helper()
	g := gorgonia.NewGraph()
	var hosts, uploaded nodes
	for i, x := range inputs {
		hosts = append(hosts, input(g, fmt.Sprint("x", i), x))
		uploaded = append(uploaded, must(ops.Upload(hosts[i], rt)))
	}
	out := must(ops.Download(must(f(uploaded))))
	if !back {
		return runMachine(t, out), nil
	}
	cost := must(gorgonia.Sum(must(gorgonia.HadamardProd(input(g, "grad", random(0, out.Shape()...)), out))))
	values := make([]gorgonia.Value, len(hosts))
	for i, grad := range must(ops.Grad(cost, hosts...)) {
		gorgonia.Read(grad, &values[i])
	}
	runMachine(t, cost)
	for _, v := range values {
		grads = append(grads, floats(v))
	}
	return nil, grads
}

// wantSlopes holds the gradient of each input to central differences, along a direction in each of some rows.
func wantSlopes(t *testing.T, rt *ops.Runtime, f func(nodes) (*gorgonia.Node, error), rows int, widths ...int) {
	t.Helper()
	const step = 1.0 / 64
	inputs := make([]*tensor.Dense, len(widths))
	for i, width := range widths {
		inputs[i] = random(uint64(1+i), rows, width)
	}
	_, grads := differentiate(t, rt, f, inputs, true)
	for i, width := range widths {
		var got, want []float32
		for _, row := range []int{0, 23, 24, 63, 64, 127, 139, 140, rows - 1} {
			direction := random(uint64(row), width).Float32s()
			moved := func(by float32) []float32 {
				x := slices.Clone(inputs)
				x[i] = x[i].Clone().(*tensor.Dense)
				for j, d := range direction {
					x[i].Float32s()[row*width+j] += by * d
				}
				y, _ := differentiate(t, rt, f, x, false)
				return y
			}
			ahead, behind, slope := moved(step), moved(-step), 0.0
			for j, g := range random(0, len(ahead)).Float32s() {
				slope += float64(g) * float64(ahead[j]-behind[j]) / (2 * step)
			}
			var along float32
			for j, d := range direction {
				along += d * grads[i][row*width+j]
			}
			got, want = append(got, along), append(want, float32(slope))
		}
		wantClose(t, fmt.Sprint("the gradient of input ", i), got, want, 2e-3)
	}
}

func TestSequenceOpsHaveTheGradientsOfTheirDifferences(t *testing.T) {
	const rows = 150
	rt := guarded(t)
	packing := rt.NewPacking()
	packing.Set(140, 1, 9)
	attention := func(cfg ops.AttentionConfig) func(nodes) (*gorgonia.Node, error) {
		return func(x nodes) (*gorgonia.Node, error) { return ops.Attention(x[0], x[1], x[2], packing, cfg) }
	}
	deltaNet := func(tiled bool) func(nodes) (*gorgonia.Node, error) {
		cfg := ops.DeltaNetConfig{
			KeyHeads: 2, ValueHeads: 4, KeyDim: 8, ValueDim: 16, Tiled: tiled, Conv: vectorOf(rt, dense(slices.Repeat([]float32{1, -2, 3}, 96), 288)),
			Rate: vectorOf(rt, dense([]float32{-0.01, -0.1, -1, -0.05}, 4)), DecayBias: vectorOf(rt, random(8, 4)),
		}
		return func(x nodes) (*gorgonia.Node, error) { return ops.DeltaNet(x[0], x[1], x[2], packing, cfg) }
	}
	rope := ops.RopeConfig{HeadDim: 16, Frequencies: vectorOf(rt, random(9, 6)), Magnitude: 1.2, Shift: 3}
	heads := weightOf(rt, random(10, 15, 8))
	for name, c := range map[string]struct {
		f      func(nodes) (*gorgonia.Node, error)
		widths []int
	}{
		"grouped heads":  {attention(ops.AttentionConfig{HeadDim: 8, Scale: 3}), []int{48, 16, 16}},
		"window, sinks":  {attention(ops.AttentionConfig{HeadDim: 8, Scale: 3, Window: 5, Sinks: vectorOf(rt, random(7, 2))}), []int{16, 8, 8}},
		"capped logits":  {attention(ops.AttentionConfig{HeadDim: 8, Scale: 3, SoftCap: 0.5, Window: 70, Sinks: vectorOf(rt, random(7, 2))}), []int{16, 8, 8}},
		"a long window":  {attention(ops.AttentionConfig{HeadDim: 8, Scale: 3, Window: 70}), []int{8, 8, 8}},
		"latent":         {func(x nodes) (*gorgonia.Node, error) { return ops.LatentAttention(x[0], x[1], x[2], x[3], packing, 2) }, []int{32, 16, 16, 8}},
		"delta net":      {deltaNet(false), []int{96, 4, 4}},
		"tiled":          {deltaNet(true), []int{96, 4, 4}},
		"rotation":       {func(x nodes) (*gorgonia.Node, error) { return ops.Rope(x[0], packing, rope) }, []int{32}},
		"heads":          {func(x nodes) (*gorgonia.Node, error) { return ops.HeadLinear(x[0], heads, 3) }, []int{24}},
		"soft cap, SiLU": {func(x nodes) (*gorgonia.Node, error) { return ops.SiLU(must(ops.SoftCap(x[0], 0.4))) }, []int{5}},
	} {
		t.Run(name, func(t *testing.T) { wantSlopes(t, rt, c.f, rows, c.widths...) })
	}
}

func TestAttentionCapsItsLogitsSoftly(t *testing.T) {
	const limit = 2
	rt, keys := guarded(t), dense(slices.Concat(slices.Repeat([]float32{1}, 8), make([]float32, 8)), 2, 8)
	packing := rt.NewPacking()
	packing.Set(2)
	y, _ := differentiate(t, rt, func(x nodes) (*gorgonia.Node, error) {
		return ops.Attention(x[0], x[1], x[1], packing, ops.AttentionConfig{HeadDim: 8, Scale: 0.5, SoftCap: limit})
	}, []*tensor.Dense{dense(slices.Repeat([]float32{1}, 16), 2, 8), keys}, false)
	first := float32(1 / (1 + math.Exp(-limit*math.Tanh(4.0/limit)))) // the second token's weight for the first
	wantClose(t, "the result", y[8:], slices.Repeat([]float32{first}, 8), 1e-6)
}

func TestClampPassesOnTheGradientWithinItsLimit(t *testing.T) {
	x := random(1, 4, 9)
	_, grads := differentiate(t, guarded(t), func(x nodes) (*gorgonia.Node, error) { return ops.Clamp(x[0], 0.2) }, []*tensor.Dense{x}, true)
	want := random(0, 4, 9).Float32s()
	for i, v := range x.Float32s() {
		if math.Abs(float64(v)) > 0.2 {
			want[i] = 0
		}
	}
	wantBits(t, "the gradient", grads[0], want)
}

func TestAGradientReachesAnEmptyCacheButNoFurther(t *testing.T) {
	rt, x := guarded(t), []*tensor.Dense{random(1, 5, 8)}
	attend := func(seq ops.Sequences) func(nodes) (*gorgonia.Node, error) {
		return func(x nodes) (*gorgonia.Node, error) {
			return ops.Attention(x[0], x[0], x[0], seq, ops.AttentionConfig{HeadDim: 8})
		}
	}
	cache, packing := rt.NewKVCache(), rt.NewPacking()
	defer cache.Close()
	packing.Set(5)
	_, got := differentiate(t, rt, attend(cache), x, true)
	_, want := differentiate(t, rt, attend(packing), x, true)
	wantBits(t, "the gradient", got[0], want[0])

	host := input(gorgonia.NewGraph(), "x", x[0])
	must(ops.Grad(must(gorgonia.Sum(must(ops.Download(must(attend(cache)(nodes{must(ops.Upload(host, rt))})))))), host))
	m := must(ops.NewMachine(host.Graph()))
	defer m.Close()
	wantError(t, m.Run(t.Context()), "5 tokens", "Packing")
}

// residualStack returns layers of attention and experts, each perhaps recomputed.
func residualStack(rt *ops.Runtime, depth, rows int, recompute bool) func(nodes) (*gorgonia.Node, error) {
	packing, experts, norm := rt.NewPacking(), newModel(1).load(rt), vectorOf(rt, random(2, hidden))
	packing.Set(slices.Repeat([]int{rows / 8}, 8)...)
	layer := func(x *gorgonia.Node) (*gorgonia.Node, error) {
		h := must(ops.RMSNorm(x, norm, 1e-6))
		h = must(ops.Attention(h, must(ops.SiLU(h)), must(ops.SoftCap(h, 1)), packing, ops.AttentionConfig{HeadDim: 16}))
		return ops.Add(x, must(ops.MoE(must(ops.SiLU(h)), experts)))
	}
	return func(in nodes) (x *gorgonia.Node, err error) {
		for x = in[0]; depth > 0 && err == nil; depth-- {
			if recompute {
				x, err = ops.Recompute(x, layer)
			} else {
				x, err = layer(x)
			}
		}
		return x, err
	}
}

func TestRecomputeKeepsOnlyEachLayersInput(t *testing.T) {
	const rows = 128
	run := func(depth int, recompute bool) (grad []float32, live int) {
		rt := guarded(t)
		f := residualStack(rt, depth, rows, recompute)
		host := input(gorgonia.NewGraph(), "x", random(1, rows, hidden))
		var value gorgonia.Value
		cost := must(gorgonia.Sum(must(ops.Download(must(f(nodes{must(ops.Upload(host, rt))}))))))
		gorgonia.Read(must(ops.Grad(cost, host))[0], &value)
		m := must(ops.NewMachine(host.Graph()))
		defer m.Close()
		m.OnProgress(func(int, int) { live = max(live, rt.Stats().Heap.LiveBytes) })
		check(t, m.Run(t.Context()))
		return floats(value), live
	}
	got, deep := run(6, true)
	want, _ := run(6, false)
	_, shallow := run(2, true)
	wantClose(t, "the gradient", got, want, 1e-6)
	if each := (deep - shallow) / 4; each > 4*rows*hidden {
		t.Errorf("a layer adds %d bytes, for an input of %d", each, 4*rows*hidden)
	}
}

func TestRecomputeRefusesWhatItCannotRunAgain(t *testing.T) {
	rt := guarded(t)
	x := must(ops.Upload(input(gorgonia.NewGraph(), "x", random(1, 3, 8)), rt))
	for phrase, f := range map[string]func(*gorgonia.Node) (*gorgonia.Node, error){
		"Packing": func(x *gorgonia.Node) (*gorgonia.Node, error) {
			return ops.Attention(x, x, x, rt.NewBatch(), ops.AttentionConfig{HeadDim: 8})
		},
		"the device": ops.Download,
		"neither":    func(*gorgonia.Node) (*gorgonia.Node, error) { return ops.SiLU(x) },
	} {
		_, err := ops.Recompute(x, f)
		wantError(t, err, "Recompute", phrase)
	}
	y := must(ops.Recompute(x, func(x *gorgonia.Node) (*gorgonia.Node, error) { return ops.Tail(x, func() int { return 1 }) }))
	_, err := ops.Grad(must(gorgonia.Sum(must(ops.Download(y)))), x)
	wantError(t, err, "Tail has no gradient")
}

func TestCrossEntropyNeverHoldsAllLogits(t *testing.T) {
	if testing.Short() {
		t.Skip("it makes 175 MiB of logits")
	}
	const rows, width, vocabulary = 700, 4, 1 << 16
	rt, x, w := guarded(t, ops.MemoryLimit(100<<20)), random(1, rows, width), random(2, vocabulary, width)
	targets := make([]int, rows)
	for i := range targets {
		if targets[i] = 91 * i; i%9 == 1 {
			targets[i] = ops.NoTarget
		}
	}
	host := input(gorgonia.NewGraph(), "x", x)
	sum := must(ops.CrossEntropy(host, input(host.Graph(), "targets", dense(targets, rows)), weightOf(rt, w), 0))
	var grad gorgonia.Value
	gorgonia.Read(must(ops.Grad(sum, host))[0], &grad)
	loss := runMachine(t, sum)[0]

	for _, row := range []int{0, 1, 300, rows - 1} {
		want, total := make([]float32, width), 0.0
		for id := 0; id < vocabulary && targets[row] != ops.NoTarget; id++ {
			logit := 0.0
			for j := range width {
				logit += float64(x.Float32s()[row*width+j] * w.Float32s()[id*width+j])
			}
			total += math.Exp(logit)
			for j := range width {
				want[j] += float32(math.Exp(logit)) * w.Float32s()[id*width+j]
			}
		}
		for j := 0; j < width && total > 0; j++ {
			want[j] = want[j]/float32(total) - w.Float32s()[targets[row]*width+j]
		}
		wantClose(t, fmt.Sprint("the gradient of row ", row), floats(grad)[row*width:][:width], want, 1e-4)
	}
	if mean := float64(loss) / (rows - 78); math.Abs(mean-math.Log(vocabulary)) > 0.05 {
		t.Errorf("the mean loss is %v, for logits that are nearly even", mean)
	}
}

func TestAnAdapterLearnsInAnyGraph(t *testing.T) {
	const rank = 2
	adapter := must(moe.NewAdapter(rank, 1, random(1, rank, hidden).Float32s(), make([]float32, 10*rank)))
	store := must(train.NewAdapters(t.TempDir(), train.AdamW{Rate: 0.05}, map[string]moe.Adapter{"head": adapter}))
	defer store.Close()
	rt, g := guarded(t), gorgonia.NewGraph()
	frozen := weightOf(rt, random(2, 10, hidden))
	head := must(frozen.Adapt(store.Adapters()["head"]))
	loss := must(ops.CrossEntropy(input(g, "x", random(3, 4, hidden)), input(g, "targets", dense([]int{3, 1, 4, 1}, 4)), head, 0))
	must(ops.Grad(loss))
	var losses []float32
	for range 30 {
		losses = append(losses, runBare(t, loss)[0])
		check(t, store.Step())
	}
	if !(losses[29] < losses[0]/10) {
		t.Errorf("the loss went from %v to %v", losses[0], losses[29])
	}

	_, err := head.Adapt(adapter)
	wantError(t, err, "already")
	_, err = weightOf(rt, random(2, 9, hidden)).Adapt(adapter)
	wantError(t, err, "9×32", "10×32")
	_, err = ops.Embed(input(g, "ids", dense([]int{1, 2}, 2)), head)
	wantError(t, err, "adapter")
}
