package ops_test

import (
	"bytes"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/device/host"
	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/moe"
	"github.com/sluice/sluice/ops"
)

const hidden, width, experts, topK = 32, 24, 8, 2

// must panics on an error, which in a test's own setting up is no finding.
func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, phrases ...string) {
	t.Helper()
	for _, phrase := range phrases {
		if err == nil || !strings.Contains(err.Error(), phrase) {
			t.Fatalf("got error %v, want one that says %q", err, phrase)
		}
	}
}

func wantClose(t *testing.T, what string, got, want []float32, tolerance float64) {
	t.Helper()
	if e := reference.Error(got, want); !(e <= tolerance) {
		t.Errorf("%s: relative error %.3g, want at most %g", what, e, tolerance)
	}
}

func wantBits(t *testing.T, what string, got, want []float32) {
	t.Helper()
	if len(want) == 0 || !slices.Equal(got, want) {
		t.Errorf("%s: results differ, by %.3g", what, reference.Error(got, want))
	}
}

func newRuntime(t *testing.T, dev device.Device, opts ...ops.Option) *ops.Runtime {
	t.Helper()
	rt, err := ops.NewRuntime(append(opts, ops.Device(dev))...)
	check(t, err)
	t.Cleanup(func() { check(t, rt.Close()) })
	return rt
}

// guarded returns a runtime on a device whose memory faults when the host touches it.
func guarded(t *testing.T, opts ...ops.Option) *ops.Runtime {
	t.Helper()
	return newRuntime(t, devicetest.Watch(t, devicetest.Discrete(host.New())), opts...)
}

func random(seed uint64, shape ...int) *tensor.Dense {
	rng := rand.New(rand.NewPCG(seed, 0))
	values := make([]float32, tensor.Shape(shape).TotalSize())
	for i := range values {
		values[i] = 0.3 * float32(rng.NormFloat64())
	}
	return dense(values, shape...)
}

func dense[T float32 | float64 | int](values []T, shape ...int) *tensor.Dense {
	return tensor.New(tensor.WithShape(shape...), tensor.WithBacking(values))
}

func float64s(t *tensor.Dense) *tensor.Dense {
	values := make([]float64, t.Size())
	for i, x := range t.Float32s() {
		values[i] = float64(x)
	}
	return dense(values, t.Shape()...)
}

// floats returns a copy of a value's memory.
func floats(v gorgonia.Value) (out []float32) {
	switch data := v.Data().(type) {
	case []float32:
		return slices.Clone(data)
	case float32:
		return []float32{data}
	case []float64:
		for _, x := range data {
			out = append(out, float32(x))
		}
	}
	return out
}

func input(g *gorgonia.ExprGraph, name string, t *tensor.Dense) *gorgonia.Node {
	return gorgonia.NodeFromAny(g, t, gorgonia.WithName(name))
}

// runBare runs y's graph on a stock TapeMachine, and runMachine on ours.
func runBare(t *testing.T, y *gorgonia.Node) []float32 {
	t.Helper()
	check(t, gorgonia.NewTapeMachine(y.Graph()).RunAll())
	return floats(y.Value())
}

func runMachine(t *testing.T, y *gorgonia.Node) []float32 {
	t.Helper()
	m, err := ops.NewMachine(y.Graph())
	check(t, err)
	defer m.Close()
	check(t, m.Run(t.Context()))
	return floats(y.Value())
}

// A model is a layer as tensors, with the plain arithmetic that it stands for.
type model struct {
	experts ops.ExpertTensors
	shared  *ops.ExpertTensors
	router  *tensor.Dense
}

func randomExperts(seed uint64, n int) ops.ExpertTensors {
	return ops.ExpertTensors{Gate: random(seed, n, width, hidden), Up: random(seed+1, n, width, hidden), Down: random(seed+2, n, hidden, width)}
}

func newModel(seed uint64) model {
	return model{experts: randomExperts(10*seed, experts), router: random(10*seed+3, experts, hidden)}
}

func (m model) describe() moe.Layer {
	l := must(m.experts.Layer(m.router, topK))
	if m.shared != nil {
		l.Shared = must(m.shared.Shared())
	}
	return l
}

func (m model) load(rt *ops.Runtime) *ops.Layer { return must(rt.NewMoE(m.describe())) }

// affine returns w[e]·x + b[e].
func affine(w, b *tensor.Dense, e int, x []float32) []float32 {
	y := make([]float32, w.Shape()[w.Dims()-2])
	for i := range y {
		var sum float64
		for j := range x {
			sum += float64(w.Float32s()[(e*len(y)+i)*len(x)+j]) * float64(x[j])
		}
		if y[i] = float32(sum); b != nil {
			y[i] += b.Float32s()[e*len(y)+i]
		}
	}
	return y
}

func activate(a moe.Activation, x float64) float64 {
	switch a {
	case moe.GELU:
		return x * (1 + math.Erf(x/math.Sqrt2)) / 2
	case moe.GELUTanh:
		return x * (1 + math.Tanh(math.Sqrt(2/math.Pi)*(x+0.044715*x*x*x))) / 2
	case moe.ReLU:
		return max(x, 0)
	default:
		return x / (1 + math.Exp(-x))
	}
}

// addExpert adds weight times expert e's result for x to y.
func addExpert(y []float32, weight float32, t ops.ExpertTensors, e int, x []float32) {
	h := affine(t.Up, t.UpBias, e, x)
	if t.Gate == nil {
		for i, u := range h {
			h[i] = float32(activate(t.Activation, float64(u)))
		}
	} else {
		for i, g := range affine(t.Gate, t.GateBias, e, x) {
			h[i] *= float32(activate(t.Activation, float64(g)))
		}
	}
	for i, v := range affine(t.Down, t.DownBias, e, h) {
		y[i] += weight * v
	}
}

func (m model) route(x []float32) (ids []int, weights []float32) {
	for row := range slices.Chunk(x, hidden) {
		logits := affine(m.router, nil, 0, row)
		best := slices.Max(logits)
		first := slices.Index(logits, best)
		logits[first] = float32(math.Inf(-1))
		second := slices.Index(logits, slices.Max(logits))
		w := float32(1 / (1 + math.Exp(float64(logits[second]-best))))
		ids, weights = append(ids, first, second), append(weights, w, 1-w)
	}
	return ids, weights
}

func (m model) forward(x []float32) []float32 {
	ids, weights := m.route(x)
	y := make([]float32, len(x))
	for at := 0; at < len(x); at += hidden {
		for pair := at / hidden * topK; pair < (at/hidden+1)*topK; pair++ {
			addExpert(y[at:], weights[pair], m.experts, ids[pair], x[at:at+hidden])
		}
		if m.shared != nil {
			addExpert(y[at:], 1, *m.shared, 0, x[at:at+hidden])
		}
	}
	return y
}

// A stack is residual layers between an Upload and a Download, on a machine of its own.
type stack struct {
	feed    *ops.Feed
	y       *gorgonia.Node
	machine *ops.Machine
}

func newStack(rt *ops.Runtime, layers ...*ops.Layer) stack { return newStackOf(rt, hidden, layers...) }

func newStackOf(rt *ops.Runtime, hidden int, layers ...*ops.Layer) stack {
	g := gorgonia.NewGraph()
	feed := must(ops.NewFeed(g, tensor.Float32, 1, hidden))
	x := must(ops.Upload(feed.Node(), rt))
	for _, l := range layers {
		x = must(gorgonia.Add(x, must(ops.MoE(x, l))))
	}
	y := must(ops.Download(x))
	return stack{feed, y, must(ops.NewMachine(g))}
}

func (s stack) run(t *testing.T, x *tensor.Dense) []float32 {
	t.Helper()
	s.feed.Set(x)
	if err := s.machine.Run(t.Context()); err != nil {
		t.Error(err)
		return nil
	}
	return floats(s.y.Value())
}

func loadLayers(rt *ops.Runtime, n int) (layers []*ops.Layer) {
	for i := range n {
		layers = append(layers, newModel(uint64(i)).load(rt))
	}
	return layers
}

func randomMatrix(typ moe.Type, rows, cols int) (m moe.Matrix, decoded *tensor.Dense) {
	data := quant.Random(typ, rows*cols, rand.New(rand.NewPCG(1, 2)))
	values := make([]float32, rows*cols)
	quant.Decode(typ, values, data)
	return moe.Matrix{Type: typ, Rows: rows, Cols: cols, Data: bytes.NewReader(data)}, dense(values, rows, cols)
}
