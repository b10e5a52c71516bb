package cpu

import "github.com/sluice/sluice/internal/kernel"

func (l launch) topK(op *kernel.TopK) { ranges(l, op, op.Rows, op.Width, launch.keepBest) }

// keepBest keeps each row's best in order as it goes. After the first few, hardly any value gets in.
func (l launch) keepBest(op *kernel.TopK, lo, hi, _ int) {
	x, out := l.grid(op.X, op.Rows, op.Width), view[kernel.Candidate](l.host, op.Out, op.Rows*op.K)
	for row := lo; row < hi; row++ {
		best := out[row*op.K:][:0:op.K]
		for i, v := range x.row(row) {
			if len(best) < op.K {
				best = best[:len(best)+1]
			} else if !outranks(v, best[op.K-1].Value) {
				continue
			}
			at := len(best) - 1
			for ; at > 0 && outranks(v, best[at-1].Value); at-- {
				best[at] = best[at-1]
			}
			best[at] = kernel.Candidate{Index: int32(i), Value: v}
		}
	}
}

func outranks(a, b float32) bool { return a > b || a != a && b == b }
