package cpu

import (
	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
)

// channelDeltaSpace has a row for a token's key, its query and its delta.
func (b *backend) channelDeltaSpace(s *scratch, op *kernel.ChannelDelta) perWorker {
	return b.takePerWorker(s, 3, op.Dim)
}

func (l launch) channelDelta(op *kernel.ChannelDelta, space perWorker) {
	tasks := op.Batch.Count * op.Heads
	each(l, with(op, space), tasks, tasks*op.Batch.Rows*op.Dim*op.Dim/2, func(l launch, args spaced[kernel.ChannelDelta, perWorker], task, worker int) {
		op := args.op
		span, h := &l.spans(op.Batch)[task/op.Heads], task%op.Heads
		before, state := l.states(span, op.Offset+4*h*op.Dim*op.Dim, op.Dim, op.Dim)
		if copy(state.data, before.data) == 0 {
			clear(state.data)
		}
		l.channelDeltaHead(op, span, h, state, args.space.of(worker))
	})
}

// channelDeltaHead takes head h through all the tokens of a span.
func (l launch) channelDeltaHead(op *kernel.ChannelDelta, span *kernel.Span, h int, state, room grid) {
	own := func(p device.Ptr) grid { return l.rowsOf(span, p, op.Heads*op.Dim).colRange(h*op.Dim, (h+1)*op.Dim) }
	q, k, v, decays, out := own(op.Q), own(op.K), own(op.V), own(op.Decay), own(op.Out)
	betas, rate, bias := l.rowsOf(span, op.Beta, op.Heads), l.floats(op.Rate, op.Heads)[h], l.grid(op.DecayBias, op.Heads, op.Dim).row(h)
	key, query, delta := room.row(0), room.row(1), room.row(2)
	for t := range q.rows {
		for i, decay := range decays.row(t) {
			l.scaleBy(state.row(i), fade(decay+bias[i], rate, op.Floor))
		}
		l.normalize(key, k.row(t), 1)
		l.normalize(query, q.row(t), inverseRoot(float32(op.Dim)))
		l.mix(single(delta), 0, single(key).factors(), state)
		beta := sigmoid(betas.row(t)[h])
		for i, value := range v.row(t) {
			delta[i] = beta * (value - delta[i])
		}
		l.mix(state, 1, single(key).transposed(), single(delta))
		l.mix(single(out.row(t)), 0, single(query).factors(), state)
	}
}

// fade returns the share that is kept of a row of the state.
func fade(x, rate, floor float32) float32 {
	if floor < 0 {
		return exp(floor * sigmoid(-rate*x))
	}
	return exp(rate * softplus(x))
}
