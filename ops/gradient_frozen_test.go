package ops_test

import (
	"math/rand/v2"
	"testing"

	"gorgonia.org/gorgonia"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/moe"
	"github.com/sluice/sluice/ops"
	"github.com/sluice/sluice/ops/internal/exec"
)

// squareExperts holds the matrices of square experts end to end.
type squareExperts struct {
	data []byte
	size int // of one matrix
}

func (s squareExperts) ReadExpert(expert int, part moe.Part, offset int, dst []byte) error {
	copy(dst, s.data[(3*expert+int(part))*s.size+offset:])
	return nil
}

func squareLayer(typ moe.Type, data []byte, side, experts int) moe.Layer {
	return moe.Layer{
		Hidden: side, Experts: experts, FFN: moe.FFN{Width: side, Gate: typ, Up: typ, Down: typ},
		Source: squareExperts{data, quant.Size(typ, side*side)},
		Router: moe.Router{TopK: topK, Weight: must(moe.NewMatrix(experts, side, floats(random(1, experts, side))))},
	}
}

func inputGradient(t *testing.T, rt *ops.Runtime, m moe.Layer, tokens int) []float32 {
	t.Helper()
	x := input(gorgonia.NewGraph(), "x", random(2, tokens, m.Hidden))
	grads := must(gorgonia.Grad(dot(must(ops.MoE(x, must(rt.NewMoE(m)))), random(3, tokens, m.Hidden)), x))
	return runBare(t, grads[0])
}

func TestGradientsPassThroughExpertsOfEveryType(t *testing.T) {
	const side, experts = 256, 3
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		for _, typ := range quant.Types() {
			values := make([]float32, experts*3*side*side)
			data := quant.Random(typ, len(values), rand.New(rand.NewPCG(1, 2)))
			quant.Decode(typ, values, data)
			opts := []ops.Option{ops.ExpertMemory(0)}
			if dev.Info().Kind != device.CPU {
				opts = append(opts, ops.Exact()) // or else it takes tensor cores
			}
			rt := newRuntime(t, dev, opts...)
			want := inputGradient(t, rt, squareLayer(moe.F32, exec.Bytes(values), side, experts), 5)
			wantClose(t, typ.String(), inputGradient(t, rt, squareLayer(typ, data, side, experts), 5), want, 1e-4)
			check(t, rt.Close())
		}
	})
}

func TestABackwardPassTakesNoMoreMemoryForMoreExperts(t *testing.T) {
	const side = 64
	peak := func(experts int) int {
		rt := guarded(t, ops.ExpertMemory(0))
		inputGradient(t, rt, squareLayer(moe.F32, exec.Bytes(floats(random(4, experts*3, side, side))), side, experts), 64)
		return rt.Stats().PeakDeviceBytes
	}
	const perExpert = 4 * (side + 2*64) // its row of the router, and its logits with their gradients
	if few, many := peak(8), peak(128); many > few+120*perExpert {
		t.Errorf("the peak is %d bytes with 8 experts, and %d with 128", few, many)
	}
}
