package cpu

import (
	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/kernel"
)

// Both gradients of a product add up multiples of rows. They take a few rows at a time, and a strip
// of their columns, so that what is read again and again stays in the cache.
const (
	mixedRows = 16
	stripCols = 4 * spanValues // at most; a strip is whole blocks of any type
)

func (b *backend) matMulBackSpace(s *scratch) perWorker {
	return b.takePerWorker(s, mixedRows, stripCols)
}

func (l launch) matMulBack(op *kernel.MatMulBack, space perWorker) {
	w := l.matrix(op.W, 0)
	grads, outs := l.grid(op.Grad, op.Tokens, w.rows), l.grid(op.Out, op.Tokens, w.cols)
	batches := ceilDiv(op.Tokens, batchTokens)
	strips := roundUp(batches*ceilDiv(w.cols, stripCols), l.workers) / batches
	width := roundUp(ceilDiv(w.cols, strips), max(quant.BlockValues(w.kind), cacheLine))
	strips = ceilDiv(w.cols, width)
	l.each(batches*strips, op.Tokens*w.rows*w.cols/fmaShare, func(task, worker int) {
		first, end := share(task/strips, batches, op.Tokens)
		lo := task % strips * width
		hi := min(lo+width, w.cols)
		grad, out := grads.rowRange(first, end), outs.rowRange(first, end).colRange(lo, hi)
		for r := 0; r < w.rows; r += mixedRows {
			rows := l.unpacked(space.of(worker), w.rowRange(r, min(r+mixedRows, w.rows)), lo, hi)
			l.mix(out, keepIf(r > 0 || op.Accumulate), grad.colRange(r, r+rows.rows).factors(), rows)
		}
	})
}

func (l launch) outer(op *kernel.Outer) {
	grad, x, outs := l.grid(op.Grad, op.Tokens, op.Rows), l.grid(op.X, op.Tokens, op.Cols), l.grid(op.Out, op.Rows, op.Cols)
	if x.data == nil {
		l.mix(single(outs.data), 0, factors{data: one}, grad)
		return
	}
	const band = 48
	bands := ceilDiv(op.Rows, band)
	l.each(bands*ceilDiv(op.Cols, stripCols), op.Tokens*op.Rows*op.Cols/fmaShare, func(task, _ int) {
		top, lo := task%bands*band, task/bands*stripCols
		bottom, hi := min(top+band, op.Rows), min(lo+stripCols, op.Cols)
		for t := 0; t < op.Tokens; t += mixedRows {
			end := min(t+mixedRows, op.Tokens)
			l.mix(outs.rowRange(top, bottom).colRange(lo, hi), keepIf(t > 0),
				grad.rowRange(t, end).colRange(top, bottom).transposed(), x.rowRange(t, end).colRange(lo, hi))
		}
	})
}

// keepIf returns the factor with which mix adds to its output, or else replaces it.
func keepIf(add bool) float32 {
	if add {
		return 1
	}
	return 0
}
