package cuda

import (
	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
)

// From attend_wide.cuh.
const (
	wideStrips, wideRows, wideTile = 4, 16, 16
	splitTiles                     = 4
)

// strip has the sizes of what one warp of attend_wide holds.
var strip = headSize{dim: 128}

type wideParams struct {
	attention                   attentionParams
	q, qv, k, v, partials       device.Ptr
	valueDim, spans, mostSplits int32
}

// isWide reports whether op takes the kernels of attend_wide.cuh.
func isWide(op *kernel.Attention) bool {
	return op.Latent > 0 || op.HeadDim > headSizes[len(headSizes)-1].dim
}

func (l *lowering) attendWide(op *kernel.Attention) {
	m := l.modules.named("attention512")
	if op.Latent > 0 {
		m = l.modules.named("attention_latent")
	}
	p := wideParams{attention: attentionOf(op), q: op.Q, qv: op.QV, k: op.K, v: op.V, valueDim: int32(op.ValueDim())}
	blocks, splits, most := op.KVHeads*ceilDiv(op.Batch.Rows*op.Heads/op.KVHeads, wideRows), 1, maxGridRows
	if op.Decode {
		// The grid has room for the splits of the longest past that there may be.
		const mostSplits, mostScratch = 128, 32 << 20
		p.mostSplits = int32(min(ceilDiv(2*l.info.Processors, op.KVHeads*ceilDiv(op.Heads/op.KVHeads, wideRows)), mostSplits))
		tiles := min(ceilDiv(op.Batch.Length, wideTile), ceilDiv(int(p.attention.window), wideTile)+1)
		splits = min(ceilDiv(tiles, splitTiles), int(p.mostSplits))
		perSpan := splits * op.Heads * wideStrips * strip.partialBytes()
		most = min(op.Batch.Count, max(mostScratch/perSpan, 1))
		p.partials = l.scratch(most * perSpan)
	}
	const threads = 32 * wideStrips
	shared := wideStrips * ((wideRows+2*wideTile)*strip.rowBytes() + 2*4*wideRows*wideTile) // WideShared
	for b := range pieces(op.Batch, most) {
		p.attention.spans, p.spans = b.Spans, int32(b.Count)
		launch(l, m, "append_wide", shape{grid: [3]int{b.Rows, b.Count}, threads: 256}, &p)
		launch(l, m, "attend_wide", shape{grid: [3]int{blocks, b.Count, splits}, threads: threads, shared: shared}, &p)
		if l.spread(); op.Decode {
			launch(l, m, "merge_wide", shape{grid: [3]int{op.Heads, b.Count}, threads: threads}, &p)
		}
	}
}
