package cpu

import (
	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/kernel"
)

// The operations here treat each row, or each element, on its own.

func (l launch) embed(op *kernel.Embed) {
	table, ids := l.matrix(op.Table, 0), l.index(op.IDs, op.Tokens)
	out := l.grid(op.Out, op.Tokens, table.cols)
	l.eachRow(op.Tokens, 2*table.cols, func(t int) { quant.Decode(table.kind, out.row(t), table.row(ids.at(t))) })
}

// inverseRMS returns 1/√(mean(x²) + eps).
func (b *backend) inverseRMS(x []float32, eps float32) float32 {
	return inverseRoot(b.dot(x, x)/float32(len(x)) + eps)
}

func (l launch) rmsNorm(op *kernel.RMSNorm) {
	x, out, weight := l.grid(op.X, op.Rows, op.Width), l.grid(op.Out, op.Rows, op.Width), l.floats(op.Weight, op.Width)
	l.eachRow(op.Rows, op.Width/2, func(i int) { l.times(out.row(i), x.row(i), weight, l.inverseRMS(x.row(i), op.Eps)) })
}

func (l launch) rmsNormBack(op *kernel.RMSNormBack) {
	xs, grads, outs := l.grid(op.X, op.Rows, op.Width), l.grid(op.Grad, op.Rows, op.Width), l.grid(op.Out, op.Rows, op.Width)
	weight := l.floats(op.Weight, op.Width)
	l.eachRow(op.Rows, 2*op.Width, func(i int) {
		x, out := xs.row(i), outs.row(i)
		scale := l.inverseRMS(x, op.Eps)
		l.times(out, grads.row(i), weight, scale)
		along := l.dot(out, x) * scale * scale / float32(op.Width)
		for j, v := range x {
			out[j] -= along * v
		}
	})
}

func (l launch) binary(op *kernel.Binary) {
	as, bs, outs := l.floats(op.A, op.N), l.floats(op.B, op.N), l.floats(op.Out, op.N)
	l.ranges(op.N, 1, func(lo, hi, _ int) {
		a, b, out := as[lo:hi], bs[lo:hi], outs[lo:hi]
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
	x, out := l.floats(op.X, op.N), l.floats(op.Out, op.N)
	l.ranges(op.N, 1, func(lo, hi, _ int) {
		for i := lo; i < hi; i++ {
			out[i] = x[i] * op.Factor
			if op.Limit > 0 {
				out[i] = clamp(out[i], op.Limit)
			}
		}
	})
}

func (l launch) gather(op *kernel.Gather) {
	index, out := l.index(op.Index, op.Rows), l.grid(op.Out, op.Rows, op.Width)
	l.eachRow(op.Rows, op.Width, func(i int) {
		p := index.at(i)
		copy(out.row(i), l.floats(op.X.Add(4*op.Width*(p/op.Divisor)), op.Width))
		if op.Factors != 0 {
			l.scaleBy(out.row(i), l.floats(op.Factors.Add(4*p), 1)[0])
		}
	})
}

func (l launch) scatter(op *kernel.Scatter) {
	index, x := l.index(op.Index, op.Rows), l.grid(op.X, op.Rows, op.Width)
	l.eachRow(op.Rows, op.Width/4, func(i int) { copy(l.floats(op.Out.Add(4*op.Width*index.at(i)), op.Width), x.row(i)) })
}

func (l launch) rowDot(op *kernel.RowDot) {
	a, b, out := l.grid(op.A, op.Rows, op.Width), l.grid(op.B, op.Rows, op.Width), l.floats(op.Out, op.Rows)
	l.eachRow(op.Rows, op.Width/4, func(i int) { out[i] = l.dot(a.row(i), b.row(i)) })
}
