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

// A deltaStep is what one token does to one head's state S, of KeyDim rows of ValueDim:
//
//	S ← keep·S + key·deltaᵀ;  out ← Sᵀ·query;  recalled ← Sᵀ·next
//
// The next token's delta depends on what S recalls for its key. Asking now saves a pass over S.
type deltaStep struct {
	keep                 float32
	key, query, next     []float32
	delta, out, recalled []float32
}

// deltaSpace has a row for each of a step's arrays but out.
func (b *backend) deltaSpace(s *scratch, op *kernel.DeltaRule) perWorker {
	return b.takePerWorker(s, 5, max(op.KeyDim, op.ValueDim))
}

func (l launch) deltaRule(op *kernel.DeltaRule, space perWorker) {
	heads, size := op.ValueHeads, op.KeyDim*op.ValueDim
	before, after := l.floats(op.Before, heads*size), l.floats(op.After, heads*size)
	l.each(heads, op.Tokens*heads*size/4, func(h, worker int) {
		state := dense(after[h*size:][:size], op.KeyDim, op.ValueDim)
		if before != nil {
			copy(state.data, before[h*size:])
		} else {
			clear(state.data)
		}
		l.deltaHead(op, h, state, space.of(worker))
	})
}

// deltaHead takes value head h through all the tokens.
func (l launch) deltaHead(op *kernel.DeltaRule, h int, state, room grid) {
	heads, keyWidth, keyHead := op.ValueHeads, op.KeyHeads*op.KeyDim, h/(op.ValueHeads/op.KeyHeads)
	if op.Tiled {
		keyHead = h % op.KeyHeads
	}
	qkv := l.grid(op.QKV, op.Tokens, 2*keyWidth+heads*op.ValueDim)
	columns := func(from, n int) grid { return qkv.colRange(from, from+n) }
	q, k := columns(keyHead*op.KeyDim, op.KeyDim), columns(keyWidth+keyHead*op.KeyDim, op.KeyDim)
	v, out := columns(2*keyWidth+h*op.ValueDim, op.ValueDim), l.grid(op.Out, op.Tokens*heads, op.ValueDim)
	decays, betas := l.grid(op.Decay, op.Tokens, heads), l.grid(op.Beta, op.Tokens, heads)
	rate, bias := l.floats(op.Rate, heads)[h], l.floats(op.DecayBias, heads)[h]

	keys, values := room.colRange(0, op.KeyDim), room.colRange(0, op.ValueDim)
	s := deltaStep{key: keys.row(0), query: keys.row(1), next: keys.row(2), delta: values.row(3), recalled: values.row(4)}
	l.normalize(s.next, k.row(0), 1)
	l.mix(single(s.recalled), 0, single(s.next).factors(), state)
	for t := range op.Tokens {
		s.key, s.next, s.out = s.next, s.key, out.row(t*heads+h)
		l.normalize(s.next, k.row(min(t+1, op.Tokens-1)), 1)
		l.normalize(s.query, q.row(t), inverseRoot(float32(op.KeyDim)))
		s.keep = exp(rate * softplus(decays.row(t)[h]+bias))
		beta := sigmoid(betas.row(t)[h])
		for i, value := range v.row(t) {
			s.delta[i] = beta * (value - s.keep*s.recalled[i])
		}
		l.recur(state, s)
	}
}

// normalize fills out with x, scaled to the given length.
func (b *backend) normalize(out, x []float32, length float32) {
	copy(out, x)
	b.scaleBy(out, length*inverseRoot(b.dot(out, out)+1e-6))
}

func softplus(x float32) float32 {
	return max(x, 0) + float32(math.Log1p(math.Exp(-math.Abs(float64(x)))))
}
