package cpu

import "github.com/sluice/sluice/internal/kernel"

func (l launch) layerNorm(op *kernel.LayerNorm) {
	ranges(l, op, op.Rows, 3*op.Width, func(l launch, op *kernel.LayerNorm, lo, hi, _ int) {
		xs, outs := l.grid(op.X, op.Rows, op.Width), l.grid(op.Out, op.Rows, op.Width)
		weight, bias := l.floats(op.Weight, op.Width), l.floats(op.Bias, op.Width)
		for i := lo; i < hi; i++ {
			x, out, sum := xs.row(i), outs.row(i), float32(0)
			for _, v := range x {
				sum += v
			}
			mean := sum / float32(op.Width)
			for j, v := range x {
				out[j] = v - mean
			}
			l.times(out, out, weight, l.inverseRMS(out, op.Eps))
			for j, b := range bias {
				out[j] += b
			}
		}
	})
}
