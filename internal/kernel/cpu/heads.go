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
		x := l.grid(op.X, op.Tokens, op.Heads*w.cols).rowRange(first, end).head(head, w.cols)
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

// headMatMulBack has a task take one head of all tokens.
func (l launch) headMatMulBack(op *kernel.HeadMatMulBack, space perWorker) {
	cost := op.Tokens * op.W.Rows * op.W.Cols / fmaShare
	each(l, with(op, space), op.Heads, cost, func(l launch, a spaced[kernel.HeadMatMulBack, perWorker], head, worker int) {
		op, w := a.op, l.matrix(a.op.W, 0)
		rows := w.rows / op.Heads
		l.mixRows(l.grid(op.Out, op.Tokens, op.Heads*w.cols).head(head, w.cols), l.grid(op.Grad, op.Tokens, w.rows).head(head, rows),
			w.rowRange(head*rows, (head+1)*rows), 0, op.Accumulate, a.space.of(worker))
	})
}

func (l launch) headOuter(op *kernel.HeadOuter) {
	each(l, op, op.Heads, op.Tokens*op.Rows*op.Cols/fmaShare, func(l launch, op *kernel.HeadOuter, head, _ int) {
		rows := op.Rows / op.Heads
		l.mix(l.grid(op.Out, op.Rows, op.Cols).rowRange(head*rows, (head+1)*rows), 0,
			l.grid(op.Grad, op.Tokens, op.Rows).head(head, rows).transposed(), l.grid(op.X, op.Tokens, op.Heads*op.Cols).head(head, op.Cols))
	})
}
