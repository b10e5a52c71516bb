package kerneltest

import (
	"math"
	"slices"

	"github.com/sluice/sluice/internal/kernel"
)

func causalConvBack(s suite) {
	for i, c := range []struct{ rows, channels, taps, gap int }{{7, 67, 4, 0}, {33, 300, 4, 2}, {2, 8192, kernel.MaxConv, 0}, {200, 3, 1, 0}} {
		s.check(i == 0, shape(c.rows, c.channels, c.taps, c.gap), func(r *Rig) {
			sequences := packed(c.rows, 1, 3)
			tokens := rowCount(sequences)
			r.Run(&kernel.CausalConvBack{CausalConv: kernel.CausalConv{
				Batch: r.batch(spansOf(sequences)), X: r.Normal(tokens*c.channels, 1), Weight: r.Normal(c.channels*c.taps, 0.5),
				Out: r.output(tokens, c.channels, single.above(0.5)), Channels: c.channels, Taps: c.taps, Gap: c.gap, Linear: true,
			}})
		})
	}
}

// DeltaRuleBack returns an operation with the sizes of rule for sequences without a past, on random arrays. Every other
// head remembers for hundreds of tokens.
func (r *Rig) DeltaRuleBack(rule kernel.DeltaRule, sequences ...Sequence) *kernel.DeltaRuleBack {
	op := &kernel.DeltaRuleBack{DeltaRule: rule, Tokens: rowCount(sequences)}
	gates, tol := op.Tokens*op.ValueHeads, summed.above(math.Sqrt(float64(op.ValueDim))/float64(op.KeyDim))
	op.Batch, op.QKV, op.Grad = r.batch(spansOf(sequences)), r.Normal(op.Tokens*qkvWidth(&rule), 1), r.Normal(gates*op.ValueDim, 1)
	op.Decay, op.Beta, op.DecayBias = r.Normal(gates, 2), r.Normal(gates, 2), r.Normal(op.ValueHeads, 1)
	op.Rate = r.Floats(generate(op.ValueHeads, func(h int) float32 { return []float32{-0.004, -0.3}[h%2] }))
	op.QKVGrad = r.output(op.Tokens, qkvWidth(&rule), summed.above(1/float64(op.KeyDim)))
	op.DecayGrad, op.BetaGrad = r.output(1, gates, summed), r.output(op.Tokens, op.ValueHeads, tol)
	return op
}

func deltaRuleBack(s suite) {
	for i, c := range []struct {
		sequences                              []Sequence
		keyHeads, valueHeads, keyDim, valueDim int
		tiled                                  bool
	}{
		{packed(135, 7), 2, 4, 16, 8, false}, {packed(70), 1, 1, 136, 40, false},
		{packed(70, 1), 2, 6, 40, 72, true}, {packed(140), 1, 2, 128, 128, false}, {packed(66), 1, 1, 256, 256, false},
		{packed(3), 16, 32, 128, 128, true}, {packed(64, 65, 128, 63, 129), 1, 2, 8, 8, false}, {packed(1500), 1, 2, 16, 16, false},
		{packed(slices.Repeat([]int{5, 1, 9}, 30)...), 3, 3, 8, 16, false},
	} {
		rule := kernel.DeltaRule{KeyHeads: c.keyHeads, ValueHeads: c.valueHeads, KeyDim: c.keyDim, ValueDim: c.valueDim, Tiled: c.tiled}
		name := shape(c.keyHeads, c.valueHeads, c.keyDim, c.valueDim) + batchName(c.sequences) + flag(c.tiled, "tiled")
		s.check(i < 2, name, func(r *Rig) { r.Run(r.DeltaRuleBack(rule, c.sequences...)) })
		if len(c.sequences) > 1 {
			s.separable(i == 0, name, c.sequences, func(r *Rig) kernel.Op { return r.DeltaRuleBack(rule, c.sequences...) })
		}
	}

	const tokens = 150
	small := kernel.DeltaRule{KeyHeads: 1, ValueHeads: 2, KeyDim: 16, ValueDim: 16}
	s.check(thorough, "saturated_gates", func(r *Rig) {
		op := r.DeltaRuleBack(small, packed(tokens)...)
		op.Decay, op.Beta = r.Normal(2*tokens, 100), r.Normal(2*tokens, 100)
		r.Run(op)
	})
	// The decay's gradient is then a millionth of the others, and must be as precise.
	s.check(thorough, "quick_forgetting", func(r *Rig) {
		op := r.DeltaRuleBack(small, packed(tokens)...)
		op.Rate, op.Decay, op.DecayBias = r.Uniform(2, -16, -15), r.Uniform(2*tokens, 0.4, 0.6), r.Floats(make([]float32, 2))
		r.Run(op)
	})
}
