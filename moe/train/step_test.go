package train_test

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"testing"

	"gorgonia.org/gorgonia"
	"pgregory.net/rapid"

	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/moe"
	"github.com/sluice/sluice/moe/train"
	"github.com/sluice/sluice/ops"
)

var nan, inf = float32(math.NaN()), float32(math.Inf(1))

func wantNotFinite(t *testing.T, err error, phrases ...string) {
	t.Helper()
	if reference.Refused(t, err, phrases...); !errors.Is(err, train.ErrNotFinite) {
		t.Errorf("%v does not match ErrNotFinite", err)
	}
}

func TestABadBatchIsRefusedAndLeavesNoTrace(t *testing.T) {
	for _, o := range []train.Optimizer{adamW, train.SGD{Rate: 0.1}, train.SGD{Rate: 0.1, Momentum: 0.9, ClipNorm: 1}} {
		begin := func() *model {
			store := newStore(t, o, twoLayers(experts)...)
			return newModel(store, load(newRuntime(t, nil, ops.ExpertMemory(0)), store))
		}
		m, undisturbed := begin(), begin()
		for step, poison := range []float32{nan, inf, -inf, 1e12, 1e30} {
			before, x := m.state(t), random(step, tokens, hidden)
			x.Float32s()[3] = poison
			check(t, errors.Join(gorgonia.Let(m.x, x), m.machine.Run(t.Context())))
			wantNotFinite(t, m.store.Step(m.dense()...), fmt.Sprintf("step %d is refused", step+1), "Discard")
			wantSame(t, "after the refusal", m.state(t), before)
			m.store.Discard(m.dense()...)
			check(t, m.trainTo(t.Context(), step+1))
		}
		check(t, undisturbed.trainTo(t.Context(), m.store.Steps()))
		wantSame(t, "in the end", m.state(t), undisturbed.state(t))
	}
}

// The one bad value is the last that a step reaches, after many slabs that are sound.
func TestAStepIsRefusedWholeWhateverWouldOverflow(t *testing.T) {
	const hidden, width = 256, 1024
	layer := must(randomExperts(1, 2, hidden, width).Layer(nil, 1))
	for _, c := range []struct {
		optimizer train.Optimizer
		grad      float32
		phrase    string
	}{
		{train.SGD{}, nan, "the gradient of"},
		{train.SGD{Rate: 1e10}, 1e30, "the weights of"},
		{train.SGD{Rate: 1e-30, Momentum: 0.9}, 3e38, "the optimiser's state for"},
		{train.AdamW{Rate: 0.01}, 1e20, "the optimiser's state for"},
	} {
		for _, owner := range []string{"expert 1 of blk.0.ffn_down_exps.weight", `tensor "bias"`} {
			store := newStore(t, c.optimizer, layer)
			source := store.Layers()[0].Source.(moe.TrainableSource)
			bias := train.Tensor{Name: "bias", Shape: []int{2}, Values: []float32{1, 2}}
			step := func(last float32) error {
				grad := random(2, hidden*width).Float32s()
				check(t, source.AddGradient(0, moe.Up, 0, grad))
				if bias.Grad = []float32{1, 1}; owner == `tensor "bias"` {
					bias.Grad[1] = last
				} else {
					grad[len(grad)-1] = last
				}
				check(t, source.AddGradient(1, moe.Down, 0, grad))
				return store.Step(bias)
			}
			if c.grad == 3e38 {
				check(t, step(c.grad)) // it takes two for momentum to overflow
			} else {
				check(t, step(1))
			}
			before := stateOf(t, store, bias)
			wantNotFinite(t, step(c.grad), c.phrase+" "+owner)
			wantSame(t, c.phrase, stateOf(t, store, bias), before)
			if source.Version(0) != 1 {
				t.Error("a refused step changed an expert's version")
			}
		}
	}
}

// A tensor's step is always tried on a copy, and an expert's is mostly let through by its bounds.
func TestBoundsLetThroughNoStepThatTryingWouldRefuse(t *testing.T) {
	layer := must(randomExperts(1, 1, 2, 2).Layer(nil, 1))
	power := func(t *rapid.T, least, most int) float64 {
		return math.Pow10(rapid.IntRange(least, most).Draw(t, "power"))
	}
	rapid.Check(t, func(t *rapid.T) {
		o := rapid.SampledFrom([]train.Optimizer{
			train.SGD{}, train.SGD{Momentum: 0.99}, train.SGD{WeightDecay: 1}, train.AdamW{}, train.AdamW{Beta2: 1e-9, Epsilon: 1e-30, WeightDecay: 1},
		}).Draw(t, "optimizer")
		bounded, tried := must(train.New("", o, layer)), must(train.New("", o, layer))
		defer bounded.Close()
		defer tried.Close()
		source := bounded.Layers()[0].Source.(moe.TrainableSource)
		var twins []train.Tensor
		for part := moe.Gate; part <= moe.Down; part++ {
			twins = append(twins, train.Tensor{Name: fmt.Sprint(part), Shape: []int{4}, Values: read(layer, part, 0), Grad: make([]float32, 4)})
		}
		for range 12 {
			rate, g, x := power(t, -10, 38), float32(power(t, -20, 25)), float32(power(t, -20, 25))
			twins[0].Grad[0] = g * x
			if err := errors.Join(bounded.SetRate(rate), tried.SetRate(rate), source.AddProduct(0, moe.Gate, []float32{g, 0}, []float32{x, 0})); err != nil {
				t.Fatal(err)
			}
			if got, want := bounded.Step(), tried.Step(twins...); (got == nil) != (want == nil) {
				t.Fatalf("the expert's step gives %v, and the tensors' %v", got, want)
			}
			bounded.Discard()
			if got := weights(bounded.Layers()[0]); slices.ContainsFunc(got, func(w float32) bool { return w-w != 0 }) {
				t.Fatalf("the weights are %v", got)
			}
		}
	})
}

func TestAWeightThatIsInfiniteAlreadyStopsNoStep(t *testing.T) {
	mask := train.Tensor{Name: "mask", Shape: []int{2}, Values: []float32{1, -inf}, Grad: []float32{1, 0}}
	if check(t, newStore(t, descend, twoLayers(2)[0]).Step(mask)); !slices.Equal(mask.Values, []float32{0, -inf}) {
		t.Errorf("the values are %v", mask.Values)
	}
}

func TestClippingScalesAllGradientsByTheirNormTogether(t *testing.T) {
	moved := func(limit float64) (all []float32) {
		store := newStore(t, descend, twoLayers(experts)...)
		m := newModel(store, load(newRuntime(t, nil), store))
		values := func() []float32 {
			all := slices.Concat(weights(store.Layers()[0]), weights(store.Layers()[1]))
			for _, d := range m.dense() {
				all = append(all, d.Values...)
			}
			return all
		}
		before := values()
		check(t, errors.Join(store.SetClipNorm(limit), m.run(t.Context(), 0), m.run(t.Context(), 1), store.Step(m.dense()...)))
		return minus(before, values())
	}
	grad, norm := moved(0), 0.0
	for _, g := range grad {
		norm = math.Hypot(norm, float64(g))
	}
	wantSame(t, "under the limit", reference.Bytes(moved(1.01*norm)), reference.Bytes(grad))
	for i := range grad {
		grad[i] /= 4
	}
	wantClose(t, "over the limit", moved(norm/4), grad, 1e-4)
}

func TestClippingTakesAGradientWhoseSquareWouldOverflow(t *testing.T) {
	store := newStore(t, train.AdamW{Rate: 0.5, ClipNorm: 1}, twoLayers(2)[0])
	bias := train.Tensor{Name: "bias", Shape: []int{2}, Values: []float32{1, 1}, Grad: []float32{3e30, -4e30}}
	check(t, store.Step(bias))
	wantClose(t, "bias", bias.Values, []float32{0.5, 1.5}, 1e-6)
	reference.Refused(t, store.SetClipNorm(-1), "clip", "not negative")
}
