package cuda

import (
	"fmt"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
)

// attentionBackParams is AttentionBack in attention_back.cuh.
type attentionBackParams struct {
	spans, q, k, v, qv, grad, sinks           device.Ptr
	qGrad, qvGrad, kParts, vParts, statistics device.Ptr
	tokens, heads, kvHeads, parts             int32
	dim, valueDim, window                     int32
	scale, cap                                float32
}

// wholeAttention returns the parameters that both directions have.
func (l *lowering) wholeAttention(op *kernel.Attention) attentionBackParams {
	p := attentionBackParams{
		q: op.Q, k: op.K, v: op.V, sinks: op.Sinks, statistics: l.scratch(8 * op.Tokens * op.Heads),
		tokens: int32(op.Tokens), heads: int32(op.Heads), kvHeads: int32(op.KVHeads),
		dim: int32(op.HeadDim), valueDim: int32(op.ValueDim()), window: attentionOf(op).window, scale: op.Scale, cap: op.Cap,
	}
	if op.Latent > 0 {
		p.qv = op.QV
	}
	return p
}

func (l *lowering) exactAttention(op *kernel.Attention) {
	p := l.wholeAttention(op)
	p.qvGrad = op.Out
	l.passInFloats("softmax_statistics", op.Batch, p, p.heads)
	l.passInFloats("weighted_values", op.Batch, p, p.heads)
}

func (l *lowering) attentionBack(op *kernel.AttentionBack) {
	parts, keys, p := groupParts(op), op.Tokens*op.KVHeads, l.wholeAttention(&op.Attention)
	p.grad, p.qGrad, p.qvGrad, p.kParts, p.vParts, p.parts = op.Grad, op.QGrad, op.QVGrad, op.KGrad, op.VGrad, int32(parts)
	if parts > 1 {
		p.kParts, p.vParts = l.scratch(4*keys*parts*op.HeadDim), l.scratch(4*keys*parts*op.ValueDim())
	}
	if op.Exact || isWide(&op.Attention) {
		l.passInFloats("softmax_statistics", op.Batch, p, p.heads)
		l.passInFloats("query_gradients", op.Batch, p, p.heads)
		l.passInFloats("key_value_gradients", op.Batch, p, p.kvHeads*p.parts)
	} else {
		l.attendBackInHalves(op.Batch, p)
	}
	if parts > 1 {
		l.sumParts(p.kParts, op.KGrad, keys, parts, op.HeadDim, false)
		l.sumParts(p.vParts, op.VGrad, keys, parts, op.ValueDim(), false)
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

func (l *lowering) passInFloats(name string, batch kernel.Batch, p attentionBackParams, heads int32) {
	for b := range pieces(batch, maxGridRows) {
		p.spans = b.Spans
		s := shape{grid: [3]int{ceilDiv(b.Rows, squareSide) * int(heads), b.Count}, threads: squareThreads}
		launch(l, l.modules.named("attention_back_floats"), name, s, &p)
		l.spread()
	}
}

// halvesParams is HalvesParams in attention_back_halves.cuh.
type halvesParams struct {
	back          attentionBackParams
	q, grad, k, v device.Ptr
	blockRows     int32
}

func (l *lowering) attendBackInHalves(batch kernel.Batch, back attentionBackParams) {
	const warps, tile = 4, 32 // tile is TILE
	size := headSizes[min(int(back.dim-1)/64, len(headSizes)-1)]
	m := l.modules.named(fmt.Sprint("attention_back", size.dim))
	common := tile * (8 + 2*size.rowBytes()) // HalvesShared
	blockRows := min(warps, (l.info.MaxShared-common)/(2*size.warpRows*size.rowBytes())) * size.warpRows

	halves := func(heads int32) device.Ptr { return l.scratch(2 * int(heads) * int(back.tokens) * size.dim) }
	p := halvesParams{back, halves(back.heads), halves(back.heads), halves(back.kvHeads), halves(back.kvHeads), int32(blockRows)}
	launch(l, m, "round_inputs", warpEach(int(back.tokens)*int(back.heads+back.kvHeads)), &p)
	for b := range pieces(batch, maxGridRows) {
		p.back.spans = b.Spans
		pass := func(name string, heads int32, ownArrays int) {
			grid := [3]int{ceilDiv(b.Rows, blockRows) * int(heads), b.Count}
			launch(l, m, name, shape{grid: grid, threads: 32 * warps, shared: common + ownArrays*blockRows*size.rowBytes()}, &p)
			l.spread()
		}
		pass("softmax_statistics", back.heads, 2)
		pass("query_gradients", back.heads, 2)
		pass("key_gradients", back.kvHeads*back.parts, 2)
		pass("value_gradients", back.kvHeads*back.parts, 1)
	}
}
