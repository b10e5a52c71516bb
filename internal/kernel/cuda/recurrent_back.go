package cuda

import (
	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
)

// convolutionBackParams is ConvolutionBack in convolve_back.cu.
type convolutionBackParams struct {
	spans, grad, weight, out device.Ptr
	channels, taps, dilation int32
}

func (l *lowering) causalConvBack(op *kernel.CausalConvBack) {
	const threads = 256
	for b := range pieces(op.Batch, maxGridRows) {
		s := shape{grid: [3]int{b.Rows, ceilDiv(op.Channels, threads), b.Count}, threads: threads}
		launch(l, l.modules.named("convolve_back"), "convolve_back", s,
			&convolutionBackParams{b.Spans, op.X, op.Weight, op.Out, int32(op.Channels), int32(op.Taps), int32(op.Gap + 1)})
	}
}

// deltaBackParams is DeltaBack in recurrent_back.cu.
type deltaBackParams struct {
	spans, qkv, decay, beta, rate, decayBias, grad        device.Ptr
	qkvGrad, decayGrad, betaGrad                          device.Ptr
	units, gates, misses, states, stateGrads              device.Ptr
	tokens, keyHeads, valueHeads, keyDim, valueDim, tiled int32
}

func (l *lowering) deltaRuleBack(op *kernel.DeltaRuleBack) {
	const columns, scanThreads = 32, 128 // COLUMNS and SCAN_THREADS
	vectors, gates := 2*op.Tokens*op.KeyHeads, op.Tokens*op.ValueHeads
	stateBytes := 4 * (op.Tokens/squareSide + 1) * op.ValueHeads * op.KeyDim * op.ValueDim
	p := deltaBackParams{
		qkv: op.QKV, decay: op.Decay, beta: op.Beta, rate: op.Rate, decayBias: op.DecayBias, grad: op.Grad,
		qkvGrad: op.QKVGrad, decayGrad: op.DecayGrad, betaGrad: op.BetaGrad,
		units: l.scratch(4 * vectors * op.KeyDim), gates: l.scratch(8 * gates), misses: l.scratch(4 * gates * op.ValueDim),
		states: l.scratch(stateBytes), stateGrads: l.scratch(stateBytes),
		tokens: int32(op.Tokens), keyHeads: int32(op.KeyHeads), valueHeads: int32(op.ValueHeads),
		keyDim: int32(op.KeyDim), valueDim: int32(op.ValueDim), tiled: flag(op.Tiled),
	}
	m, scan := l.modules.named("recurrent_back"), "scan_128"
	if op.KeyDim > 128 {
		scan = "scan_256"
	}
	launch(l, m, "normalise", warpEach(vectors), &p)
	for b := range pieces(op.Batch, maxGridRows) {
		p.spans = b.Spans
		launch(l, m, scan, shape{grid: [3]int{op.ValueHeads, 2 * ceilDiv(op.ValueDim, columns), b.Count}, threads: scanThreads}, &p)
		l.spread()
		launch(l, m, "chunk_gradients", shape{grid: [3]int{ceilDiv(b.Rows, squareSide), op.KeyHeads, b.Count}, threads: squareThreads}, &p)
		l.spread()
	}
	launch(l, m, "normalise_back", warpEach(vectors), &p)
}
