package kerneltest

import (
	"fmt"
	"math"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
)

func rope(s suite) {
	for i, c := range []kernel.Rope{
		{Tokens: 7, Heads: 3, HeadDim: 64, Dims: 64, Past: 5},
		{Tokens: 1, Heads: 32, HeadDim: 128, Dims: 128, Past: 260_000},
		{Tokens: 2, Heads: 5, HeadDim: 256, Dims: 256, Past: 3_000_000},
		{Tokens: 200, Heads: 2, HeadDim: 16, Dims: 16},
		{Tokens: 33, Heads: 16, HeadDim: 256, Dims: 64, Past: 131_000},
		{Tokens: 2, Heads: 1, HeadDim: 8, Dims: 2, Past: 1},
		{Tokens: 33, Heads: 37, HeadDim: 80, Dims: 20, Past: 4096},
		{Tokens: 70000, Heads: 1, HeadDim: 8, Dims: 8},
	} {
		for _, interleaved := range []bool{false, true} {
			s.check(i < 3, fmt.Sprint(shape(c.Tokens, c.Heads, c.HeadDim), ",past", c.Past, flag(interleaved, "interleaved")), func(r *Rig) {
				op := c
				op.X, op.Frequencies = r.Normal(c.Tokens*c.Heads*c.HeadDim, 1), r.Frequencies(c.Dims)
				op.Out, op.Magnitude, op.Interleaved = r.output(c.Tokens*c.Heads, c.HeadDim, single), 1.35, interleaved
				r.Run(&op)
			})
		}
	}
}

// Attention returns an operation with the sizes of op, on random arrays and with the usual scale.
func (r *Rig) Attention(op kernel.Attention) *kernel.Attention {
	width := op.KVHeads * op.HeadDim
	op.Q, op.K, op.V = r.Normal(op.Tokens*op.Heads*op.HeadDim, 1), r.Normal(op.Tokens*width, 1), r.Normal(op.Tokens*width, 1)
	op.Keys, op.Values = r.Cache(op.Past, op.Tokens, width), r.Cache(op.Past, op.Tokens, width)
	op.Out = r.output(op.Tokens*op.Heads, op.HeadDim, attended)
	op.Scale = float32(1 / math.Sqrt(float64(op.HeadDim)))
	return &op
}

type attentionCase struct {
	tokens, past, heads, kvHeads, headDim, window int
	sinks                                         bool
}

func (c attentionCase) check(s suite, rank rank) {
	name := fmt.Sprint(c.headDim, "/", shape(c.tokens, c.heads, c.kvHeads), ",past", c.past, flag(c.window > 0, fmt.Sprint("window", c.window)), flag(c.sinks, "sinks"))
	s.check(rank, name, func(r *Rig) {
		op := r.Attention(kernel.Attention{Tokens: c.tokens, Past: c.past, Heads: c.heads, KVHeads: c.kvHeads, HeadDim: c.headDim, Window: c.window})
		op.Sinks = r.optional(c.sinks, c.heads, 3)
		op.Scale *= 2 // so that a few positions matter even in a long past
		r.Run(op)
	})
}

func attention(s suite) {
	for _, dim := range []int{16, 64, 128, 256} {
		for i, c := range []attentionCase{
			{tokens: 1, past: 5, heads: 4, kvHeads: 2},
			{tokens: 1, past: 700, heads: 8, kvHeads: 1, sinks: true},
			{tokens: 70, past: 3, heads: 4, kvHeads: 2},
			{tokens: 7, past: 600, heads: 3, kvHeads: 1, window: 500, sinks: true},
			{tokens: 1, heads: 2, kvHeads: 2},
			{tokens: 1, past: 63, heads: 16, kvHeads: 1},
			{tokens: 1, past: 64, heads: 24, kvHeads: 2},
			{tokens: 1, past: 128, heads: 7, kvHeads: 1},
			{tokens: 1, past: 300, heads: 16, kvHeads: 2, window: 128, sinks: true},
			{tokens: 1, past: 300, heads: 40, kvHeads: 1},
			{tokens: 2, past: 1023, heads: 8, kvHeads: 2},
			{tokens: 2, heads: 1, kvHeads: 1, window: 1},
			{tokens: 33, past: 1000, heads: 6, kvHeads: 2},
			{tokens: 200, heads: 2, kvHeads: 2},
			{tokens: 200, past: 50, heads: 8, kvHeads: 1, window: 37, sinks: true},
			{tokens: 33, past: 31, heads: 16, kvHeads: 1, window: 1000},
		} {
			c.headDim = dim
			c.check(s, i < 4)
		}
	}
	for _, dim := range []int{8, 40, 80, 96, 136, 248} {
		for _, tokens := range []int{1, 33} {
			attentionCase{tokens: tokens, past: 290, heads: 4, kvHeads: 2, headDim: dim}.check(s, dim == 40)
		}
	}
	attentionCase{tokens: 1, past: 4095, heads: 32, kvHeads: 4, headDim: 128}.check(s, thorough)
	attentionCase{tokens: 1, past: 40_000, heads: 8, kvHeads: 1, headDim: 64}.check(s, thorough)
	attentionCase{tokens: 7, past: 9000, heads: 4, kvHeads: 1, headDim: 128}.check(s, thorough)
	attentionCase{tokens: 600, heads: 32, kvHeads: 4, headDim: 16}.check(s, thorough)
	s.check(essential, "prompt_then_tokens", func(r *Rig) {
		whole := r.Attention(kernel.Attention{Tokens: 40, Heads: 4, KVHeads: 2, HeadDim: 64})
		r.Run(tokensOf(*whole, 0, 30), tokensOf(*whole, 30, 1), tokensOf(*whole, 31, 1), tokensOf(*whole, 32, 8))
	})
}

// tokensOf returns the part of op that handles n tokens from the given one on.
func tokensOf(op kernel.Attention, first, n int) *kernel.Attention {
	queries, keys := 4*first*op.Heads*op.HeadDim, 4*first*op.KVHeads*op.HeadDim
	op.Q, op.Out, op.K, op.V = op.Q.Add(queries), op.Out.Add(queries), op.K.Add(keys), op.V.Add(keys)
	op.Past, op.Tokens = op.Past+first, n
	return &op
}

// causalConv and deltaRule make three calls: one with no state, and two that carry it on.
func causalConv(s suite) {
	for i, c := range [][3]int{{7, 67, 4}, {1, 8192, 4}, {2, 640, 8}, {33, 3, 2}, {200, 300, 4}, {7, 37, 1}} {
		channels, taps := c[1], c[2]
		s.check(i == 0, shape(c[0], channels, taps), func(r *Rig) {
			weight := r.Normal(channels*taps, 0.5)
			var state device.Ptr
			for _, tokens := range []int{c[0], 1, c[0]} {
				op := &kernel.CausalConv{
					X: r.Normal(tokens*channels, 1), Weight: weight, Before: state,
					Out: r.output(tokens, channels, single.above(0.5)), Tokens: tokens, Channels: channels, Taps: taps,
				}
				if taps > 1 {
					op.After = r.output(taps-1, channels, exactly)
				}
				r.Run(op)
				state = op.After
			}
		})
	}
}

// DeltaRule returns an operation with the sizes and the Before of op, on random arrays.
func (r *Rig) DeltaRule(op kernel.DeltaRule) *kernel.DeltaRule {
	gates := op.Tokens * op.ValueHeads
	op.QKV = r.Normal(op.Tokens*(2*op.KeyHeads*op.KeyDim+op.ValueHeads*op.ValueDim), 1)
	op.Decay, op.Beta = r.Normal(gates, 2), r.Normal(gates, 2)
	op.Rate, op.DecayBias = r.Uniform(op.ValueHeads, -0.5, -0.01), r.Normal(op.ValueHeads, 1)
	op.After = r.output(op.ValueHeads, op.KeyDim*op.ValueDim, tolerance{opaque: true})
	op.Out = r.output(gates, op.ValueDim, summed.above(1/float64(op.KeyDim)))
	return &op
}

func deltaRule(s suite) {
	for i, c := range []kernel.DeltaRule{
		{Tokens: 7, KeyHeads: 2, ValueHeads: 4, KeyDim: 16, ValueDim: 8},
		{Tokens: 33, KeyHeads: 2, ValueHeads: 6, KeyDim: 128, ValueDim: 24, Tiled: true},
		{Tokens: 2, KeyHeads: 1, ValueHeads: 1, KeyDim: 256, ValueDim: 256},
		{Tokens: 7, KeyHeads: 3, ValueHeads: 3, KeyDim: 40, ValueDim: 72},
		{Tokens: 1, KeyHeads: 16, ValueHeads: 32, KeyDim: 128, ValueDim: 128, Tiled: true},
		{Tokens: 33, KeyHeads: 16, ValueHeads: 32, KeyDim: 128, ValueDim: 128},
		{Tokens: 200, KeyHeads: 1, ValueHeads: 2, KeyDim: 64, ValueDim: 64},
		{Tokens: 33, KeyHeads: 1, ValueHeads: 2, KeyDim: 136, ValueDim: 40},
		{Tokens: 2, KeyHeads: 1, ValueHeads: 1, KeyDim: 8, ValueDim: 8},
	} {
		s.check(i < 4, shape(c.Tokens, c.KeyHeads, c.ValueHeads, c.KeyDim, c.ValueDim)+flag(c.Tiled, "tiled"), func(r *Rig) {
			sizes := c
			for _, sizes.Tokens = range []int{c.Tokens, 1, c.Tokens} {
				op := r.DeltaRule(sizes)
				r.Run(op)
				sizes.Before = op.After
			}
		})
	}
	s.check(thorough, "saturated_gates", func(r *Rig) {
		op := r.DeltaRule(kernel.DeltaRule{Tokens: 33, KeyHeads: 1, ValueHeads: 2, KeyDim: 16, ValueDim: 16})
		op.Decay, op.Beta = r.Normal(66, 100), r.Normal(66, 100)
		r.Run(op)
	})
}
