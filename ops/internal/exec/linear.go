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
			l.Push(w.grouped(w.product(x, out, r)))
		}
	}
	if c := w.changed(l); c != nil {
		c.add(l, x, out, rows)
	}
}

// LinearBack sets out to the gradient of a Linear's x, or adds that to it. Only an adapter that learns reads x.
func LinearBack(q *Queue, w Weight, x, grad, out device.Ptr, tokens int, add bool) {
	if w.Heads > 0 {
		q.Push(&kernel.HeadMatMulBack{W: w.Matrix, Grad: grad, Out: out, Tokens: tokens, Heads: w.Heads, Accumulate: add})
	} else {
		q.Push(w.grouped(&kernel.MatMulBack{W: w.Matrix, Grad: grad, Out: out, Tokens: tokens, Accumulate: add, Exact: w.exact}))
	}
	if c := w.changed(q); c != nil {
		c.back(q, x, grad, out, tokens)
	}
}

func (w Weight) product(x, out device.Ptr, r Range) *kernel.MatMul {
	return &kernel.MatMul{
		W: w.Matrix, Bias: w.Bias, X: r.start(x, w.Cols), Out: r.start(out, w.Rows),
		Tokens: r.Count, Exact: w.exact, Decode: r.Decode,
	}
}

// grouped makes an operation on w one on each of its groups, if it has any.
func (w Weight) grouped(op kernel.Op) kernel.Op {
	if w.groups == nil {
		return op
	}
	return &kernel.Grouped{Op: op, Groups: w.groups}
}

// changed returns w's adapter on the device, or nil if it has none.
func (w Weight) changed(l List) *change {
	if w.adapter == nil {
		return w.change
	}
	return w.adapter.place(l, lone, nil)
}

// project returns x·wᵀ + bias in scratch memory.
func project(l List, w Weight, x device.Ptr, rows Rows) device.Ptr {
	out := l.floats(rows.Len() * w.Rows)
	Linear(l, w, x, out, rows)
	return out
}
