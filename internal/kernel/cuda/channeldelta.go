package cuda

import (
	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
)

// channelDeltaParams is ChannelDelta in channel_delta.cu.
type channelDeltaParams struct {
	spans, q, k, v, decay, beta, rate, decayBias, out device.Ptr
	offset                                            int64
	heads, dim                                        int32
	floor                                             float32
}

func (l *lowering) channelDelta(op *kernel.ChannelDelta) {
	const columns, threads = 32, 256 // COLUMNS and THREADS
	name := "channel_delta_128"
	if op.Dim > 128 {
		name = "channel_delta_256"
	}
	for b := range pieces(op.Batch, maxGridRows) {
		s := shape{grid: [3]int{op.Heads, ceilDiv(op.Dim, columns), b.Count}, threads: threads}
		launch(l, l.modules.named("channel_delta"), name, s, &channelDeltaParams{
			b.Spans, op.Q, op.K, op.V, op.Decay, op.Beta, op.Rate, op.DecayBias, op.Out, int64(op.Offset),
			int32(op.Heads), int32(op.Dim), op.Floor,
		})
		if b.Rows > 16 {
			l.spread()
		}
	}
}
