package ops_test

import (
	"fmt"
	"io"
	"math"
	"slices"
	"strings"
	"sync"
	"testing"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"
	"pgregory.net/rapid"

	"github.com/sluice/sluice/moe"
	"github.com/sluice/sluice/ops"
)

// A term is a node of a random elementwise graph, with what plain arithmetic gives for each of its
// elements: the value, and its derivative by the graph's input.
type term struct {
	node         *gorgonia.Node
	onDevice     bool
	value, slope []float64
}

// A sketch draws a random graph. Every op can take any term, which is moved to where it is needed.
type sketch struct {
	t     *rapid.T
	rt    *ops.Runtime
	terms []term
}

func (s *sketch) pick(onDevice bool) term {
	x := s.terms[rapid.IntRange(0, len(s.terms)-1).Draw(s.t, "operand")]
	switch {
	case onDevice && !x.onDevice:
		x.node = must(ops.Upload(x.node, s.rt))
	case !onDevice && x.onDevice:
		x.node = must(ops.Download(x.node))
	}
	x.onDevice = onDevice
	return x
}

// A rule is an op, and its value and partial derivatives at (a, b).
type rule struct {
	name         string
	host, device bool
	build        func(a, b *gorgonia.Node) (*gorgonia.Node, error)
	at           func(a, b float64) (y, byA, byB float64)
}

func (r rule) GoString() string { return r.name }

var rules = []rule{
	{"Add", true, true, gorgonia.Add, func(a, b float64) (_, _, _ float64) { return a + b, 1, 1 }},
	{"ops.Add", true, true, ops.Add, func(a, b float64) (_, _, _ float64) { return a + b, 1, 1 }},
	{"Sub", true, true, gorgonia.Sub, func(a, b float64) (_, _, _ float64) { return a - b, 1, -1 }},
	{"HadamardProd", true, true, gorgonia.HadamardProd, func(a, b float64) (_, _, _ float64) { return a * b, b, a }},
	{
		"Neg", true, true, func(a, _ *gorgonia.Node) (*gorgonia.Node, error) { return gorgonia.Neg(a) },
		func(a, _ float64) (_, _, _ float64) { return -a, -1, 0 },
	},
	{
		"Sin", true, false, func(a, _ *gorgonia.Node) (*gorgonia.Node, error) { return gorgonia.Sin(a) },
		func(a, _ float64) (_, _, _ float64) { return math.Sin(a), math.Cos(a), 0 },
	},
	{
		"ops.Scale", false, true, func(a, _ *gorgonia.Node) (*gorgonia.Node, error) { return ops.Scale(a, 0.5) },
		func(a, _ float64) (_, _, _ float64) { return a / 2, 0.5, 0 },
	},
	{"ops.SigmoidGate", false, true, ops.SigmoidGate, func(a, b float64) (_, _, _ float64) {
		g := 1 / (1 + math.Exp(-b))
		return a * g, g, a * g * (1 - g)
	}},
}

func (s *sketch) extend() {
	r := rapid.SampledFrom(rules).Draw(s.t, "op")
	onDevice := r.device && (!r.host || rapid.Bool().Draw(s.t, "on the device"))
	a, b := s.pick(onDevice), s.pick(onDevice)
	y := term{node: must(r.build(a.node, b.node)), onDevice: onDevice}
	for i := range a.value {
		value, byA, byB := r.at(a.value[i], b.value[i])
		y.value, y.slope = append(y.value, value), append(y.slope, byA*a.slope[i]+byB*b.slope[i])
	}
	s.terms = append(s.terms, y)
}

func (s *sketch) compare(what string, got gorgonia.Value, want []float64) {
	if !slices.EqualFunc(floats(got), want, func(g float32, w float64) bool { return math.Abs(float64(g)-w) <= 1e-4*(1+math.Abs(w)) }) {
		s.t.Fatalf("%s is %v, want %v", what, floats(got), want)
	}
}

// The graphs share operands, leave dead ends and cross between host and device at will.
func TestRandomGraphsOfStockOpsAndOursMatchPlainArithmetic(t *testing.T) {
	rt := guarded(t)
	rapid.Check(t, func(t *rapid.T) {
		value := random(1, 2, 3)
		x := term{value: float64s(value).Float64s(), slope: slices.Repeat([]float64{1}, 6)}
		if rapid.Bool().Draw(t, "float64") {
			value = float64s(value)
		}
		x.node = input(gorgonia.NewGraph(), "x", value)
		s := &sketch{t: t, rt: rt, terms: []term{x}}
		for range rapid.IntRange(1, 8).Draw(t, "ops") {
			s.extend()
		}
		y := s.terms[len(s.terms)-1]
		if y.onDevice {
			y.node = must(ops.Download(y.node))
		}
		var result, grad gorgonia.Value
		gorgonia.Read(y.node, &result)
		if rapid.Bool().Draw(t, "gradient") {
			gorgonia.Read(must(gorgonia.Grad(must(gorgonia.Sum(y.node)), x.node))[0], &grad)
		}
		m := must(ops.NewMachine(x.node.Graph()))
		defer m.Close()
		for run := range 2 {
			if err := m.Run(t.Context()); err != nil {
				t.Fatal(err)
			}
			if s.compare(fmt.Sprint("the result of run ", run), result, y.value); grad != nil {
				s.compare(fmt.Sprint("the gradient of run ", run), grad, y.slope)
			}
		}
		if live := rt.Stats().Heap.LiveBytes; live > 16<<10 {
			t.Fatalf("%d bytes are still live", live)
		}
	})
}

func TestNoTokensAreAnErrorBeforeAnyStockOpOnAnyMachine(t *testing.T) {
	t.Chdir(t.TempDir()) // a LispMachine that fails leaves err.dot behind
	layer := newModel(1).load(guarded(t))
	for _, newMachine := range []func(*gorgonia.ExprGraph) gorgonia.VM{
		func(g *gorgonia.ExprGraph) gorgonia.VM { return gorgonia.NewTapeMachine(g) },
		func(g *gorgonia.ExprGraph) gorgonia.VM { return gorgonia.NewLispMachine(g, gorgonia.ExecuteFwdOnly()) },
	} {
		feed := must(ops.NewFeed(gorgonia.NewGraph(), tensor.Float32, 4, hidden))
		feed.Set(tensor.New(tensor.Of(tensor.Float32), tensor.WithShape(0, hidden)))
		y := must(ops.MoE(feed.Node(), layer))
		check(t, newMachine(y.Graph()).RunAll())
		must(gorgonia.Tanh(y))
		y.Graph().UnbindAllNonInputs()
		wantError(t, newMachine(y.Graph()).RunAll(), "MoE", "no tokens")
	}
}

func TestClonesOfAGraphAreRightOrRefused(t *testing.T) {
	m, g := newModel(1), gorgonia.NewGraph()
	x := input(g, "x", random(1, 4, hidden))
	logits := input(g, "logits", random(2, 4, experts))
	y := must(ops.MoEFromLogits(x, logits, m.load(guarded(t))))
	gorgonia.WithName("grad")(must(gorgonia.Grad(must(gorgonia.Sum(y)), x, logits))[1])

	var clones []*gorgonia.ExprGraph
	var machines []gorgonia.VM
	var want [][]float32
	for i := range 4 {
		clone := g.Clone().(*gorgonia.ExprGraph)
		check(t, gorgonia.Let(clone.ByName("x")[0], random(uint64(i), 4, hidden)))
		clones, machines = append(clones, clone), append(machines, gorgonia.NewTapeMachine(clone))
		check(t, machines[i].RunAll())
		want = append(want, floats(clone.ByName("grad")[0].Value()))
	}
	var wg sync.WaitGroup
	for i, machine := range machines {
		wg.Go(func() {
			for range 50 {
				machine.Reset()
				if err := machine.RunAll(); err == nil {
					wantBits(t, "a clone's gradient", floats(clones[i].ByName("grad")[0].Value()), want[i])
				} else if !strings.Contains(err.Error(), "build a graph for each goroutine") {
					t.Error(err)
				}
			}
		})
	}
	wg.Wait()
	_, err := ops.NewMachine(clones[0])
	wantError(t, err, "is a clone", "build the graph again")
	check(t, must(ops.NewMachine(g.SubgraphRoots(y))).RunAll())
}

func TestADeviceValueRefusesToBeTouched(t *testing.T) {
	_, d := uploaded(guarded(t))
	runMachine(t, must(ops.Download(d)))
	v := d.Value().(tensor.Tensor)
	_, atErr := v.At(0, 0)
	_, gobErr := v.GobEncode()
	_, sliceErr := v.Slice(gorgonia.S(0))
	for _, err := range []error{
		atErr, gobErr, sliceErr, v.SetAt(float32(1), 0, 0), v.Memset(float32(1)), v.WriteNpy(io.Discard), v.T(), v.Transpose(), v.Reshape(16),
	} {
		wantError(t, err, "ops.Download")
	}
}

func TestEmbedTakesAScalarID(t *testing.T) {
	m, decoded := randomMatrix(moe.Q8_0, 10, 32)
	table := must(guarded(t).NewWeight(m, nil))
	for _, id := range []any{3, int32(3), int64(3)} {
		y := must(ops.Embed(gorgonia.NodeFromAny(gorgonia.NewGraph(), id), table))
		wantBits(t, fmt.Sprintf("%T", id), runBare(t, y), decoded.Float32s()[3*32:4*32])
	}
}

func TestALoadThatPanicsOrFallsShortIsAnErrorAndKeepsNothing(t *testing.T) {
	rt := guarded(t)
	must(rt.NewVector([]float32{1}))
	before := rt.Stats().Heap.LiveBytes

	l := variants()["shared"].describe()
	l.Shared.Source = &gatedSource{l.Shared.Source, func() error { panic("out of range") }}
	_, err := rt.NewMoE(l)
	wantError(t, err, "panic: out of range")

	m, _ := randomMatrix(moe.F32, 4, 32)
	m.Rows++
	_, err = rt.NewWeight(m, nil)
	wantError(t, err, "5×32", "unexpected EOF")

	if after := rt.Stats().Heap.LiveBytes; after != before {
		t.Errorf("%d live bytes became %d", before, after)
	}
}
