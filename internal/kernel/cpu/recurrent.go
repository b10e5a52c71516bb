package cpu

import (
	"math"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
)

// convSpace holds the weights transposed, a row for each tap.
func (b *backend) convSpace(s *scratch, op *kernel.CausalConv) grid {
	return takeGrid(s, op.Taps, op.Channels)
}

// rowsOf returns a span's rows of the array at p.
func (l launch) rowsOf(s *kernel.Span, p device.Ptr, width int) grid {
	return l.grid(p.Add(4*width*int(s.First)), int(s.Rows), width)
}

// states returns the parts of a span's states that start at offset. The first may be absent.
func (l launch) states(s *kernel.Span, offset, rows, cols int) (before, after grid) {
	if s.Before != 0 {
		before = l.grid(s.Before.Add(offset), rows, cols)
	}
	return before, l.grid(s.After.Add(offset), rows, cols)
}

func (l launch) transposeTaps(op *kernel.CausalConv, taps grid) {
	weight := l.floats(op.Weight, op.Channels*op.Taps)
	for j := range op.Taps {
		tap := taps.row(j)
		for c := range tap {
			tap[c] = weight[c*op.Taps+j]
		}
	}
}

func (l launch) causalConv(op *kernel.CausalConv, taps grid) {
	l.transposeTaps(op, taps)
	spans := l.spans(op.Batch)
	for i := range spans {
		l.convolve(op, &spans[i], taps)
	}
}

// A convolution is that of one span.
type convolution struct {
	op                   *kernel.CausalConv
	taps, before, x, out grid
}

// input returns row t of the span, which may be negative. Nil stands for zeros.
func (c convolution) input(t int) []float32 {
	switch {
	case t >= 0:
		return c.x.row(t)
	case c.before.data != nil:
		return c.before.row(c.before.rows + t)
	}
	return nil
}

func (l launch) convolve(op *kernel.CausalConv, s *kernel.Span, taps grid) {
	past := op.Past()
	before, after := l.states(s, op.Offset, past, op.Channels)
	c := convolution{op, taps, before, l.rowsOf(s, op.X, op.Channels), l.rowsOf(s, op.Out, op.Channels)}
	ranges(l, c, c.x.rows, 2*op.Channels, func(l launch, c convolution, lo, hi, _ int) {
		for t := lo; t < hi; t++ {
			out := c.out.row(t)
			clear(out)
			for j := range c.taps.rows {
				if in := c.input(t - c.op.Past() + j*(c.op.Gap+1)); in != nil {
					l.addProduct(out, c.taps.row(j), in)
				}
			}
			if !c.op.Linear {
				l.gate(out, out, out, 1)
			}
		}
	})
	for j := range past {
		clear(after.row(j))
		copy(after.row(j), c.input(c.x.rows+j-past))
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
	tasks := op.Batch.Count * op.ValueHeads
	each(l, with(op, space), tasks, tasks*op.Batch.Rows*op.KeyDim*op.ValueDim/4, func(l launch, args spaced[kernel.DeltaRule, perWorker], task, worker int) {
		op, space := args.op, args.space
		span, h := &l.spans(op.Batch)[task/op.ValueHeads], task%op.ValueHeads
		before, state := l.states(span, op.Offset+4*h*op.KeyDim*op.ValueDim, op.KeyDim, op.ValueDim)
		if copy(state.data, before.data) == 0 {
			clear(state.data)
		}
		l.deltaHead(op, span, h, state, space.of(worker))
	})
}

func keyHeadOf(op *kernel.DeltaRule, h int) int {
	if op.Tiled {
		return h % op.KeyHeads
	}
	return h / (op.ValueHeads / op.KeyHeads)
}

// deltaColumns returns value head h's parts of an array that is shaped as QKV.
func (l launch) deltaColumns(op *kernel.DeltaRule, span *kernel.Span, p device.Ptr, h int) (q, k, v grid) {
	keyHead, width := keyHeadOf(op, h), op.KeyHeads*op.KeyDim
	all := l.rowsOf(span, p, 2*width+op.ValueHeads*op.ValueDim)
	return all.head(keyHead, op.KeyDim), all.head(op.KeyHeads+keyHead, op.KeyDim), all.colRange(2*width, all.cols).head(h, op.ValueDim)
}

// deltaHead takes value head h through all the tokens of a span.
func (l launch) deltaHead(op *kernel.DeltaRule, span *kernel.Span, h int, state, room grid) {
	heads := op.ValueHeads
	q, k, v := l.deltaColumns(op, span, op.QKV, h)
	out := l.rowsOf(span, op.Out, heads*op.ValueDim).head(h, op.ValueDim)
	decays, betas := l.rowsOf(span, op.Decay, heads), l.rowsOf(span, op.Beta, heads)
	rate, bias := l.floats(op.Rate, heads)[h], l.floats(op.DecayBias, heads)[h]

	keys, values := room.colRange(0, op.KeyDim), room.colRange(0, op.ValueDim)
	s := deltaStep{key: keys.row(0), query: keys.row(1), next: keys.row(2), delta: values.row(3), recalled: values.row(4)}
	l.normalize(s.next, k.row(0), 1)
	l.mix(single(s.recalled), 0, single(s.next).factors(), state)
	for t := range q.rows {
		s.key, s.next, s.out = s.next, s.key, out.row(t)
		l.normalize(s.next, k.row(min(t+1, q.rows-1)), 1)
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
