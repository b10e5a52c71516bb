package cpu

import (
	"math"

	"github.com/sluice/sluice/internal/kernel"
)

// convSpace holds the weights transposed, a row for each tap.
func (b *backend) convSpace(s *scratch, op *kernel.CausalConv) grid {
	return takeGrid(s, op.Taps, op.Channels)
}

func (l launch) causalConv(op *kernel.CausalConv, taps grid) {
	past := op.Taps - 1
	x, outs := l.grid(op.X, op.Tokens, op.Channels), l.grid(op.Out, op.Tokens, op.Channels)
	before, after := l.grid(op.Before, past, op.Channels), l.grid(op.After, past, op.Channels)
	weight := l.floats(op.Weight, op.Channels*op.Taps)
	input := func(t int) []float32 { // nil stands for zeros
		switch {
		case t >= 0:
			return x.row(t)
		case before.data != nil:
			return before.row(past + t)
		}
		return nil
	}
	for j := range op.Taps {
		tap := taps.row(j)
		for c := range tap {
			tap[c] = weight[c*op.Taps+j]
		}
	}
	l.eachRow(op.Tokens, 2*op.Channels, func(t int) {
		out := outs.row(t)
		clear(out)
		for j := range op.Taps {
			if in := input(t + j - past); in != nil {
				l.addProduct(out, taps.row(j), in)
			}
		}
		l.gate(out, out, out, 1)
	})
	for j := range past {
		clear(after.row(j))
		copy(after.row(j), input(op.Tokens+j-past))
	}
}

// deltaSpace has rows for a token's key and query, and for what the state makes of each.
func (b *backend) deltaSpace(s *scratch, op *kernel.DeltaRule) perWorker {
	return b.takePerWorker(s, 4, max(op.KeyDim, op.ValueDim))
}

// deltaRule keeps each head's state as KeyDim rows of ValueDim.
func (l launch) deltaRule(op *kernel.DeltaRule, space perWorker) {
	heads, keyWidth, size := op.ValueHeads, op.KeyHeads*op.KeyDim, op.KeyDim*op.ValueDim
	qkv, outs := l.grid(op.QKV, op.Tokens, 2*keyWidth+heads*op.ValueDim), l.grid(op.Out, op.Tokens*heads, op.ValueDim)
	decay, beta := l.grid(op.Decay, op.Tokens, heads), l.grid(op.Beta, op.Tokens, heads)
	rate, bias := l.floats(op.Rate, heads), l.floats(op.DecayBias, heads)
	before, after := l.floats(op.Before, heads*size), l.floats(op.After, heads*size)
	l.each(heads, op.Tokens*heads*size/4, func(h, worker int) {
		state := dense(after[h*size:][:size], op.KeyDim, op.ValueDim)
		if copy(state.data, part(before, h*size, (h+1)*size)) == 0 {
			clear(state.data)
		}
		keyHead := h / (heads / op.KeyHeads)
		if op.Tiled {
			keyHead = h % op.KeyHeads
		}
		room := space.of(worker)
		probes, answers := room.corner(2, op.KeyDim), room.rowRange(2, 4).corner(2, op.ValueDim)
		for t := range op.Tokens {
			in := qkv.row(t)
			l.normalize(probes.row(0), in[keyWidth+keyHead*op.KeyDim:], 1)
			l.normalize(probes.row(1), in[keyHead*op.KeyDim:], inverseRoot(float32(op.KeyDim)))
			l.mix(answers, 0, probes.factors(), state)
			l.deltaStep(outs.row(t*heads+h), state, probes, answers, in[2*keyWidth+h*op.ValueDim:],
				exp(rate[h]*softplus(decay.row(t)[h]+bias[h])), sigmoid(beta.row(t)[h]))
		}
	})
}

// deltaStep takes a state S through one token, given probes k and q and answers Sᵀk and Sᵀq. The
// output follows from those, which saves a third pass over S.
func (b *backend) deltaStep(out []float32, state, probes, answers grid, v []float32, keep, beta float32) {
	delta, recalled, overlap := answers.row(0), answers.row(1), b.dot(probes.row(0), probes.row(1))
	for i := range out {
		delta[i] = beta * (v[i] - keep*delta[i])
		out[i] = keep*recalled[i] + overlap*delta[i]
	}
	b.mix(state, keep, probes.transposed(), single(delta))
}

// normalize fills out with the start of x, scaled to the given length.
func (b *backend) normalize(out, x []float32, length float32) {
	copy(out, x)
	b.scaleBy(out, length*inverseRoot(b.dot(out, out)+1e-6))
}

func softplus(x float32) float32 {
	return max(x, 0) + float32(math.Log1p(math.Exp(-math.Abs(float64(x)))))
}
