package cuda

import (
	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
)

type convParams struct {
	spans, x, weight, out device.Ptr
	offset                int64
	channels, taps        int32
}

func (l *lowering) causalConv(op *kernel.CausalConv) {
	const run, threads = 8, 128 // run is CONV_RUN
	if op.Gap > 0 || op.Linear || op.Taps > kernel.MaxConv {
		l.convolve(op)
		return
	}
	for b := range pieces(op.Batch, maxGridRows) {
		s := shape{grid: [3]int{ceilDiv(b.Rows, run), ceilDiv(op.Channels, threads), b.Count}, threads: threads}
		launch(l, l.modules.named("recurrent"), "causal_conv", s, &convParams{
			b.Spans, op.X, op.Weight, op.Out, int64(op.Offset), int32(op.Channels), int32(op.Taps),
		})
	}
}

// convolutionParams is Convolution in convolve.cu.
type convolutionParams struct {
	convParams
	dilation, linear int32
}

func (l *lowering) convolve(op *kernel.CausalConv) {
	const threads = 128
	for b := range pieces(op.Batch, maxGridRows) {
		s := shape{grid: [3]int{op.Past() + b.Rows, ceilDiv(op.Channels, threads), b.Count}, threads: threads}
		launch(l, l.modules.named("convolve"), "convolve", s, &convolutionParams{
			convParams{b.Spans, op.X, op.Weight, op.Out, int64(op.Offset), int32(op.Channels), int32(op.Taps)}, int32(op.Gap + 1), flag(op.Linear),
		})
	}
}

type deltaParams struct {
	spans, qkv, decay, beta, rate, decayBias, out device.Ptr
	offset                                        int64
	keyHeads, valueHeads, keyDim, valueDim, tiled int32
}

func (l *lowering) deltaRule(op *kernel.DeltaRule) {
	const columns = 32 // COLUMNS
	name, threads := "delta_rule_128", 256
	if op.KeyDim > 128 {
		name, threads = "delta_rule_256", 192
	}
	for b := range pieces(op.Batch, maxGridRows) {
		s := shape{grid: [3]int{op.ValueHeads, ceilDiv(op.ValueDim, columns), b.Count}, threads: threads}
		launch(l, l.modules.named("recurrent"), name, s, &deltaParams{
			b.Spans, op.QKV, op.Decay, op.Beta, op.Rate, op.DecayBias, op.Out, int64(op.Offset),
			int32(op.KeyHeads), int32(op.ValueHeads), int32(op.KeyDim), int32(op.ValueDim), flag(op.Tiled),
		})
		if b.Rows > 16 {
			l.spread()
		}
	}
}
