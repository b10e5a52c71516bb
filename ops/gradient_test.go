package ops_test

import (
	"slices"
	"strconv"
	"testing"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/moe"
	"github.com/sluice/sluice/moe/checkpoint"
	"github.com/sluice/sluice/ops"
)

// dot returns Σ y·weights, whose gradient with respect to y is weights.
func dot(y *gorgonia.Node, weights *tensor.Dense) *gorgonia.Node {
	if y.IsScalar() {
		return y
	}
	return must(gorgonia.Sum(must(gorgonia.HadamardProd(input(y.Graph(), "weights of the cost", weights), y))))
}

func decode(m moe.Matrix) *tensor.Dense {
	data, values := make([]byte, m.Size()), make([]float32, m.Rows*m.Cols)
	must(m.Data.ReadAt(data, 0))
	quant.Decode(m.Type, values, data)
	return dense(values, m.Rows, m.Cols)
}

func TestGradientsMatchTheReferenceOfEveryFamily(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		for _, family := range reference.WithLayerAnswers {
			for _, format := range reference.Formats {
				t.Run(family+"/"+format, func(t *testing.T) { checkFamily(t, dev, family, format) })
			}
		}
	})
}

func checkFamily(t *testing.T, dev device.Device, family, format string) {
	want := reference.Expected(t, family)
	ckpt := must(checkpoint.Open(reference.Path(t, "models", family, format)))
	t.Cleanup(func() { check(t, ckpt.Close()) })
	m := must(ckpt.Layer(must(strconv.Atoi(want.Metadata["moe.layer"]))))
	layer := must(newRuntime(t, dev, ops.ExpertMemory(0), ops.Exact()).NewMoE(m))
	tokens := len(want.Floats("moe.input")) / m.Hidden

	for _, trainRouter := range []bool{false, true} {
		g := gorgonia.NewGraph()
		x := input(g, "x", dense(want.Floats("moe.input"), tokens, m.Hidden))
		wrt := gorgonia.Nodes{x}
		var y *gorgonia.Node
		if trainRouter {
			wrt = append(wrt, input(g, "router", decode(m.Router.Weight)))
			logits := must(gorgonia.Mul(x, must(gorgonia.Transpose(wrt[1]))))
			if m.Router.Bias != nil {
				logits = must(gorgonia.Add(logits, input(g, "bias", dense(slices.Repeat(m.Router.Bias, tokens), tokens, m.Experts))))
			}
			y = must(ops.MoEFromLogits(x, logits, layer))
		} else {
			y = must(ops.MoE(x, layer))
		}
		grads := must(gorgonia.Grad(dot(y, dense(want.Floats("moe.grad_output"), tokens, m.Hidden)), wrt...))
		wantClose(t, "output", runBare(t, y), want.Floats("moe.output"), 1e-4)
		for i, name := range []string{"moe.grad_input", "moe.grad_router"}[:len(wrt)] {
			wantClose(t, name, floats(tensor.Materialize(grads[i].Value().(tensor.Tensor))), want.Floats(name), 1e-4)
		}
	}
}

// A function is a piece of graph whose gradients are to be checked.
type function struct {
	widths   []int // of its inputs, which have three tokens
	build    func(in ...*gorgonia.Node) (*gorgonia.Node, error)
	onDevice bool // it needs device values
}

func functions(rt *ops.Runtime) map[string]function {
	matrix, _ := randomMatrix(moe.Q4_0, 12, hidden)
	weight, norm := must(rt.NewWeight(matrix, floats(random(1, 12)))), must(rt.NewVector(floats(random(2, 8))))
	layer := newModel(1).load(rt)
	scaled := newModel(1).describe()
	scaled.Router.ExpertScales = floats(random(3, experts))
	scaledLayer := must(rt.NewMoE(scaled))
	one := func(f func(*gorgonia.Node) (*gorgonia.Node, error)) function {
		return function{widths: []int{hidden}, build: func(in ...*gorgonia.Node) (*gorgonia.Node, error) { return f(in[0]) }}
	}
	two := func(f func(a, b *gorgonia.Node) (*gorgonia.Node, error)) function {
		return function{[]int{8, 8}, func(in ...*gorgonia.Node) (*gorgonia.Node, error) { return f(in[0], in[1]) }, true}
	}
	fs := map[string]function{
		"Linear":             one(func(x *gorgonia.Node) (*gorgonia.Node, error) { return ops.Linear(x, weight) }),
		"RMSNorm":            one(func(x *gorgonia.Node) (*gorgonia.Node, error) { return ops.RMSNorm(x, norm, 1e-6) }),
		"residual":           one(func(x *gorgonia.Node) (*gorgonia.Node, error) { return ops.Add(must(ops.MoE(x, layer)), x) }),
		"Scale":              two(func(a, b *gorgonia.Node) (*gorgonia.Node, error) { return ops.Add(must(ops.Scale(a, -3)), b) }),
		"scaled experts":     one(func(x *gorgonia.Node) (*gorgonia.Node, error) { return ops.MoE(x, scaledLayer) }),
		"Gate":               two(func(a, b *gorgonia.Node) (*gorgonia.Node, error) { return ops.Gate(a, b, moe.GELUTanh) }),
		"SigmoidGate":        two(ops.SigmoidGate),
		"SiLUGate":           two(ops.SiLUGate),
		"stock Add":          two(gorgonia.Add),
		"stock Sub":          two(gorgonia.Sub),
		"stock HadamardProd": two(gorgonia.HadamardProd),
		"BalanceLoss": {widths: []int{experts}, build: func(in ...*gorgonia.Node) (*gorgonia.Node, error) {
			return ops.BalanceLoss(in[0], layer)
		}},
		"MoEFromLogits": {widths: []int{hidden, experts}, build: func(in ...*gorgonia.Node) (*gorgonia.Node, error) {
			return ops.MoEFromLogits(in[0], in[1], layer)
		}},
		"MoEFromRouting": {widths: []int{hidden, topK}, build: func(in ...*gorgonia.Node) (*gorgonia.Node, error) {
			return ops.MoEFromRouting(in[0], input(in[0].Graph(), "ids", dense([]int{0, 5, 5, 2, 7, 7}, 3, topK)), in[1], layer)
		}},
	}
	for name, m := range variants() {
		if layer := m.load(rt); m.experts.Activation != moe.ReLU { // differences would straddle its kink
			fs["MoE "+name] = one(func(x *gorgonia.Node) (*gorgonia.Node, error) { return ops.MoE(x, layer) })
		}
	}
	return fs
}

// cost builds f, between Uploads and a Download if rt is not nil.
func (f function) cost(rt *ops.Runtime) (cost *gorgonia.Node, inputs gorgonia.Nodes) {
	g := gorgonia.NewGraph()
	var args gorgonia.Nodes
	for i, w := range f.widths {
		x := input(g, "input "+strconv.Itoa(i), random(uint64(20+i), 3, w))
		if inputs = append(inputs, x); rt != nil {
			x = must(ops.Upload(x, rt))
		}
		args = append(args, x)
	}
	y := must(f.build(args...))
	if rt != nil && !y.IsScalar() {
		y = must(ops.Download(y))
	}
	return dot(y, random(5, append([]int{3}, y.Shape()[min(1, y.Dims()):]...)...)), inputs
}

// differences returns the gradient of f's cost by central differences.
func (f function) differences(t *testing.T, rt *ops.Runtime) (grads [][]float32) {
	const h = 2e-3
	cost, inputs := f.cost(rt)
	m := must(ops.NewMachine(cost.Graph()))
	for _, in := range inputs {
		x := in.Value().Data().([]float32)
		at := func(i int, v float32) float32 {
			defer func(old float32) { x[i] = old }(x[i])
			x[i] = v
			check(t, m.Run(t.Context()))
			return floats(cost.Value())[0]
		}
		grad := make([]float32, len(x))
		for i, v := range x {
			grad[i] = (at(i, v+h) - at(i, v-h)) / (2 * h)
		}
		grads = append(grads, grad)
	}
	return grads
}

func TestGradientsMatchFiniteDifferencesOnEveryMachine(t *testing.T) {
	exact := guarded(t, ops.Exact())
	want := map[string][][]float32{}
	for name, f := range functions(exact) {
		want[name] = f.differences(t, exact)
	}
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		rt := newRuntime(t, dev, ops.ExpertMemory(0), ops.Exact())
		for name, f := range functions(rt) {
			compare := func(machine string, inputs gorgonia.Nodes) {
				for i, x := range inputs {
					wantClose(t, name+" on "+machine, floats(must(x.Grad())), want[name][i], 2e-3)
				}
			}
			cost, inputs := f.cost(rt)
			must(gorgonia.Grad(cost, inputs...))
			check(t, must(ops.NewMachine(cost.Graph(), gorgonia.BindDualValues(inputs...))).RunAll())
			compare("Machine", inputs)
			if f.onDevice {
				continue
			}

			cost, inputs = f.cost(nil)
			must(gorgonia.Grad(cost, inputs...))
			check(t, gorgonia.NewTapeMachine(cost.Graph(), gorgonia.BindDualValues(inputs...), gorgonia.WithNaNWatch()).RunAll())
			compare("TapeMachine", inputs)

			cost, inputs = f.cost(nil)
			check(t, gorgonia.NewLispMachine(cost.Graph()).RunAll())
			compare("LispMachine", inputs)
		}
	})
}

func TestAStockSolverTrainsAFloat64Router(t *testing.T) {
	teacher := newModel(1)
	layer := teacher.load(guarded(t, ops.ExpertShare(0.25)))
	data := random(1, 64, hidden)
	g := gorgonia.NewGraph()
	x, router := input(g, "x", float64s(data)), input(g, "router", float64s(random(2, hidden, experts)))
	y := must(ops.MoEFromLogits(x, must(gorgonia.Mul(x, router)), layer))
	miss := must(gorgonia.Sub(y, input(g, "target", float64s(dense(teacher.forward(data.Float32s()), 64, hidden)))))
	cost := must(gorgonia.Mean(must(gorgonia.Square(miss))))
	var loss gorgonia.Value
	gorgonia.Read(cost, &loss)
	must(gorgonia.Grad(cost, router))

	m := gorgonia.NewTapeMachine(g, gorgonia.BindDualValues(router))
	solver := gorgonia.NewAdamSolver(gorgonia.WithLearnRate(0.02))
	var losses []float64
	for range 60 {
		check(t, m.RunAll())
		check(t, solver.Step(gorgonia.NodesToValueGrads(gorgonia.Nodes{router})))
		losses = append(losses, loss.Data().(float64))
		m.Reset()
	}
	if first, last := losses[0], losses[len(losses)-1]; !(last < 0.7*first) {
		t.Errorf("the loss went from %v to %v", first, last)
	}
}

func TestAnOpWithoutAGradientSaysSo(t *testing.T) {
	t.Chdir(t.TempDir()) // a LispMachine that fails leaves err.dot behind
	rt := guarded(t)
	x := input(gorgonia.NewGraph(), "x", random(1, 3, experts))
	y := must(ops.Download(must(ops.Tail(must(ops.Upload(x, rt)), func() int { return 1 }))))
	_, err := gorgonia.Grad(must(gorgonia.Sum(y)), x)
	wantError(t, err, "Tail has no gradient")

	x = input(gorgonia.NewGraph(), "x", random(1, 3, experts))
	must(gorgonia.Sum(must(ops.ExpertCounts(x, newModel(1).load(rt)))))
	wantError(t, gorgonia.NewLispMachine(x.Graph()).RunAll(), "ExpertCounts has no gradient")
}

func TestCountsAndBalanceFollowTheRouting(t *testing.T) {
	layer := newModel(1).load(guarded(t))
	even, skewed := make([]float32, 4*experts), make([]float32, 4*experts)
	for token := range 4 {
		even[token*experts+2*token], even[token*experts+2*token+1] = 30, 30
		skewed[token*experts+3], skewed[token*experts+6] = 30, 30
	}
	for _, c := range []struct {
		logits, counts []float32
		loss           float32
	}{{even, []float32{1, 1, 1, 1, 1, 1, 1, 1}, 1}, {skewed, []float32{0, 0, 0, 4, 0, 0, 4, 0}, experts / topK}} {
		logits := input(gorgonia.NewGraph(), "logits", dense(c.logits, 4, experts))
		wantBits(t, "counts", runBare(t, must(ops.ExpertCounts(logits, layer))), c.counts)
		wantClose(t, "loss", runBare(t, must(ops.BalanceLoss(logits, layer))), []float32{c.loss}, 1e-6)
	}
}
