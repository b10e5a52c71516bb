package train_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/format/safetensors"
	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/moe"
	"github.com/sluice/sluice/moe/train"
	"github.com/sluice/sluice/ops"
)

const hidden, width, experts, topK, tokens = 16, 24, 10, 2, 20

var adamW = train.AdamW{Rate: 0.01, WeightDecay: 0.1}

// must panics on an error, which in a test's own setting up is no finding.
func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantClose(t *testing.T, what string, got, want []float32, tolerance float64) {
	t.Helper()
	if e := reference.Error(got, want); !(e <= tolerance) {
		t.Errorf("%s: relative error %.3g, want at most %g", what, e, tolerance)
	}
}

func wantSame(t *testing.T, what string, got, want []byte) {
	t.Helper()
	if len(want) == 0 || !bytes.Equal(got, want) {
		t.Fatalf("%s: the bits differ", what)
	}
}

func random(seed int, shape ...int) *tensor.Dense {
	rng := rand.New(rand.NewPCG(uint64(seed), 0))
	values := make([]float32, tensor.Shape(shape).TotalSize())
	for i := range values {
		values[i] = 0.3 * float32(rng.NormFloat64())
	}
	return dense(values, shape...)
}

func dense[T float32 | int](values []T, shape ...int) *tensor.Dense {
	return tensor.New(tensor.WithShape(shape...), tensor.WithBacking(values))
}

func input(g *gorgonia.ExprGraph, name string, t *tensor.Dense) *gorgonia.Node {
	return gorgonia.NodeFromAny(g, t, gorgonia.WithName(name))
}

func randomExperts(seed, n, hidden, width int) ops.ExpertTensors {
	return ops.ExpertTensors{Gate: random(seed, n, width, hidden), Up: random(seed+1, n, width, hidden), Down: random(seed+2, n, hidden, width)}
}

// twoLayers returns a gated layer with a shared expert, and a plain one with biases.
func twoLayers(experts int) []moe.Layer {
	first := must(randomExperts(10, experts, hidden, width).Layer(random(13, experts, hidden), topK))
	first.Shared = must(randomExperts(14, 1, hidden, 8).Shared())
	plain := randomExperts(20, experts, hidden, width)
	plain.Gate, plain.UpBias, plain.Activation = nil, random(24, experts, width), moe.GELU
	return []moe.Layer{first, must(plain.Layer(random(23, experts, hidden), topK))}
}

func newStore(t testing.TB, o train.Optimizer, layers ...moe.Layer) *train.Store {
	t.Helper()
	store, err := train.New(t.TempDir(), o, layers...)
	check(t, err)
	t.Cleanup(func() { check(t, store.Close()) })
	return store
}

func resume(t *testing.T, from string) *train.Store {
	t.Helper()
	store, err := train.Resume(t.TempDir(), from)
	check(t, err)
	t.Cleanup(func() { check(t, store.Close()) })
	return store
}

func newRuntime(t testing.TB, dev device.Device, opts ...ops.Option) *ops.Runtime {
	t.Helper()
	choice := ops.DeviceName("cpu")
	if dev != nil {
		choice = ops.Device(dev)
	}
	rt, err := ops.NewRuntime(append(opts, choice)...)
	check(t, err)
	t.Cleanup(func() { check(t, rt.Close()) })
	return rt
}

// read returns one part of some experts, end to end.
func read(l moe.Layer, part moe.Part, experts ...int) []float32 {
	var values []float32
	for _, e := range experts {
		data := make([]float32, l.FFN.Size(l.Hidden, part)/4)
		if err := l.Source.ReadExpert(e, part, 0, reference.Bytes(data)); err != nil {
			panic(err)
		}
		values = append(values, data...)
	}
	return values
}

// weights returns all parts of all a layer's experts.
func weights(l moe.Layer) (values []float32) {
	for e := range l.Experts {
		for part := range moe.Parts {
			values = append(values, read(l, part, e)...)
		}
	}
	return values
}

func minus(a, b []float32) []float32 {
	a = slices.Clone(a)
	for i := range a {
		a[i] -= b[i]
	}
	return a
}

func tensorsFile(dir string) string { return filepath.Join(dir, "model.safetensors") }

// A model is a store's layers as residual blocks, with their routers as nodes, and a head. It learns
// to reverse its input.
type model struct {
	store      *train.Store
	x, target  *gorgonia.Node
	parameters gorgonia.Nodes
	loss       gorgonia.Value
	machine    *ops.Machine
}

func load(rt *ops.Runtime, store *train.Store) (layers []*ops.Layer) {
	for _, l := range store.Layers() {
		layers = append(layers, must(rt.NewMoE(l)))
	}
	return layers
}

func newModel(store *train.Store, layers []*ops.Layer) *model {
	g := gorgonia.NewGraph()
	m := &model{store: store, x: input(g, "x", random(0, tokens, hidden)), target: input(g, "target", random(0, tokens, hidden))}
	h := m.x
	for i, layer := range layers {
		r := must(store.Router(i))
		router := input(g, r.Name, dense(r.Values, r.Shape...))
		logits := must(gorgonia.Mul(h, must(gorgonia.Transpose(router))))
		h, m.parameters = must(gorgonia.Add(must(ops.MoEFromLogits(h, logits, layer)), h)), append(m.parameters, router)
	}
	head := input(g, "head", random(1, hidden, hidden))
	m.parameters = append(m.parameters, head)
	cost := must(gorgonia.Mean(must(gorgonia.Square(must(gorgonia.Sub(must(gorgonia.Mul(h, head)), m.target))))))
	gorgonia.Read(cost, &m.loss)
	must(gorgonia.Grad(cost, m.parameters...))
	m.machine = must(ops.NewMachine(g, gorgonia.BindDualValues(m.parameters...)))
	return m
}

// start returns a model of twoLayers that has taken no steps.
func start(t *testing.T, dev device.Device, opts ...ops.Option) *model {
	store := newStore(t, adamW, twoLayers(experts)...)
	return newModel(store, load(newRuntime(t, dev, opts...), store))
}

func (m *model) dense() []train.Tensor { return must(ops.Tensors(m.parameters...)) }

// run adds the gradients of a numbered batch.
func (m *model) run(ctx context.Context, batch int) error {
	x := random(1000+batch, tokens, hidden)
	target := slices.Clone(x.Float32s())
	for row := range slices.Chunk(target, hidden) {
		slices.Reverse(row)
	}
	if err := errors.Join(gorgonia.Let(m.x, x), gorgonia.Let(m.target, dense(target, tokens, hidden))); err != nil {
		return err
	}
	return m.machine.Run(ctx)
}

func (m *model) trainTo(ctx context.Context, step int) error {
	for m.store.Steps() < step {
		if err := m.run(ctx, m.store.Steps()); err != nil {
			return fmt.Errorf("step %d: %w", m.store.Steps(), err)
		}
		if err := m.store.Step(m.dense()...); err != nil {
			return err
		}
	}
	return nil
}

// state returns every bit that training has touched.
func (m *model) state(t *testing.T) []byte { return stateOf(t, m.store, m.dense()...) }

func stateOf(t *testing.T, store *train.Store, dense ...train.Tensor) []byte {
	t.Helper()
	dir := t.TempDir()
	check(t, store.Save(dir, dense...))
	return stateIn(dir)
}

// stateIn returns a save's step, optimiser and tensors, which are the same in runs that train alike.
func stateIn(dir string) []byte {
	file := must(os.ReadFile(tensorsFile(dir)))
	h := must(safetensors.Read(bytes.NewReader(file), int64(len(file))))
	state := []byte(h.Metadata["step"] + h.Metadata["optimizer"])
	for _, t := range h.Tensors {
		if t.Name != "crc32" { // which covers the run's identity
			state = append(fmt.Append(state, t.Name, t.DType, t.Shape), file[t.Offset:][:t.Size()]...)
		}
	}
	return state
}
