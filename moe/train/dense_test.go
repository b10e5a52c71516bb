package train_test

import (
	"errors"
	"io"
	"math"
	"slices"
	"testing"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/moe/train"
	"github.com/sluice/sluice/ops"
)

// float64Model is a layer between a float64 router and a float64 scalar.
func float64Model(t *testing.T, store *train.Store) *model {
	wide := func(seed int, shape ...int) *tensor.Dense {
		return tensor.New(tensor.WithShape(shape...), tensor.WithBacking(convert[float64](random(seed, shape...).Float32s())))
	}
	g, r := gorgonia.NewGraph(), must(store.Router(0))
	x, router := input(g, "x", wide(1, tokens, hidden)), input(g, r.Name, wide(2, r.Shape...))
	gain := gorgonia.NewScalar(g, tensor.Float64, gorgonia.WithName("gain"), gorgonia.WithValue(math.Pi))
	y := must(ops.MoEFromLogits(x, must(gorgonia.Mul(x, must(gorgonia.Transpose(router)))), load(newRuntime(t, nil), store)[0]))
	m := &model{store: store, parameters: gorgonia.Nodes{router, gain}}
	must(gorgonia.Grad(must(gorgonia.Mean(must(gorgonia.Square(must(gorgonia.Sub(must(gorgonia.Mul(y, gain)), x)))))), m.parameters...))
	m.machine = must(ops.NewMachine(g, gorgonia.BindDualValues(m.parameters...)))
	return m
}

func TestFloat64NodesTrainAndResumeToTheSameBits(t *testing.T) {
	solver := gorgonia.NewVanillaSolver(gorgonia.WithLearnRate(0.1))
	for name, step := range map[string]func(*model) error{
		"the store": func(m *model) error { return m.store.Step(m.dense()...) },
		"a solver": func(m *model) error {
			return errors.Join(m.store.Step(), solver.Step(gorgonia.NodesToValueGrads(m.parameters)))
		},
	} {
		twoSteps := func(m *model) {
			for range 2 {
				check(t, errors.Join(m.machine.Run(t.Context()), step(m)))
			}
		}
		m, dir := float64Model(t, newStore(t, adamW, twoLayers(experts)[0])), t.TempDir()
		twoSteps(m)
		check(t, m.store.Save(dir, m.dense()...))
		router, gain := m.dense()[0], m.dense()[1].Values64[0]
		if gain == math.Pi || gain == float64(float32(gain)) {
			t.Errorf("%s left the gain at %v", name, gain)
		}
		for _, stored := range []string{router.Name, "dense." + router.Name} {
			wantSame(t, stored, reference.Bytes(must(open(t, dir).Vector(stored, router.Shape...))), reference.Bytes(convert[float32](router.Values64)))
		}

		again := float64Model(t, resume(t, dir))
		reference.Refused(t, again.store.Restore(train.Tensor{Name: "gain", Values: []float32{0}}), "is F32, but was trained as F64")
		check(t, again.store.Restore(again.dense()...))
		twoSteps(m)
		twoSteps(again)
		wantSame(t, name, again.state(t), m.state(t))
	}
}

func TestFloat64TensorsFollowTheTextbookAtTheirOwnPrecision(t *testing.T) {
	o := train.AdamW{Rate: 0.1, Beta2: 0.95, WeightDecay: 0.3}
	store, got := newStore(t, o, twoLayers(2)[0]), train.Tensor{Name: "w", Shape: []int{2}, Values64: []float64{math.Pi, math.E}}
	want := textbook{w: slices.Clone(got.Values64), m: make([]float64, 2), v: make([]float64, 2)}
	for step := range 5 {
		grad := random(step, 2).Float32s()
		want.step(o, o.Rate, grad)
		got.Grad64 = convert[float64](grad)
		check(t, store.Step(got))
	}
	if !(math.Hypot(got.Values64[0]-want.w[0], got.Values64[1]-want.w[1]) <= 1e-13) || slices.Max(got.Grad64) != 0 {
		t.Errorf("got %+v, want %v", got, want.w)
	}
	got.Grad64[0] = 1e200
	wantNotFinite(t, store.Step(got), `state for tensor "w"`)
}

func TestACheckpointHasASavesTensorsWhateverTheirNames(t *testing.T) {
	var all []train.Tensor
	var names []string
	for i, name := range []string{"a", "head", "lm_head.weight", "model.layers.0.mlp.gate.weight", "model.norm.weight", "w1", "x_blocks"} {
		d := train.Tensor{Name: name, Shape: []int{2, 3}, Values: random(i, 6).Float32s(), Grad: make([]float32, 6)}
		if i == 0 {
			d.Values, d.Values64, d.Grad64 = nil, convert[float64](d.Values), make([]float64, 6)
		}
		all, names = append(all, d), append(names, "dense."+name)
	}
	store, dir := newStore(t, descend, twoLayers(2)...), t.TempDir()
	check(t, errors.Join(store.Step(all...), store.Save(dir, all...)))
	ckpt := open(t, dir)
	if got := ckpt.Weights(); !slices.Equal(got, names) {
		t.Errorf("the weights are %q, want %q", got, names)
	}
	for i, name := range names {
		want, matrix := reference.Bytes(random(i, 6).Float32s()), must(ckpt.Matrix(name, 2, 3))
		wantSame(t, name, reference.Bytes(must(ckpt.Vector(name, 2, 3))), want)
		wantSame(t, name, must(io.ReadAll(io.NewSectionReader(matrix.Data, 0, int64(matrix.Size())))), want)
	}

	head := resumed(t, nil, version1).dense()[2]
	wantSame(t, "version 1", reference.Bytes(must(open(t, version1).Vector("dense.head", head.Shape...))), reference.Bytes(head.Values))
}

func TestTiedTensorsBothMoveTheirValues(t *testing.T) {
	const n = 1 << 18
	values := make([]float32, n)
	tied := func(name string) train.Tensor {
		return train.Tensor{Name: name, Shape: []int{n}, Values: values, Grad: slices.Repeat([]float32{1}, n)}
	}
	check(t, newStore(t, descend, twoLayers(2)[0]).Step(tied("embedding"), tied("head")))
	if least, most := slices.Min(values), slices.Max(values); least != -2 || most != -2 {
		t.Errorf("the values are from %v to %v, want -2", least, most)
	}
}
