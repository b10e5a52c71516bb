package kerneltest

import (
	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
)

// packed returns sequences without a past.
func packed(rows ...int) []Sequence {
	return generate(len(rows), func(i int) Sequence { return Sequence{Rows: rows[i]} })
}

// separable requires the same bits of a backward pass when each sequence is an operation by itself.
func (s suite) separable(rank rank, name string, sequences []Sequence, whole func(r *Rig) kernel.Op) {
	s.run(rank, "apart/"+name, func(s suite) {
		together := s.results(0, func(r *Rig) { r.Run(whole(r)) })
		apart := s.results(0, func(r *Rig) {
			op := whole(r)
			for _, span := range spansOf(sequences) {
				r.Run(r.alone(op, int(span.First), int(span.Rows)))
			}
		})
		s.compare("a sequence at a time", identical, apart, together)
	})
}

// alone returns the part of a backward pass that handles the sequence of n tokens from the given one on.
func (r *Rig) alone(whole kernel.Op, first, n int) kernel.Op {
	skip := func(width int, arrays ...*device.Ptr) {
		for _, p := range arrays {
			*p = p.Add(4 * first * width)
		}
	}
	switch op := whole.(type) {
	case *kernel.AttentionBack:
		op = new(*op)
		skip(op.Heads*op.HeadDim, &op.Q, &op.QGrad)
		skip(op.Heads*op.Latent, &op.QV, &op.QVGrad)
		skip(op.Heads*op.ValueDim(), &op.Grad)
		skip(op.KVHeads*op.HeadDim, &op.K, &op.KGrad)
		skip(op.KVHeads*op.ValueDim(), &op.V, &op.VGrad)
		op.Batch, op.Tokens = r.batch(spansOf(packed(n))), n
		return op
	case *kernel.DeltaRuleBack:
		op = new(*op)
		skip(qkvWidth(&op.DeltaRule), &op.QKV, &op.QKVGrad)
		skip(op.ValueHeads, &op.Decay, &op.DecayGrad, &op.Beta, &op.BetaGrad)
		skip(op.ValueHeads*op.ValueDim, &op.Grad)
		op.Batch, op.Tokens = r.batch(spansOf(packed(n))), n
		return op
	}
	r.tb.Fatalf("%T is no backward pass of a sequence", whole)
	return nil
}
