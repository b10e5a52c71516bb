package exec

import (
	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
)

// Linear lists out = x·wᵀ + bias.
func Linear(l List, w Weight, x, out device.Ptr, rows Rows) {
	if w.Heads > 0 {
		l.Push(&kernel.HeadMatMul{W: w.Matrix, X: x, Out: out, Tokens: rows.Len(), Heads: w.Heads})
	} else {
		for _, r := range rows {
			l.Push(&kernel.MatMul{
				W: w.Matrix, Bias: w.Bias, X: r.start(x, w.Cols), Out: r.start(out, w.Rows),
				Tokens: r.Count, Exact: w.exact, Decode: r.Decode,
			})
		}
	}
	if w.adapter != nil {
		w.adapter.add(l, w.expert, x, out, rows)
	}
}

// LinearBack sets out to the gradient of a Linear's x, or adds that to it. Only an adapter that learns reads x.
func LinearBack(q *Queue, w Weight, x, grad, out device.Ptr, tokens int, add bool) {
	if w.Heads > 0 {
		q.Push(&kernel.HeadMatMulBack{W: w.Matrix, Grad: grad, Out: out, Tokens: tokens, Heads: w.Heads, Accumulate: add})
	} else {
		q.Push(&kernel.MatMulBack{W: w.Matrix, Grad: grad, Out: out, Tokens: tokens, Accumulate: add})
	}
	if w.adapter != nil {
		w.adapter.back(q, w.expert, x, grad, out, tokens)
	}
}

// project returns x·wᵀ + bias in scratch memory, computed without rounding.
func project(l List, w Weight, x device.Ptr, rows Rows) device.Ptr {
	out := l.floats(rows.Len() * w.Rows)
	w.exact = true
	Linear(l, w, x, out, rows)
	return out
}
