package kerneltest

import (
	"fmt"
	"math"

	"github.com/sluice/sluice/internal/kernel"
)

func rope(s suite) {
	for i, c := range []struct{ tokens, heads, headDim, dims, length int }{
		{7, 3, 64, 64, 12}, {1, 32, 128, 128, 260_000}, {2, 5, 256, 256, 3_000_000}, {200, 2, 16, 16, 200},
		{33, 16, 256, 64, 131_000}, {2, 1, 8, 2, 3}, {33, 37, 80, 20, 4096}, {70000, 1, 8, 8, 70000},
		{9, 3, 512, 512, 9000}, {2, 2, 264, 40, 70},
	} {
		for _, interleaved := range []bool{false, true} {
			s.check(i < 3, fmt.Sprint(shape(c.tokens, c.heads, c.headDim), ",below", c.length, flag(interleaved, "interleaved")), func(r *Rig) {
				r.Run(&kernel.Rope{
					X: r.Normal(c.tokens*c.heads*c.headDim, 1), Out: r.output(c.tokens*c.heads, c.headDim, single),
					Positions: r.Ints(append(r.picks(c.tokens-1, c.length), int32(c.length-1))), Frequencies: r.Frequencies(c.dims),
					Tokens: c.tokens, Heads: c.heads, HeadDim: c.headDim, Dims: c.dims, Magnitude: 1.35, Interleaved: interleaved,
				})
			})
		}
	}
}

// Attention returns an operation with the sizes of op for the sequences, on random arrays and with
// the usual scale.
func (r *Rig) Attention(op kernel.Attention, sequences ...Sequence) *kernel.Attention {
	tokens := rowCount(sequences)
	queries, keys := tokens*op.Heads, tokens*op.KVHeads
	op.Q, op.K, op.V = r.Normal(queries*op.HeadDim, 1), r.Normal(keys*op.HeadDim, 1), r.Normal(keys*op.ValueDim(), 1)
	op.QV = r.optional(op.Latent > 0, queries*op.Latent, 1)
	op.Out = r.output(queries, op.ValueDim(), attended.over(sequences))
	op.Scale = float32(1 / math.Sqrt(float64(op.HeadDim+op.Latent)))
	return r.paged(op, sequences)
}

type attentionCase struct {
	sequences                               []Sequence
	heads, kvHeads, headDim, latent, window int
	selection                               kernel.Selection
	cap                                     float32
	sinks, decode                           bool
}

func (c attentionCase) String() string {
	return fmt.Sprint(mode(c.decode), "/", c.headDim, flag(c.latent > 0, fmt.Sprint("latent", c.latent)), "/", shape(c.heads, c.kvHeads), batchName(c.sequences),
		flag(c.window > 0, fmt.Sprint("window", c.window)), flag(c.sinks, "sinks"), flag(c.cap > 0, "capped"))
}

func (c attentionCase) op(r *Rig) *kernel.Attention {
	sizes := kernel.Attention{Heads: c.heads, KVHeads: c.kvHeads, HeadDim: c.headDim, Latent: c.latent, Window: c.window, Cap: c.cap, Decode: c.decode}
	op := r.Attention(sizes, c.sequences...)
	op.Sinks = r.optional(c.sinks, c.heads, 3)
	if c.selection.Best > 0 {
		op.Selection = r.selection(c.selection, c.sequences)
	}
	op.Scale *= 2 // so that a few positions matter even in a long past
	return op
}

// sized returns c with heads of a size, and with one key head if they are latent.
func (c attentionCase) sized(h head) attentionCase {
	if c.headDim, c.latent = h.dim, h.latent; h.latent > 0 {
		c.kvHeads = 1
	}
	return c
}

// A head is the HeadDim and the Latent of an attention.
type head struct{ dim, latent int }

func (c attentionCase) check(s suite, rank rank) {
	s.check(rank, c.String(), func(r *Rig) { r.Run(c.op(r)) })
}

func prompt(past, rows int) []Sequence { return []Sequence{{Past: past, Rows: rows}} }

// The first three cases of each kind are essential.
var (
	decodedAttention = []attentionCase{
		{sequences: Decoding(5), heads: 4, kvHeads: 2},
		{sequences: Decoding(700), heads: 8, kvHeads: 1, sinks: true},
		{sequences: Decoding(0, 900, 63, 400, 64), heads: 4, kvHeads: 2, window: 600},
		{sequences: Decoding(0), heads: 2, kvHeads: 2},
		{sequences: Decoding(63), heads: 16, kvHeads: 1},
		{sequences: Decoding(64), heads: 24, kvHeads: 2},
		{sequences: Decoding(128, 15, 16), heads: 7, kvHeads: 1},
		{sequences: Decoding(300, 127, 128, 190, 191), heads: 16, kvHeads: 2, window: 128, sinks: true},
		{sequences: Decoding(300, 500), heads: 40, kvHeads: 1},
		{sequences: Decoding(0, 64, 200), heads: 1, kvHeads: 1, window: 1},
		{sequences: Decoding(255, 256, 319, 320, 321), heads: 2, kvHeads: 1},
		{sequences: []Sequence{{Past: 400, Rows: 1}, {Rows: 2, idle: true}, {Past: 9, Rows: 1}}, heads: 4, kvHeads: 2},
	}
	promptAttention = []attentionCase{
		{sequences: prompt(3, 70), heads: 4, kvHeads: 2},
		{sequences: prompt(600, 7), heads: 3, kvHeads: 1, window: 500, sinks: true},
		{sequences: []Sequence{{Past: 130, Rows: 1}, {Rows: 40}, {Rows: 3, idle: true}, {Past: 60, Rows: 9}}, heads: 4, kvHeads: 1},
		{sequences: prompt(0, 1), heads: 2, kvHeads: 2},
		{sequences: prompt(1023, 2), heads: 8, kvHeads: 2},
		{sequences: prompt(63, 2), heads: 1, kvHeads: 1, window: 1},
		{sequences: prompt(1000, 33), heads: 6, kvHeads: 2},
		{sequences: prompt(0, 200), heads: 2, kvHeads: 2},
		{sequences: []Sequence{{Past: 50, Rows: 200}, {Past: 99, Rows: 2}, {Past: 100, Rows: 28}}, heads: 8, kvHeads: 1, window: 37, sinks: true},
		{sequences: prompt(31, 33), heads: 16, kvHeads: 1, window: 1000},
	}
)

func attention(s suite) {
	for _, h := range []head{{16, 0}, {64, 0}, {128, 0}, {256, 0}, {512, 0}, {64, 512}} {
		for i, c := range decodedAttention {
			c.decode = true
			c.sized(h).check(s, i < 3)
		}
		for i, c := range promptAttention {
			c.sized(h).check(s, i < 3)
		}
	}
	for _, h := range []head{{8, 0}, {40, 0}, {80, 0}, {96, 0}, {136, 0}, {248, 0}, {264, 0}, {400, 0}, {8, 8}, {40, 136}, {16, 392}} {
		attentionCase{sequences: Decoding(290, 7), heads: 4, kvHeads: 2, decode: true}.sized(h).check(s, h.dim == 40)
		attentionCase{sequences: prompt(290, 33), heads: 4, kvHeads: 2}.sized(h).check(s, h.dim == 40)
	}
	for _, dim := range []int{64, 8, 256} {
		attentionCase{sequences: Decoding(290, 7), heads: 4, kvHeads: 2, headDim: dim, cap: 1.5, sinks: true, decode: true}.check(s, dim == 64)
		attentionCase{sequences: prompt(90, 33), heads: 4, kvHeads: 2, headDim: dim, cap: 1.5, window: 70}.check(s, dim == 64)
	}
	for _, c := range []attentionCase{
		{sequences: Decoding(4095, 2000), heads: 32, kvHeads: 4, headDim: 128, decode: true},
		{sequences: Decoding(3, 40_000), heads: 8, kvHeads: 1, headDim: 64, decode: true},
		{sequences: Decoding(1_000_000), heads: 8, kvHeads: 1, headDim: 64, window: 1024, decode: true},
		// A GPU has too few counters to split so many in one launch.
		{sequences: append(Decoding(make([]int, 205)...), Decoding(400, 500)...), heads: 20, kvHeads: 20, headDim: 8, decode: true},
		{sequences: Decoding(9000, 70), heads: 2, kvHeads: 1, headDim: 8, latent: 16, decode: true},
		// A GPU has too little scratch to split so many in one launch.
		{sequences: append(Decoding(make([]int, 9)...), Decoding(1500, 90)...), heads: 128, kvHeads: 1, headDim: 8, latent: 8, decode: true},
		{sequences: prompt(9000, 7), heads: 4, kvHeads: 1, headDim: 128},
		{sequences: prompt(1_000_000, 70), heads: 4, kvHeads: 1, headDim: 64, window: 128},
		{sequences: prompt(0, 600), heads: 32, kvHeads: 4, headDim: 16},
	} {
		c.check(s, thorough)
	}
	s.check(essential, "prompt_then_tokens", func(r *Rig) {
		whole := r.Attention(kernel.Attention{Heads: 4, KVHeads: 2, HeadDim: 64}, Sequence{Rows: 70})
		c, first := newCutter(r, whole.Tokens), 0
		var ops []kernel.Op
		for _, rows := range []int{62, 1, 1, 1, 5} {
			whole.Decode = rows == 1
			ops, first = append(ops, c.part(whole, first, rows)), first+rows
		}
		r.Run(ops...)
	})
}
