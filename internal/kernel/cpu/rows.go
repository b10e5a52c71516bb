package cpu

import (
	"math"

	"github.com/sluice/sluice/internal/kernel"
)

// The operations here treat each row, or each element, on its own.

func (l launch) embed(op *kernel.Embed) {
	ranges(l, op, op.Tokens, 2*op.Table.Cols, func(l launch, op *kernel.Embed, lo, hi, _ int) {
		table, ids := l.matrix(op.Table, 0), l.index(op.IDs, op.Tokens)
		out := l.grid(op.Out, op.Tokens, table.cols)
		for t := lo; t < hi; t++ {
			l.decode(table.kind, out.row(t), table.row(ids.at(t)), nil)
		}
	})
}

// inverseRMS returns 1/√(mean(x²) + eps).
func (b *backend) inverseRMS(x []float32, eps float32) float32 {
	return inverseRoot(b.dot(x, x)/float32(len(x)) + eps)
}

func (l launch) rmsNorm(op *kernel.RMSNorm) {
	ranges(l, op, op.Rows, op.Width/2, func(l launch, op *kernel.RMSNorm, lo, hi, _ int) {
		x, out, weight := l.grid(op.X, op.Rows, op.Width), l.grid(op.Out, op.Rows, op.Width), l.floats(op.Weight, op.Width)
		for i := lo; i < hi; i++ {
			l.times(out.row(i), x.row(i), weight, l.inverseRMS(x.row(i), op.Eps))
		}
	})
}

func (l launch) rmsNormBack(op *kernel.RMSNormBack) {
	ranges(l, op, op.Rows, 2*op.Width, func(l launch, op *kernel.RMSNormBack, lo, hi, _ int) {
		xs, grads, outs := l.grid(op.X, op.Rows, op.Width), l.grid(op.Grad, op.Rows, op.Width), l.grid(op.Out, op.Rows, op.Width)
		weight := l.floats(op.Weight, op.Width)
		for i := lo; i < hi; i++ {
			x, out := xs.row(i), outs.row(i)
			scale := l.inverseRMS(x, op.Eps)
			l.times(out, grads.row(i), weight, scale)
			along := l.dot(out, x) * scale * scale / float32(op.Width)
			for j, v := range x {
				out[j] -= along * v
			}
		}
	})
}

func (l launch) binary(op *kernel.Binary) {
	ranges(l, op, op.N, 1, func(l launch, op *kernel.Binary, lo, hi, _ int) {
		a, b, out := l.floats(op.A, op.N)[lo:hi], l.floats(op.B, op.N)[lo:hi], l.floats(op.Out, op.N)[lo:hi]
		switch op.Kind {
		case kernel.Add:
			for i := range out {
				out[i] = a[i] + b[i]
			}
		case kernel.Sub:
			for i := range out {
				out[i] = a[i] - b[i]
			}
		case kernel.Mul:
			l.times(out, a, b, 1)
		}
	})
}

func (l launch) scale(op *kernel.Scale) {
	cost := 1
	if op.Soft {
		cost = expCost
	}
	ranges(l, op, op.N, cost, func(l launch, op *kernel.Scale, lo, hi, _ int) {
		x, out := l.floats(op.X, op.N), l.floats(op.Out, op.N)
		for i := lo; i < hi; i++ {
			out[i] = x[i] * op.Factor
			if op.Soft {
				out[i] = op.Limit * tanh(out[i]/op.Limit)
			} else if op.Limit > 0 {
				out[i] = clamp(out[i], op.Limit)
			}
		}
	})
}

func (l launch) limitBack(op *kernel.LimitBack) {
	ranges(l, op, op.N, expCost, func(l launch, op *kernel.LimitBack, lo, hi, _ int) {
		x, grad, out := l.floats(op.X, op.N), l.floats(op.Grad, op.N), l.floats(op.Out, op.N)
		for i := lo; i < hi; i++ {
			if out[i] = grad[i]; op.Soft {
				y := tanh(x[i] / op.Limit)
				out[i] *= 1 - y*y
			} else if x[i] < -op.Limit || x[i] > op.Limit {
				out[i] = 0
			}
		}
	})
}

func tanh(x float32) float32 { return float32(math.Tanh(float64(x))) }

func (l launch) gather(op *kernel.Gather) {
	ranges(l, op, op.Rows, op.Width, func(l launch, op *kernel.Gather, lo, hi, _ int) {
		index, out := l.index(op.Index, op.Rows), l.grid(op.Out, op.Rows, op.Width)
		for i := lo; i < hi; i++ {
			p := index.at(i)
			copy(out.row(i), l.floats(op.X.Add(4*op.Width*(p/op.Divisor)), op.Width))
			if op.Factors != 0 {
				l.scaleBy(out.row(i), l.floats(op.Factors.Add(4*p), 1)[0])
			}
		}
	})
}

func (l launch) scatter(op *kernel.Scatter) {
	ranges(l, op, op.Rows, op.Width/4, func(l launch, op *kernel.Scatter, lo, hi, _ int) {
		index, x := l.index(op.Index, op.Rows), l.grid(op.X, op.Rows, op.Width)
		for i := lo; i < hi; i++ {
			copy(l.floats(op.Out.Add(4*op.Width*index.at(i)), op.Width), x.row(i))
		}
	})
}

func (l launch) rowDot(op *kernel.RowDot) {
	ranges(l, op, op.Rows, op.Width/4, func(l launch, op *kernel.RowDot, lo, hi, _ int) {
		a, b, out := l.grid(op.A, op.Rows, op.Width), l.grid(op.B, op.Rows, op.Width), l.floats(op.Out, op.Rows)
		for i := lo; i < hi; i++ {
			out[i] = l.dot(a.row(i), b.row(i))
		}
	})
}
