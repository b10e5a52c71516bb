package kerneltest

import (
	"fmt"
	"slices"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
)

// selection returns random groups for each row of the sequences.
func (r *Rig) selection(s kernel.Selection, sequences []Sequence) kernel.Selection {
	groups := slices.Repeat([]int32{1 << 30}, rowCount(sequences)*s.Best)
	for _, span := range spansOf(sequences) {
		for t := range int(span.Rows) {
			all, seen := s.Complete(int(span.Past) + t)
			copy(groups[(int(span.First)+t)*s.Best:], slices.Sorted(slices.Values(r.shuffled(all)[:seen])))
		}
	}
	s.Groups = r.Ints(groups)
	return s
}

func sparseAttention(s suite) {
	for i, c := range []attentionCase{
		{sequences: Decoding(0, 2, 3, 700, 64), heads: 24, kvHeads: 2, headDim: 256, selection: kernel.Selection{GroupSize: 4, Best: 50}, decode: true},
		{sequences: []Sequence{{Past: 130, Rows: 9}, {Rows: 3, idle: true}, {Rows: 40}}, heads: 4, kvHeads: 2, headDim: 40, selection: kernel.Selection{GroupSize: 3, Best: 7}},
		{sequences: Decoding(5000), heads: 20, kvHeads: 1, headDim: 136, selection: kernel.Selection{GroupSize: 4, Best: 512}, decode: true, sinks: true},
		{sequences: prompt(500, 20), heads: 18, kvHeads: 1, headDim: 256, selection: kernel.Selection{GroupSize: 1, Best: 90}},
		{sequences: prompt(290, 30), heads: 1, kvHeads: 1, headDim: 8, selection: kernel.Selection{GroupSize: 100, Best: 1}},
	} {
		c.check(s, i < 2)
		s.invariant(i < 2, fmt.Sprint("invariant/", c), load{rowCount(c.sequences), c.decode}, func(r *Rig) []kernel.Op { return []kernel.Op{c.op(r)} })
	}
}

func sparseLatentAttention(s suite) {
	for i, c := range []attentionCase{
		{sequences: Decoding(0, 2, 3, 700, 64), heads: 20, headDim: 64, latent: 512, selection: kernel.Selection{GroupSize: 1, Best: 150}, decode: true},
		{sequences: []Sequence{{Past: 130, Rows: 9}, {Rows: 3, idle: true}, {Rows: 40}}, heads: 3, latent: 136, selection: kernel.Selection{GroupSize: 3, Best: 7}},
		{sequences: Decoding(3000, 5), heads: 64, latent: 512, selection: kernel.Selection{GroupSize: 4, Best: 512}, decode: true},
		{sequences: prompt(500, 20), heads: 64, headDim: 64, latent: 512, selection: kernel.Selection{GroupSize: 1, Best: 90}},
		{sequences: prompt(0, 70), heads: 2, headDim: 8, latent: 32, selection: kernel.Selection{GroupSize: 1, Best: 33}},
	} {
		c.kvHeads = 1
		c.check(s, i < 2)
	}
}

// selectOp returns an operation with the sizes of op for the sequences. Its numbers are small integers, so
// that scores are exact in any order, and often tie.
func (r *Rig) selectOp(op kernel.Select, sequences []Sequence) *kernel.Select {
	integers := func(n int) []float32 { return generate(n, func(int) float32 { return float32(r.rng.IntN(7) - 3) }) }
	spans := spansOf(sequences)
	for i, s := range spans {
		_, pages := visiblePages(s, 0)
		size := (1 + op.PageRows()) * op.Dim
		all := r.update(integers(pages*size), op.Dim, exactly)
		spans[i].Pages = r.Bytes(cast[byte](generate(pages, func(page int) device.Ptr { return all.Add(4 * size * (pages - 1 - page)) })))
	}
	op.Batch, op.Tokens, op.Offset = r.batch(spans), rowCount(sequences), 4*op.Dim
	op.Q, op.K = r.Floats(integers(op.Tokens*op.Heads*op.Dim)), r.Floats(integers(op.Tokens*op.Dim))
	op.Groups = r.output(op.Tokens, op.Best, exactly.withGaps())
	return &op
}

func selectGroups(s suite) {
	for i, c := range []struct {
		sequences                   []Sequence
		heads, dim, groupSize, best int
		slack                       int // in the bound on the length
	}{
		{Decoding(0, 3, 9000, 63, 300), 4, 128, 4, 64, 0},
		{[]Sequence{{Past: 130, Rows: 9}, {Rows: 3, idle: true}, {Rows: 140}}, 2, 8, 3, 7, 0},
		{prompt(0, 40), 1, 16, 4, 512, 0},
		{prompt(2500, 5), 1, 8, 1, 1500, 0},
		{prompt(250, 70), kernel.MaxSelectHeads, kernel.MaxSparseDim, 100, 1, 0},
		{[]Sequence{{Past: 50, Rows: 40}, {Past: 9, Rows: 20}}, 3, 40, 2, 5, 1 << 20}, // a GPU takes these in slabs
	} {
		s.check(i < 2, shape(c.heads, c.dim, c.groupSize, c.best)+batchName(c.sequences), func(r *Rig) {
			op := r.selectOp(kernel.Select{Selection: kernel.Selection{GroupSize: c.groupSize, Best: c.best}, Heads: c.heads, Dim: c.dim}, c.sequences)
			op.Batch.Length += c.slack
			if i%2 == 0 {
				op.Weights = r.Floats(generate(op.Tokens*op.Heads, func(int) float32 { return float32(r.rng.IntN(5) - 3) }))
			}
			r.Run(op)
		})
	}
}
