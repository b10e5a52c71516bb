package cuda

import (
	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
)

type convParams struct {
	x, weight, before, after, out device.Ptr
	tokens, channels, taps        int32
}

func (l *lowering) causalConv(op *kernel.CausalConv) {
	const run, threads = 8, 128 // run is CONV_RUN
	s := shape{grid: [3]int{ceilDiv(op.Tokens, run), ceilDiv(op.Channels, threads)}, threads: threads}
	launch(l, l.modules.named("recurrent"), "causal_conv", s, &convParams{
		op.X, op.Weight, op.Before, op.After, op.Out, int32(op.Tokens), int32(op.Channels), int32(op.Taps),
	})
}

type deltaParams struct {
	qkv, decay, beta, rate, decayBias, before, after, out device.Ptr
	tokens, keyHeads, valueHeads, keyDim, valueDim, tiled int32
}

func (l *lowering) deltaRule(op *kernel.DeltaRule) {
	const columns = 32 // COLUMNS
	name, threads := "delta_rule_128", 256
	if op.KeyDim > 128 {
		name, threads = "delta_rule_256", 192
	}
	s := shape{grid: [3]int{op.ValueHeads, ceilDiv(op.ValueDim, columns)}, threads: threads}
	launch(l, l.modules.named("recurrent"), name, s, &deltaParams{
		op.QKV, op.Decay, op.Beta, op.Rate, op.DecayBias, op.Before, op.After, op.Out,
		int32(op.Tokens), int32(op.KeyHeads), int32(op.ValueHeads), int32(op.KeyDim), int32(op.ValueDim), flag(op.Tiled),
	})
	if op.Tokens > 16 {
		l.spread()
	}
}
