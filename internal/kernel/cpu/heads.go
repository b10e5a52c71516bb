package cpu

import "github.com/sluice/sluice/internal/kernel"

type headSpace struct {
	multiplier
	results perWorker
}

func (b *backend) headSpace(s *scratch, op *kernel.HeadMatMul) headSpace {
	return headSpace{b.takeMultiplier(s, op.W.Cols, true), b.takePerWorker(s, min(op.Tokens, batchTokens), bandRows)}
}

// headMatMul has a task multiply one head of a batch of tokens.
func (l launch) headMatMul(op *kernel.HeadMatMul, space headSpace) {
	tasks, cost := op.Heads*ceilDiv(op.Tokens, batchTokens), op.Tokens*op.W.Rows*op.W.Cols/fmaShare
	each(l, with(op, space), tasks, cost, func(l launch, a spaced[kernel.HeadMatMul, headSpace], task, worker int) {
		op, w := a.op, l.matrix(a.op.W, 0)
		head, first := task%op.Heads, task/op.Heads*batchTokens
		end, rows := min(first+batchTokens, op.Tokens), w.rows/op.Heads
		x := l.grid(op.X, op.Tokens, op.Heads*w.cols).rowRange(first, end).colRange(head*w.cols, (head+1)*w.cols)
		out := l.grid(op.Out, op.Tokens, w.rows).rowRange(first, end)
		for lo, last := head*rows, (head+1)*rows; lo < last; lo += bandRows {
			band := w.rowRange(lo, min(lo+bandRows, last))
			results := a.space.multiply(a.space.results.of(worker), batch{tokens: x.rows, floats: x}, band, worker)
			for t := range results.rows {
				copy(out.row(t)[lo:], results.row(t))
			}
		}
	})
}
