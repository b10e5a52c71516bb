package kerneltest

import (
	"fmt"
	"math"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/kernel"
)

func pool(s suite) {
	for i, c := range []struct {
		sequences      []Sequence
		dim, groupSize int
		overlap        bool
	}{
		{Decoding(0, 3, 4, 701, 2), 136, 4, true},
		{[]Sequence{{Past: 130, Rows: 9}, {Rows: 3, idle: true}, {Rows: 40}, {Past: 2, Rows: 3}}, 40, 3, true},
		{[]Sequence{{Past: 127, Rows: 1}, {Past: 100, Rows: 300}, {Past: 9, Rows: 5}}, 512, 128, false},
		{prompt(5, 7), 8, 1, true},
	} {
		s.check(i < 3, shape(c.dim, c.groupSize)+batchName(c.sequences), func(r *Rig) {
			op := &kernel.Pool{Dim: c.dim, GroupSize: c.groupSize, Overlap: c.overlap}
			spans, tokens, width := spansOf(c.sequences), rowCount(c.sequences), op.Halves()*c.dim
			for i := range spans {
				if spans[i].After = r.output(1, 3*width, summed); spans[i].Past > 0 {
					spans[i].Before = r.Uniform(3*width, 1, 2)
				}
			}
			op.Batch, op.Out = r.batch(spans), r.output(tokens, c.dim, summed.over(c.sequences))
			op.Values, op.Gates, op.Bias = r.Normal(tokens*width, 1), r.Normal(tokens*width, 2), r.Normal(c.groupSize*width, 1)
			r.Run(op)
		})
	}
}

// rowPages returns the sequences with pages of random rows, after one that belongs to some other layer. Those
// that the window hides are null.
func (r *Rig) rowPages(sequences []Sequence, rows, dim, window int) (b kernel.Batch, offset int) {
	spans, size := spansOf(sequences), kernel.CacheBytes(r.dev.Info().Kind)
	for i, s := range spans {
		first, end := visiblePages(s, window)
		halves := generate((end-first)*(1+rows)*dim, func(int) uint16 { return quant.ToHalf(float32(r.rng.NormFloat64())) })
		all := r.alloc(len(halves)*size, 0)
		if all.result = (&result{name: "the pages", width: dim, half: size == 2, tolerance: cached}); all.result.half {
			r.write(all.ptr, cast[byte](halves))
		} else {
			r.write(all.ptr, cast[byte](widen(halves)))
		}
		table := make([]device.Ptr, end)
		for page := first; page < end; page++ {
			table[page] = all.ptr.Add((end - 1 - page) * (1 + rows) * dim * size)
		}
		spans[i].Pages = r.Bytes(cast[byte](table))
	}
	return r.batch(spans), dim * size
}

func compressedAttention(s suite) {
	for i, c := range []struct {
		sequences                           []Sequence
		heads, dim, window, groupSize, best int
		decode                              bool
	}{
		{Decoding(0, 2, 3, 700, 64), 20, 136, 70, 4, 50, true},
		{[]Sequence{{Past: 130, Rows: 9}, {Rows: 3, idle: true}, {Rows: 40}}, 4, 40, 8, 3, 7, false},
		{Decoding(2300), 64, 512, 128, 4, 512, true},
		{prompt(250, 9), 64, 512, 128, 128, 0, false},
		{Decoding(5000, 127), 3, 8, 1, 2, 0, true},
		{Decoding(300, 5), 33, 264, 128, 0, 0, true},
		{prompt(60, 70), 1, 16, 1000, 0, 0, false},
		{Decoding(4200, 9, 70), 128, 8, 5, 2, 0, true}, // a GPU has too little scratch for these in one launch
	} {
		name := fmt.Sprint(mode(c.decode), "/", shape(c.heads, c.dim, c.window, c.groupSize, c.best), batchName(c.sequences))
		s.check(i < 2, name, func(r *Rig) {
			tokens := rowCount(c.sequences)
			op := &kernel.CompressedAttention{
				Selection: kernel.Selection{GroupSize: c.groupSize, Best: c.best},
				Q:         r.Normal(tokens*c.heads*c.dim, 1), KV: r.Normal(tokens*c.dim, 1), Sinks: r.optional(i != 1, c.heads, 3),
				Out:    r.output(tokens*c.heads, c.dim, attended.over(c.sequences)),
				Tokens: tokens, Heads: c.heads, Dim: c.dim, Window: c.window, Scale: float32(2 / math.Sqrt(float64(c.dim))), Decode: c.decode,
			}
			if op.Batch, op.Offset = r.rowPages(c.sequences, kernel.PageTokens, c.dim, c.window); c.groupSize > 0 {
				grouped, offset := r.rowPages(c.sequences, (&kernel.Select{Selection: op.Selection}).PageRows(), c.dim, 0)
				op.Grouped, op.GroupOffset, op.Pooled = grouped.Spans, offset, r.Normal(tokens*c.dim, 1)
			}
			if c.best > 0 {
				op.Selection = r.selection(op.Selection, c.sequences)
			}
			r.Run(op)
		})
	}
}
