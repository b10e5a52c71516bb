package ops_test

import (
	"fmt"
	"math"
	"slices"
	"testing"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/memory"
	"github.com/sluice/sluice/moe"
	"github.com/sluice/sluice/ops"
)

// variants returns a model for each form that experts can have.
func variants() map[string]model {
	models := map[string]model{}
	for _, a := range []moe.Activation{moe.SiLU, moe.GELU, moe.GELUTanh, moe.ReLU} {
		m := newModel(1)
		m.experts.Activation = a
		models[fmt.Sprint("gated ", a)] = m
		m.experts.Gate = nil
		models[fmt.Sprint("plain ", a)] = m
	}
	m := newModel(2)
	m.experts.GateBias, m.experts.DownBias = random(1, experts, width), random(2, experts, hidden)
	models["biased"] = m
	shared := randomExperts(99, 1)
	m.shared = &shared
	models["shared"] = m
	return models
}

func TestEveryFormOfExpertMatchesPlainArithmetic(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		rt := newRuntime(t, dev, ops.ExpertShare(0.1))
		for name, m := range variants() {
			layer := m.load(rt)
			for _, shape := range [][]int{{hidden}, {1, hidden}, {5, hidden}, {3, 7, hidden}} {
				x := random(7, shape...)
				y := must(ops.MoE(input(gorgonia.NewGraph(), "x", x), layer))
				wantClose(t, fmt.Sprint(name, shape), runBare(t, y), m.forward(x.Float32s()), 1e-5)
				if !slices.Equal(y.Value().Shape(), shape) {
					t.Errorf("%s: shape %v came back as %v", name, shape, y.Value().Shape())
				}
			}
		}
	})
}

func TestAnyLayoutAndFloatTypeOfInputGivesTheSameResult(t *testing.T) {
	m := newModel(1)
	layer := m.load(guarded(t))
	x := random(3, 4, hidden)
	want := runBare(t, must(ops.MoE(input(gorgonia.NewGraph(), "x", x), layer)))

	transposed := must(tensor.Transpose(x)).(*tensor.Dense)
	lazy := transposed.Clone().(*tensor.Dense)
	check(t, lazy.T())
	wide := must(random(1, 4, 3).Hstack(x, random(2, 4, 5)))
	view := must(wide.Slice(nil, gorgonia.S(3, 3+hidden))).(*tensor.Dense)
	fortran := tensor.New(tensor.WithShape(4, hidden), tensor.AsFortran(floats(x)))
	for name, v := range map[string]*tensor.Dense{"float64": float64s(x), "transposed": lazy, "view": view, "column-major": fortran} {
		y := must(ops.MoE(input(gorgonia.NewGraph(), "x", v), layer))
		wantBits(t, name, runBare(t, y), want)
		if y.Value().Dtype() != v.Dtype() {
			t.Errorf("%s: the result is %v", name, y.Value().Dtype())
		}
	}
	stock := must(gorgonia.Transpose(input(gorgonia.NewGraph(), "x", transposed)))
	wantBits(t, "stock Transpose", runBare(t, must(ops.MoE(stock, layer))), want)

	column := must(transposed.Slice(nil, gorgonia.S(2))).(*tensor.Dense)
	wantClose(t, "column", runBare(t, must(ops.MoE(input(gorgonia.NewGraph(), "x", column), layer))), want[2*hidden:3*hidden], 1e-5)
}

func TestOneGraphTakesAnyNumberOfTokensIncludingNone(t *testing.T) {
	rt := guarded(t)
	m := newModel(1)
	s := newStack(rt, m.load(rt))
	for _, tokens := range []int{3, 40, 1} {
		x := random(uint64(tokens), tokens, hidden)
		want := m.forward(x.Float32s())
		for i, v := range x.Float32s() {
			want[i] += v
		}
		wantClose(t, fmt.Sprint(tokens, " tokens"), s.run(t, x), want, 1e-5)

		s.feed.Set(tensor.New(tensor.Of(tensor.Float32), tensor.WithShape(0, hidden)))
		check(t, s.machine.Run(t.Context()))
		if got := s.y.Value().Shape(); !slices.Equal(got, []int{0, hidden}) {
			t.Errorf("no tokens gave shape %v", got)
		}
	}
}

func TestRoutingMayComeFromTheGraph(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		m := newModel(1)
		layer := must(newRuntime(t, dev, ops.ExpertMemory(0)).NewMoE(must(m.experts.Layer(nil, topK))))
		for _, tokens := range []int{1, 6} {
			x := random(3, tokens, hidden)
			g := gorgonia.NewGraph()
			in := input(g, "x", x)
			logits := must(gorgonia.Mul(in, input(g, "w", must(tensor.Transpose(m.router)).(*tensor.Dense))))
			wantClose(t, "logits", runBare(t, must(ops.MoEFromLogits(in, logits, layer))), m.forward(x.Float32s()), 1e-5)

			ids, weights := m.route(x.Float32s())
			y := must(ops.MoEFromRouting(in, input(g, "ids", dense(ids, tokens, topK)), input(g, "weights", dense(weights, tokens, topK)), layer))
			wantClose(t, "ids", runBare(t, y), m.forward(x.Float32s()), 1e-5)

			ids[1] = ids[0]
			want := make([]float32, hidden)
			addExpert(want, 1, m.experts, ids[0], x.Float32s()[:hidden])
			wantClose(t, "one expert twice", runBare(t, y)[:hidden], want, 1e-5)

			ids[0] = experts
			wantError(t, gorgonia.NewTapeMachine(g).RunAll(), "expert 8 is not one of the layer's 8")
		}
		_, err := ops.MoE(input(gorgonia.NewGraph(), "x", random(1, hidden)), layer)
		wantError(t, err, "no router weight")
	})
}

func TestNoOptionChangesABit(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		run := func(opts ...ops.Option) (out []float32) {
			rt := newRuntime(t, dev, opts...)
			s := newStack(rt, loadLayers(rt, 3)...)
			for i, tokens := range []int{1, 50, 1, 4, 1} {
				out = append(out, s.run(t, random(uint64(i), tokens, hidden))...)
			}
			return out
		}
		want := run(ops.ExpertShare(1))
		for name, opts := range map[string][]ops.Option{
			"a quarter":       {ops.ExpertShare(0.25)},
			"one slot":        {ops.ExpertMemory(0)},
			"no host tier":    {ops.ExpertShare(0.25), ops.HostMemory(0), ops.RingSlots(1)},
			"small host tier": {ops.ExpertShare(0.1), ops.HostShare(0.3)},
			"LRU":             {ops.ExpertShare(0.25), ops.Policy(memory.LRU)},
		} {
			wantBits(t, name, run(opts...), want)
		}
	})
}

func TestNaNStaysInItsOwnToken(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		m := newModel(1)
		x := random(3, 3, hidden)
		want := m.forward(x.Float32s())
		x.Float32s()[0], x.Float32s()[hidden] = float32(math.NaN()), float32(math.Inf(1))
		got := runBare(t, must(ops.MoE(input(gorgonia.NewGraph(), "x", x), m.load(newRuntime(t, dev)))))
		wantClose(t, "the sound token", got[2*hidden:], want[2*hidden:], 1e-5)
		if !math.IsNaN(float64(got[0])) {
			t.Errorf("NaN became %v", got[0])
		}
	})
}

func TestLinearTakesEveryWeightType(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		const rows, cols = 20, 256
		rt := newRuntime(t, dev)
		x, bias := random(1, cols), random(2, rows)
		for _, typ := range quant.Types() {
			m, decoded := randomMatrix(typ, rows, cols)
			y := must(ops.Linear(input(gorgonia.NewGraph(), "x", x), must(rt.NewWeight(m, bias.Float32s()))))
			wantClose(t, typ.String(), runBare(t, y), affine(decoded, bias, 0, x.Float32s()), 2e-2)
		}
	})
}

func TestBadInputsAreNamedWhenTheGraphIsBuilt(t *testing.T) {
	rt := guarded(t)
	layer := newModel(1).load(rt)
	g := gorgonia.NewGraph()
	x := input(g, "x", random(1, 2, hidden))
	ints := input(g, "ints", dense([]int{0, 1}, 2))
	errorOf := func(_ *gorgonia.Node, err error) error { return err }
	for want, err := range map[string]error{
		"last dimension must be 32":       errorOf(ops.MoE(input(g, "narrow", random(1, 2, 5)), layer)),
		"ints is int":                     errorOf(ops.MoE(ints, layer)),
		"node is nil":                     errorOf(ops.MoE(nil, layer)),
		"layer is nil":                    errorOf(ops.MoE(x, nil)),
		"must have 8 values for each":     errorOf(ops.MoEFromLogits(x, x, layer)),
		"x is float32, but must be integ": errorOf(ops.MoEFromRouting(x, x, x, layer)),
		"see ops.Upload":                  errorOf(ops.Download(x)),
		"another runtime":                 errorOf(ops.MoE(must(ops.Upload(x, guarded(t))), layer)),
	} {
		wantError(t, err, want)
	}
	m := newModel(1)
	m.experts.Down = m.experts.Up
	_, err := m.experts.Layer(nil, topK)
	wantError(t, err, "Down has shape (8, 24, 32), but must have (8, 32, 24)")
	_, err = rt.NewMoE(must(newModel(1).experts.Layer(nil, experts+1)))
	wantError(t, err, "top-k is 9")
}

func TestEmbedRefusesAnIDOutsideItsTable(t *testing.T) {
	m, decoded := randomMatrix(moe.Q8_0, 10, 32)
	ids := []int{9, 0}
	y := must(ops.Embed(input(gorgonia.NewGraph(), "ids", dense(ids, 2)), must(guarded(t).NewWeight(m, nil))))
	wantBits(t, "rows", runBare(t, y), slices.Concat(decoded.Float32s()[9*32:], decoded.Float32s()[:32]))
	ids[1] = 10
	wantError(t, gorgonia.NewTapeMachine(y.Graph()).RunAll(), "id 10 is outside the vocabulary of 10")
}
