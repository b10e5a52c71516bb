package cuda

import (
	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
)

// attentionBackParams is AttentionBack in attention_back.cuh.
type attentionBackParams struct {
	spans, q, k, v, qv, grad, sinks           device.Ptr
	qGrad, qvGrad, kParts, vParts, statistics device.Ptr
	tokens, heads, kvHeads, parts             int32
	dim, valueDim, window                     int32
	scale                                     float32
}

func (l *lowering) attentionBack(op *kernel.AttentionBack) {
	parts, keys := groupParts(op), op.Tokens*op.KVHeads
	p := attentionBackParams{
		q: op.Q, k: op.K, v: op.V, grad: op.Grad, sinks: op.Sinks,
		qGrad: op.QGrad, kParts: op.KGrad, vParts: op.VGrad, statistics: l.scratch(8 * op.Tokens * op.Heads),
		tokens: int32(op.Tokens), heads: int32(op.Heads), kvHeads: int32(op.KVHeads), parts: int32(parts),
		dim: int32(op.HeadDim), valueDim: int32(op.ValueDim()), window: attentionOf(&op.Attention).window, scale: op.Scale,
	}
	if op.Latent > 0 {
		p.qv, p.qvGrad = op.QV, op.QVGrad
	}
	if parts > 1 {
		p.kParts, p.vParts = l.scratch(4*keys*parts*op.HeadDim), l.scratch(4*keys*parts*op.ValueDim())
	}
	l.attendBackInFloats(op.Batch, p)
	if parts > 1 {
		l.addParts(p.kParts, op.KGrad, keys, parts, op.HeadDim)
		l.addParts(p.vParts, op.VGrad, keys, parts, op.ValueDim())
	}
}

// groupParts returns into how many equal parts each key head's group is cut. It decides the order of sums, so
// it must not depend on the batch.
func groupParts(op *kernel.AttentionBack) int {
	const enough = 16
	group := op.Heads / op.KVHeads
	parts := min(ceilDiv(enough, op.KVHeads), group)
	for group%parts != 0 {
		parts--
	}
	return parts
}

func (l *lowering) attendBackInFloats(batch kernel.Batch, p attentionBackParams) {
	for b := range pieces(batch, maxGridRows) {
		p.spans = b.Spans
		pass := func(name string, heads int32) {
			s := shape{grid: [3]int{ceilDiv(b.Rows, squareSide) * int(heads), b.Count}, threads: squareThreads}
			launch(l, l.modules.named("attention_back_floats"), name, s, &p)
			l.spread()
		}
		pass("softmax_statistics", p.heads)
		pass("query_gradients", p.heads)
		pass("key_value_gradients", p.kvHeads*p.parts)
	}
}

type partsParams struct {
	parts, out   device.Ptr
	n            int64
	count, width int32
}

func (l *lowering) addParts(parts, out device.Ptr, rows, count, width int) {
	launch(l, l.modules.named("attention_back_floats"), "add_parts", threadEach(rows*width),
		&partsParams{parts, out, int64(rows * width), int32(count), int32(width)})
}
