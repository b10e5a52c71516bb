package kerneltest

import (
	"fmt"
	"slices"

	"github.com/sluice/sluice/internal/kernel"
)

// stateOffset leaves a state's own address in the canary before it.
const stateOffset = 64

// carried returns a batch of the sequences, each with a result for its state. The first ones carry on
// from the spans of the previous batch, and the others from zeros.
func (r *Rig) carried(previous kernel.Batch, sequences []Sequence, rows, width int, tol tolerance) kernel.Batch {
	spans, before := spansOf(sequences), r.spans(previous)
	for i := range spans {
		if i < len(before) {
			spans[i].Before = before[i].After
		}
		state := r.output(rows, width, tol)
		r.name(state, fmt.Sprint("the state of span ", i))
		spans[i].After = state.Add(-stateOffset)
	}
	return r.batch(spans)
}

// CausalConv returns an operation with the sizes of op for the sequences, on random arrays. It carries
// on from the states that op leaves, if any.
func (r *Rig) CausalConv(op kernel.CausalConv, sequences ...Sequence) *kernel.CausalConv {
	tokens := rowCount(sequences)
	op.X, op.Weight = r.Normal(tokens*op.Channels, 1), r.Normal(op.Channels*op.Taps, 0.5)
	op.Out = r.output(tokens, op.Channels, single.above(0.5).over(sequences))
	op.Batch, op.Offset = r.carried(op.Batch, sequences, op.Past(), op.Channels, exactly), stateOffset
	return &op
}

// DeltaRule is like [Rig.CausalConv].
func (r *Rig) DeltaRule(op kernel.DeltaRule, sequences ...Sequence) *kernel.DeltaRule {
	tokens := rowCount(sequences)
	gates := tokens * op.ValueHeads
	op.QKV = r.Normal(tokens*qkvWidth(&op), 1)
	op.Decay, op.Beta = r.Normal(gates, 2), r.Normal(gates, 2)
	op.Rate, op.DecayBias = r.Uniform(op.ValueHeads, -0.5, -0.01), r.Normal(op.ValueHeads, 1)
	op.Out = r.output(gates, op.ValueDim, summed.above(1/float64(op.KeyDim)).over(sequences))
	op.Batch, op.Offset = r.carried(op.Batch, sequences, op.ValueHeads, op.KeyDim*op.ValueDim, tolerance{opaque: true}), stateOffset
	return &op
}

func qkvWidth(op *kernel.DeltaRule) int { return 2*op.KeyHeads*op.KeyDim + op.ValueHeads*op.ValueDim }

// steps returns three batches. One sequence starts, another joins as it decodes, and a third as they
// both go on.
func steps(rows int) [][]Sequence {
	return [][]Sequence{
		prompt(0, rows),
		Decoding(rows, 0),
		{{Past: rows + 1, Rows: 2}, {Rows: 1, idle: true}, {Past: 1, Rows: rows}, {Rows: 3}},
	}
}

func causalConv(s suite) {
	for i, c := range []struct {
		rows, channels, taps, gap int
		linear                    bool
	}{
		{7, 67, 4, 0, false}, {7, 131, 4, 2, false}, {1, 8192, 4, 0, false}, {2, 640, 8, 0, false}, {33, 3, 2, 0, false},
		{200, 300, 4, 0, false}, {7, 37, 1, 0, false}, {33, 128, 4, 0, true}, {2, 16, 16, 0, false},
	} {
		s.check(i < 2, shape(c.rows, c.channels, c.taps, c.gap)+flag(c.linear, "linear"), func(r *Rig) {
			op := &kernel.CausalConv{Channels: c.channels, Taps: c.taps, Gap: c.gap, Linear: c.linear}
			var ops []kernel.Op
			for _, sequences := range steps(c.rows) {
				op = r.CausalConv(*op, sequences...)
				ops = append(ops, op)
			}
			r.Run(ops...)
		})
	}
	s.check(thorough, "33spans", func(r *Rig) {
		r.Run(r.CausalConv(kernel.CausalConv{Channels: 130, Taps: 4}, slices.Repeat(prompt(0, 9), 33)...))
	})
}

func deltaRule(s suite) {
	for i, c := range []struct {
		rows, keyHeads, valueHeads, keyDim, valueDim int
		tiled                                        bool
	}{
		{7, 2, 4, 16, 8, false}, {33, 2, 6, 128, 24, true}, {2, 1, 1, 256, 256, false}, {7, 3, 3, 40, 72, false},
		{1, 16, 32, 128, 128, true}, {33, 16, 32, 128, 128, false}, {200, 1, 2, 64, 64, false},
		{33, 1, 2, 136, 40, false}, {2, 1, 1, 8, 8, false},
	} {
		s.check(i < 4, shape(c.rows, c.keyHeads, c.valueHeads, c.keyDim, c.valueDim)+flag(c.tiled, "tiled"), func(r *Rig) {
			op := &kernel.DeltaRule{KeyHeads: c.keyHeads, ValueHeads: c.valueHeads, KeyDim: c.keyDim, ValueDim: c.valueDim, Tiled: c.tiled}
			var ops []kernel.Op
			for _, sequences := range steps(c.rows) {
				op = r.DeltaRule(*op, sequences...)
				ops = append(ops, op)
			}
			r.Run(ops...)
		})
	}
	s.check(thorough, "saturated_gates", func(r *Rig) {
		op := r.DeltaRule(kernel.DeltaRule{KeyHeads: 1, ValueHeads: 2, KeyDim: 16, ValueDim: 16}, Sequence{Rows: 33})
		op.Decay, op.Beta = r.Normal(66, 100), r.Normal(66, 100)
		r.Run(op)
	})
}
