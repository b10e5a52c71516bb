package cuda

import (
	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
)

// sequenceModules are the modules that Prepare loads for every model. The others depend on its
// shapes, and are loaded by their first launch.
var sequenceModules = []string{"rope", "pointwise", "dispatch", "topk"}

// lowerSequence lowers or delays operation i if it involves no weight format, and reports whether
// it did.
func (l *lowering) lowerSequence(i int) bool {
	switch op := l.ops[i].(type) {
	case *kernel.RMSNorm:
		return l.delayHeadNorm(i, op)
	case *kernel.Rope:
		l.rope(i, op)
	case *kernel.Attention:
		l.attention(i, op)
	case *kernel.ExactAttention:
		l.exactAttention(&op.Attention)
	case *kernel.Select:
		l.selectGroups(op)
	case *kernel.CausalConv:
		l.causalConv(op)
	case *kernel.DeltaRule:
		l.deltaRule(op)
	case *kernel.ChannelDelta:
		l.channelDelta(op)
	case *kernel.LayerNorm:
		l.layerNorm(op)
	case *kernel.KeepColumns:
		l.keepColumns(op)
	case *kernel.TopK:
		l.topK(op)
	case *kernel.Scale:
		launch(l, l.modules.named("pointwise"), "scale", threadEach(op.N),
			&scaleParams{op.X, op.Out, int64(op.N), op.Factor, op.Limit, flag(op.Soft)})
	case *kernel.Activate:
		launch(l, l.modules.named("pointwise"), "activate_values", threadEach(op.N),
			&activateParams{op.Gate, op.Up, op.Out, int64(op.N), activationOf(op.Activation)})
	default:
		return l.lowerStreams(op) || l.lowerCompressed(op) || l.lowerGradient(op) || l.lowerBackward(op)
	}
	return true
}

// spread keeps the last launch from starting early. That is for long kernels whose blocks do not fill
// the GPU: early blocks crowd onto the multiprocessors that come free first, and then run slower.
func (l *lowering) spread() {
	if !l.sizing {
		l.kernels[len(l.kernels)-1].Overlap = false
	}
}

// threadEach is the shape with a thread for each of n items.
func threadEach(n int) shape {
	const threads = 256
	return shape{grid: [3]int{ceilDiv(n, threads)}, threads: threads}
}

// warpEach is the shape with a warp for each of n items, eight to a block.
func warpEach(n int) shape { return threadEach(32 * n) }

type scaleParams struct {
	x, out        device.Ptr
	n             int64
	factor, limit float32
	soft          int32
}

type activateParams struct {
	gate, up, out device.Ptr
	n             int64
	activation    activation
}
