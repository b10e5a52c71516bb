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

// backStrips is a MatMulBack, whose tasks each take one batch through one strip.
type backStrips struct {
	op                     *kernel.MatMulBack
	space                  perWorker
	batches, strips, width int
}

func (l launch) matMulBack(op *kernel.MatMulBack, space perWorker) {
	w, batches := op.W, ceilDiv(op.Tokens, batchTokens)
	strips := roundUp(batches*ceilDiv(w.Cols, stripCols), l.workers) / batches
	width := roundUp(ceilDiv(w.Cols, strips), max(quant.BlockValues(w.Type), cacheLine))
	s := backStrips{op, space, batches, ceilDiv(w.Cols, width), width}
	each(l, s, batches*s.strips, op.Tokens*w.Rows*w.Cols/fmaShare, launch.backStrip)
}

func (l launch) backStrip(s backStrips, task, worker int) {
	op, w := s.op, l.matrix(s.op.W, 0)
	first, end := share(task/s.strips, s.batches, op.Tokens)
	lo := task % s.strips * s.width
	hi := min(lo+s.width, w.cols)
	grad := l.grid(op.Grad, op.Tokens, w.rows).rowRange(first, end)
	out := l.grid(op.Out, op.Tokens, w.cols).rowRange(first, end).colRange(lo, hi)
	l.mixRows(out, grad, w, lo, op.Accumulate, s.space.of(worker))
}

// mixRows sets out to grad times as many of w's columns, from lo on, or adds that to it.
func (b *backend) mixRows(out, grad grid, w matrix, lo int, add bool, room grid) {
	for r := 0; r < w.rows; r += mixedRows {
		rows := b.unpacked(room, w.rowRange(r, min(r+mixedRows, w.rows)), lo, lo+out.cols)
		b.mix(out, keepIf(r > 0 || add), grad.colRange(r, r+rows.rows).factors(), rows)
	}
}

// outerRows is how many rows of an Outer's result make a task, with a strip of its columns.
const outerRows = 48

func (l launch) outer(op *kernel.Outer) {
	if op.X == 0 {
		l.mix(single(l.floats(op.Out, op.Rows*op.Cols)), 0, factors{data: one}, l.grid(op.Grad, op.Tokens, op.Rows))
		return
	}
	each(l, op, ceilDiv(op.Rows, outerRows)*ceilDiv(op.Cols, stripCols), op.Tokens*op.Rows*op.Cols/fmaShare, launch.outerStrip)
}

func (l launch) outerStrip(op *kernel.Outer, task, _ int) {
	grad, x, outs := l.grid(op.Grad, op.Tokens, op.Rows), l.grid(op.X, op.Tokens, op.Cols), l.grid(op.Out, op.Rows, op.Cols)
	bands := ceilDiv(op.Rows, outerRows)
	top, lo := task%bands*outerRows, task/bands*stripCols
	bottom, hi := min(top+outerRows, op.Rows), min(lo+stripCols, op.Cols)
	for t := 0; t < op.Tokens; t += mixedRows {
		end := min(t+mixedRows, op.Tokens)
		l.mix(outs.rowRange(top, bottom).colRange(lo, hi), keepIf(t > 0),
			grad.rowRange(t, end).colRange(top, bottom).transposed(), x.rowRange(t, end).colRange(lo, hi))
	}
}

// keepIf returns the factor with which mix adds to its output, or else replaces it.
func keepIf(add bool) float32 {
	if add {
		return 1
	}
	return 0
}
