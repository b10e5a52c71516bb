package bench_test

import (
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/ops"
)

type layerShape struct{ hidden, width, experts, topK int }

type layerWeights struct {
	layerShape
	ops.ExpertTensors
	router *tensor.Dense
}

// random returns a float32 tensor of values between -0.1 and 0.1.
func random(rng *rand.Rand, shape ...int) *tensor.Dense {
	values := make([]float32, tensor.Shape(shape).TotalSize())
	for i := range values {
		values[i] = (rng.Float32() - 0.5) / 5
	}
	return tensor.New(tensor.WithShape(shape...), tensor.WithBacking(values))
}

func (s layerShape) weights(rng *rand.Rand) layerWeights {
	return layerWeights{s, ops.ExpertTensors{
		Gate: random(rng, s.experts, s.width, s.hidden),
		Up:   random(rng, s.experts, s.width, s.hidden),
		Down: random(rng, s.experts, s.hidden, s.width),
	}, random(rng, s.experts, s.hidden)}
}

// A forwardFunc runs a layer on a host tensor, and returns the result on the host.
type forwardFunc func(tb testing.TB, x *tensor.Dense) []float32

// sluiceForward puts the layer on a bare TapeMachine.
func sluiceForward(tb testing.TB, w layerWeights, tokens int, opts ...ops.Option) forwardFunc {
	rt, err := ops.NewRuntime(append(opts, ops.Device(dev))...)
	check(tb, err)
	tb.Cleanup(func() { check(tb, rt.Close()) })
	description, err := w.Layer(w.router, w.topK)
	check(tb, err)
	layer, err := rt.NewMoE(description)
	check(tb, err)
	g := gorgonia.NewGraph()
	x := gorgonia.NewMatrix(g, tensor.Float32, gorgonia.WithShape(tokens, w.hidden), gorgonia.WithName("x"))
	y, err := ops.MoE(x, layer)
	check(tb, err)
	machine := gorgonia.NewTapeMachine(g)
	tb.Cleanup(func() { check(tb, machine.Close()) })
	return func(tb testing.TB, input *tensor.Dense) []float32 {
		machine.Reset()
		check(tb, gorgonia.Let(x, input), machine.RunAll())
		return y.Value().Data().([]float32)
	}
}

// BenchmarkLayer runs one float32 layer with all its experts resident. It goes round several
// inputs, so that the same few experts do not stay in the processor's cache.
func BenchmarkLayer(b *testing.B) {
	shape, rng := layerShape{hidden: 2048, width: 768, experts: 16, topK: 2}, rand.New(rand.NewPCG(1, 0))
	weights := sync.OnceValue(func() layerWeights { return shape.weights(rng) })
	for _, tokens := range []int{1, 64} {
		var inputs []*tensor.Dense
		for range max(4, 32/tokens) {
			inputs = append(inputs, random(rng, tokens, shape.hidden))
		}
		measure := func(b *testing.B, forward forwardFunc) {
			for _, x := range inputs {
				forward(b, x)
			}
			for i := 0; b.Loop(); i++ {
				forward(b, inputs[i%len(inputs)])
			}
		}
		b.Run(fmt.Sprintf("tokens=%d/with=stock", tokens), func(b *testing.B) { measure(b, newStockMoE(b, weights()).forward) })
		b.Run(fmt.Sprintf("tokens=%d/with=sluice", tokens), func(b *testing.B) { measure(b, sluiceForward(b, weights(), tokens)) })
	}
}

func TestBothLayersComputeTheSame(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 0))
	w := layerShape{hidden: 64, width: 96, experts: 16, topK: 2}.weights(rng)
	stock := newStockMoE(t, w)
	for _, tokens := range []int{1, 64} {
		sluice := sluiceForward(t, w, tokens, ops.Exact())
		for range 3 {
			x := random(rng, tokens, w.hidden)
			if diff := reference.Error(sluice(t, x), stock.forward(t, x)); !(diff <= 1e-4) {
				t.Errorf("with %d tokens they differ by %g", tokens, diff)
			}
		}
	}
}
