package train_test

import (
	"fmt"
	"math"
	"slices"
	"strconv"
	"testing"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/internal/testing/needs"
	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/moe"
	"github.com/sluice/sluice/moe/checkpoint"
	"github.com/sluice/sluice/moe/train"
	"github.com/sluice/sluice/ops"
)

// descend is the optimiser with which a step takes away just the gradient.
var descend = train.SGD{Rate: 1}

// backward feeds grad back through the layer, on a stock machine, and returns Σ output·grad.
func backward(t *testing.T, layer *ops.Layer, x, grad *tensor.Dense) float32 {
	t.Helper()
	g := gorgonia.NewGraph()
	in := input(g, "x", x)
	cost := must(gorgonia.Sum(must(gorgonia.HadamardProd(input(g, "grad", grad.Clone().(*tensor.Dense)), must(ops.MoE(in, layer))))))
	var value gorgonia.Value
	gorgonia.Read(cost, &value)
	must(gorgonia.Grad(cost, in))
	check(t, gorgonia.NewTapeMachine(g).RunAll())
	return value.Data().(float32)
}

func TestExpertGradientsMatchTheReference(t *testing.T) {
	want := reference.Expected(t, "qwen3_moe")
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		for _, format := range reference.Formats {
			ckpt := must(checkpoint.Open(reference.Path(t, "models", "qwen3_moe", format)))
			store := newStore(t, descend, must(ckpt.Layer(must(strconv.Atoi(want.Metadata["moe.layer"])))))
			check(t, ckpt.Close())
			l := store.Layers()[0]
			stacked := func(parts ...moe.Part) (values []float32) {
				for e := range l.Experts {
					for _, part := range parts {
						values = append(values, read(l, part, e)...)
					}
				}
				return values
			}
			gateUp, down := stacked(moe.Gate, moe.Up), stacked(moe.Down)

			n := len(want.Floats("moe.input")) / l.Hidden
			layer := load(newRuntime(t, dev, ops.ExpertMemory(0), ops.Exact()), store)[0]
			backward(t, layer, dense(want.Floats("moe.input"), n, l.Hidden), dense(want.Floats("moe.grad_output"), n, l.Hidden))
			check(t, store.Step())
			wantClose(t, format+" gate and up", minus(gateUp, stacked(moe.Gate, moe.Up)), want.Floats("moe.grad_gate_up"), 1e-4)
			wantClose(t, format+" down", minus(down, stacked(moe.Down)), want.Floats("moe.grad_down"), 1e-4)
		}
	})
}

// nudged is a source with one part of all experts moved along a direction.
type nudged struct {
	moe.Layer
	part      moe.Part
	direction []float32
	by        float32
}

func (n nudged) ReadExpert(expert int, part moe.Part, offset int, dst []byte) error {
	values := read(n.Layer, part, expert)
	if part == n.part {
		for i := range values {
			values[i] += n.by * n.direction[expert*len(values)+i]
		}
	}
	copy(dst, reference.Bytes(values)[offset:])
	return nil
}

// Few tokens leave the device as factors, and many as their product.
func TestEveryPartsGradientMatchesFiniteDifferences(t *testing.T) {
	biased := randomExperts(1, 3, hidden, width)
	biased.DownBias = random(4, 3, hidden)
	clamped := must(biased.Layer(random(5, 3, hidden), topK))
	clamped.FFN.Activation, clamped.FFN.Alpha, clamped.FFN.Limit = moe.ClampedSwiGLU, 1.702, 7
	frozen := newRuntime(t, nil, ops.Exact())
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		for i, l := range append(twoLayers(3), clamped) {
			for _, n := range []int{4, 300} {
				x, grad := random(6, n, hidden), random(7, n, hidden)
				store := newStore(t, descend, l)
				backward(t, load(newRuntime(t, dev, ops.ExpertMemory(0), ops.Exact()), store)[0], x, grad)
				check(t, store.Step())
				for part := range moe.Parts {
					// Along a gradient, the slope is its length.
					got := minus(read(l, part, 0, 1, 2), read(store.Layers()[0], part, 0, 1, 2))
					if len(got) == 0 {
						continue
					}
					const h = 0.02
					var norm float64
					for _, g := range got {
						norm = math.Hypot(norm, float64(g))
					}
					cost := func(by float64) float32 {
						moved := l
						moved.Source = nudged{l, part, got, float32(by / norm)}
						return backward(t, must(frozen.NewMoE(moved)), x, grad)
					}
					what := fmt.Sprintf("part %d of layer %d with %d tokens", part, i, n)
					wantClose(t, what, []float32{float32(norm)}, []float32{(cost(h) - cost(-h)) / (2 * h)}, 2e-3)
				}
			}
		}
	})
}

// The larger layer has several slabs, and gradients that fill more than one of a run's readbacks.
func TestMicroBatchesAddUpToTheirWhole(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		for _, size := range [][2]int{{hidden, width}, {500, 710}} {
			hidden := size[0]
			l := must(randomExperts(1, 2, hidden, size[1]).Layer(random(4, 2, hidden), topK))
			x, grad := random(5, 280, hidden).Float32s(), random(6, 280, hidden).Float32s()
			gradient := func(cuts ...int) []float32 {
				store := newStore(t, descend, l)
				layer := load(newRuntime(t, dev, ops.ExpertMemory(0)), store)[0]
				for i, end := range cuts[1:] {
					lo, hi := cuts[i]*hidden, end*hidden
					backward(t, layer, dense(x[lo:hi], end-cuts[i], hidden), dense(grad[lo:hi], end-cuts[i], hidden))
				}
				check(t, store.Step())
				return minus(weights(l), weights(store.Layers()[0]))
			}
			whole := gradient(0, 280)
			for _, cuts := range [][]int{{0, 2, 5, 275, 280}, {0, 8, 16, 116, 216, 276, 280}} {
				wantClose(t, fmt.Sprint(size, cuts), gradient(cuts...), whole, 1e-5)
			}
			if testing.Short() {
				break
			}
		}
	})
}

// textbook is an optimiser for one array, in float64.
type textbook struct {
	w, m, v []float64
	steps   float64
}

func (b *textbook) step(o train.Optimizer, rate float64, grad []float32) {
	b.steps++
	for i, g := range grad {
		switch g := float64(g); o := o.(type) {
		case train.SGD:
			b.m[i] = o.Momentum*b.m[i] + g
			b.w[i] -= rate * (b.m[i] + o.WeightDecay*b.w[i])
		case train.AdamW:
			b.m[i], b.v[i] = 0.9*b.m[i]+0.1*g, o.Beta2*b.v[i]+(1-o.Beta2)*g*g
			m, v := b.m[i]/(1-math.Pow(0.9, b.steps)), b.v[i]/(1-math.Pow(o.Beta2, b.steps))
			b.w[i] -= rate * (m/(math.Sqrt(v)+1e-8) + o.WeightDecay*b.w[i])
		}
	}
}

func convert[To, From float32 | float64](values []From) []To {
	out := make([]To, len(values))
	for i, v := range values {
		out[i] = To(v)
	}
	return out
}

func TestOptimizersFollowTheTextbookAndSkipIdleExperts(t *testing.T) {
	const size = hidden * width
	for _, o := range []train.Optimizer{
		train.SGD{WeightDecay: 0.5}, train.SGD{Momentum: 0.8}, train.AdamW{Beta2: 0.95, WeightDecay: 0.3},
	} {
		store := newStore(t, o, twoLayers(3)[0])
		l := store.Layers()[0]
		source := l.Source.(moe.TrainableSource)
		extra := train.Tensor{Name: "extra", Shape: []int{size}, Values: read(l, moe.Up, 0)}
		var want [3]textbook
		for e := range want {
			want[e] = textbook{w: convert[float64](read(l, moe.Up, e)), m: make([]float64, size), v: make([]float64, size)}
		}
		for step := range 9 {
			rate := 0.1 / float64(step+1)
			check(t, store.SetRate(rate))
			// Expert 0 is always busy, 1 now and then, and 2 never.
			for _, e := range [][]int{{0, 1}, {0}, {0}}[step%3] {
				grad := random(10*step+e, size).Float32s()
				clear(grad[size-5:])
				check(t, source.AddGradient(e, moe.Up, 100, grad[100:size-5]))
				check(t, source.AddGradient(e, moe.Up, 0, grad[:100]))
				if want[e].step(o, rate, grad); e == 0 {
					extra.Grad = grad
				}
			}
			check(t, store.Step(extra))
			if slices.Max(extra.Grad) != 0 {
				t.Error("a step left a tensor's gradient as it was")
			}
		}
		for e, w := range want {
			wantClose(t, fmt.Sprintf("%+v, expert %d", o, e), read(l, moe.Up, e), convert[float32](w.w), 1e-6)
			if version := source.Version(e); version != uint64(w.steps) {
				t.Errorf("expert %d took %v steps, and has version %d", e, w.steps, version)
			}
		}
		wantSame(t, "a tensor and an expert with the same gradients", reference.Bytes(extra.Values), reference.Bytes(read(l, moe.Up, 0)))
	}
}

func TestAStepAllocatesLessThanOneExpertsGradient(t *testing.T) {
	needs.SteadyPools(t)
	const hidden, width, experts = 256, 512, 8
	store := newStore(t, adamW, must(randomExperts(1, experts, hidden, width).Layer(random(4, experts, hidden), topK)))
	layer := load(newRuntime(t, nil, ops.ExpertMemory(0)), store)[0]
	x, grad := random(5, 32, hidden), random(6, 32, hidden)
	step := func() {
		backward(t, layer, x, grad)
		check(t, store.Step())
	}
	step()
	least := min(reference.Allocated(step), reference.Allocated(step))
	if expert := store.Layers()[0].ExpertBytes() / experts; least > expert {
		t.Errorf("a step allocated %d bytes, and one expert has %d", least, expert)
	}
}
