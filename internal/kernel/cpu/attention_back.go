package cpu

import (
	"math"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
)

// The backward pass of attention takes two rounds, so that no sum spans two tasks. In the first a task has
// a tile of one head's queries, and goes through all that they see. It leaves two statistics of each
// query's softmax, with which the second can make any weight again. There a task has a tile of one head's keys.
const (
	tileQueries = 24
	tileKeys    = 64
)

type attentionBackSpace struct {
	weights, slopes perWorker // of a tile's queries, by key: the softmax, and the gradient of its logits
	latent, capped  perWorker // the second has the slope of the soft cap at each logit
	// For each token and head: the logarithm of the softmax's denominator, and the mean that it gives
	// the gradients of its weights.
	logTotals, means grid
}

func (b *backend) attentionBackSpace(s *scratch, op *kernel.AttentionBack) attentionBackSpace {
	keys := op.Batch.Rows
	if op.Window > 0 {
		keys = min(keys, max(op.Window+tileQueries, tileKeys))
	}
	return attentionBackSpace{
		weights: b.takePerWorker(s, tileQueries, keys), slopes: b.takePerWorker(s, tileQueries, keys), latent: b.takePerWorker(s, tileQueries, tileKeys),
		capped: b.takePerWorker(s, tileQueries, keys), logTotals: takeGrid(s, op.Heads, op.Tokens), means: takeGrid(s, op.Heads, op.Tokens),
	}
}

func (l launch) attentionBack(op *kernel.AttentionBack, space attentionBackSpace) {
	type args = spaced[kernel.AttentionBack, attentionBackSpace]
	cost := op.Tokens * op.Batch.Rows * op.Heads * op.ValueDim() / fmaShare
	each(l, with(op, space), op.Batch.Count*op.Heads*ceilDiv(op.Batch.Rows, tileQueries), cost, func(l launch, a args, task, worker int) {
		span, head, lo, hi := l.tileOf(a.op.Batch, task, a.op.Heads, tileQueries)
		if lo < hi {
			l.headBack(a.op, a.space, span, head, worker).queries(lo, hi)
		}
	})
	each(l, with(op, space), op.Batch.Count*op.KVHeads*ceilDiv(op.Batch.Rows, tileKeys), cost, func(l launch, a args, task, worker int) {
		span, kvHead, lo, hi := l.tileOf(a.op.Batch, task, a.op.KVHeads, tileKeys)
		for i, group := 0, a.op.Heads/a.op.KVHeads; i < group && lo < hi; i++ {
			l.headBack(a.op, a.space, span, kvHead*group+i, worker).keys(lo, hi, i > 0)
		}
	})
}

// tileOf returns a task's part of a batch. Past the end of its span, that has no rows.
func (l launch) tileOf(b kernel.Batch, task, heads, rows int) (span *kernel.Span, head, lo, hi int) {
	tiles := ceilDiv(b.Rows, rows)
	span, lo = &l.spans(b)[task/tiles/heads], task%tiles*rows
	return span, task / tiles % heads, lo, min(lo+rows, int(span.Rows))
}

// A headBack is one head's arrays, with a row for each token of a span.
type headBack struct {
	*backend
	op                              *kernel.AttentionBack
	q, k, v, qv, grad               grid
	qGrad, kGrad, vGrad             grid
	qvGrad                          grid
	sink                            float32
	logTotals, means                []float32
	weights, slopes, latent, capped grid
}

func (l launch) headBack(op *kernel.AttentionBack, space attentionBackSpace, span *kernel.Span, head, worker int) *headBack {
	ofQuery := func(p device.Ptr, width int) grid { return l.rowsOf(span, p, op.Heads*width).head(head, width) }
	ofKey := func(p device.Ptr, width int) grid {
		return l.rowsOf(span, p, op.KVHeads*width).head(head/(op.Heads/op.KVHeads), width)
	}
	h := &headBack{
		backend: l.backend, op: op, sink: -math.MaxFloat32, grad: ofQuery(op.Grad, op.ValueDim()),
		q: ofQuery(op.Q, op.HeadDim), qGrad: ofQuery(op.QGrad, op.HeadDim),
		k: ofKey(op.K, op.HeadDim), kGrad: ofKey(op.KGrad, op.HeadDim),
		v: ofKey(op.V, op.ValueDim()), vGrad: ofKey(op.VGrad, op.ValueDim()),
		logTotals: space.logTotals.row(head)[span.First:], means: space.means.row(head)[span.First:],
		weights: space.weights.of(worker), slopes: space.slopes.of(worker), latent: space.latent.of(worker), capped: space.capped.of(worker),
	}
	if op.Latent > 0 {
		h.qv, h.qvGrad = ofQuery(op.QV, op.Latent), ofQuery(op.QVGrad, op.Latent)
	}
	if op.Sinks != 0 {
		h.sink = l.floats(op.Sinks, op.Heads)[head]
	}
	return h
}

// earliest returns the first position that a query sees.
func (h *headBack) earliest(query int) int {
	if h.op.Window > 0 {
		return max(0, query+1-h.op.Window)
	}
	return 0
}

// products returns the logits of queries [lo, hi) for keys [from, to), and the gradients of their weights.
func (h *headBack) products(lo, hi, from, to int) (logits, grads grid) {
	logits, grads = h.weights.corner(hi-lo, to-from), h.slopes.corner(hi-lo, to-from)
	for first := from; first < to; first += tileKeys {
		end := min(first+tileKeys, to)
		part := logits.colRange(first-from, end-from)
		h.dots(part, h.q.rowRange(lo, hi), h.k.rowRange(first, end))
		h.dots(grads.colRange(first-from, end-from), h.grad.rowRange(lo, hi), h.v.rowRange(first, end))
		if h.op.Latent == 0 {
			continue
		}
		more := h.latent.corner(part.rows, part.cols)
		h.dots(more, h.qv.rowRange(lo, hi), h.v.rowRange(first, end))
		for i := range more.rows {
			h.mix(single(part.row(i)), 1, factors{data: one}, single(more.row(i)))
		}
	}
	for i := range logits.rows {
		row, limit := logits.row(i), h.op.Cap
		h.scaleBy(row, h.op.Scale)
		softCap(row, limit)
		for j := 0; limit > 0 && j < len(row); j++ {
			h.capped.row(i)[j] = 1 - row[j]/limit*(row[j]/limit)
		}
	}
	return logits, grads
}

// seen returns the part of a query's row, which starts at key from, that the query sees. It zeroes the rest.
func (h *headBack) seen(row []float32, query, from int) []float32 {
	lo := min(max(h.earliest(query)-from, 0), len(row))
	hi := min(max(query+1-from, lo), len(row))
	clear(row[:lo])
	clear(row[hi:])
	return row[lo:hi]
}

// throughSoftmax turns the gradients of a query's weights into those of its dot products.
func (h *headBack) throughSoftmax(grads, weights []float32, mean float32) {
	for j, w := range weights {
		grads[j] = h.op.Scale * w * (grads[j] - mean)
	}
}

// throughCap takes those of a tile's logits on through any soft cap.
func (h *headBack) throughCap(slopes grid) {
	for i := 0; h.op.Cap > 0 && i < slopes.rows; i++ {
		for j := range slopes.row(i) {
			slopes.row(i)[j] *= h.capped.row(i)[j]
		}
	}
}

func (h *headBack) queries(lo, hi int) {
	from := h.earliest(lo)
	logits, slopes := h.products(lo, hi, from, hi)
	for t := lo; t < hi; t++ {
		weights, grads := h.seen(logits.row(t-lo), t, from), h.seen(slopes.row(t-lo), t, from)
		peak := max(h.largest(weights), h.sink)
		total := h.exps(weights, peak) + exp(h.sink-peak)
		h.scaleBy(weights, 1/total)
		h.logTotals[t], h.means[t] = peak+float32(math.Log(float64(total))), h.dot(weights, grads)
		h.throughSoftmax(grads, weights, h.means[t])
	}
	h.throughCap(slopes)
	for first := from; first < hi; first += tileKeys {
		end, keep := min(first+tileKeys, hi), keepIf(first > from)
		part := slopes.colRange(first-from, end-from).factors()
		if h.mix(h.qGrad.rowRange(lo, hi), keep, part, h.k.rowRange(first, end)); h.op.Latent > 0 {
			h.mix(h.qvGrad.rowRange(lo, hi), keep, part, h.v.rowRange(first, end))
		}
	}
}

// keys sets the gradients of keys and values [from, to) to this head's part of them, or adds that.
func (h *headBack) keys(from, to int, add bool) {
	kGrad, vGrad := h.kGrad.rowRange(from, to), h.vGrad.rowRange(from, to)
	for lo := from; lo < h.q.rows && h.earliest(lo) < to; lo += tileQueries {
		hi, keep := min(lo+tileQueries, h.q.rows), keepIf(add || lo > from)
		logits, slopes := h.products(lo, hi, from, to)
		for t := lo; t < hi; t++ {
			if weights, grads := h.seen(logits.row(t-lo), t, from), h.seen(slopes.row(t-lo), t, from); len(weights) > 0 {
				h.exps(weights, h.logTotals[t])
				h.throughSoftmax(grads, weights, h.means[t])
			}
		}
		h.throughCap(slopes)
		h.mix(kGrad, keep, slopes.transposed(), h.q.rowRange(lo, hi))
		if h.mix(vGrad, keep, logits.transposed(), h.grad.rowRange(lo, hi)); h.op.Latent > 0 {
			h.mix(vGrad, 1, slopes.transposed(), h.qv.rowRange(lo, hi))
		}
	}
}
