package cuda

import (
	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
)

// From attend_wide.cuh.
const (
	wideRows, wideTile = 16, 16
	splitTiles         = 4
)

// strip has the sizes of what one warp of attend_wide holds.
var strip = headSize{dim: 128}

type wideParams struct {
	attention                       attentionParams
	q, qv, k, v, partials, selected device.Ptr
	valueDim, spans, mostSplits     int32
	groupSize, best                 int32
	cap                             float32
}

// isWide reports whether op takes the kernels of attend_wide.cuh.
func isWide(op *kernel.Attention) bool {
	return op.Latent > 0 || op.Selection.Best > 0 || op.Cap > 0 || op.HeadDim > headSizes[len(headSizes)-1].dim
}

func (l *lowering) attendWide(op *kernel.Attention) {
	group, sparse := op.Heads/op.KVHeads, op.Selection
	name, strips, blocks, seen := "attention512", 4, op.KVHeads*ceilDiv(op.Batch.Rows*group, wideRows), op.Batch.Length
	switch {
	case op.Latent > 0 && sparse.Best > 0:
		name = "attention_sparse_latent"
	case op.Latent > 0:
		name = "attention_latent"
	case sparse.Best > 0:
		name, strips = "attention_sparse", 2
	}
	if sparse.Best > 0 {
		blocks, seen = op.KVHeads*op.Batch.Rows*ceilDiv(group, wideRows), min(seen, (sparse.Best+1)*sparse.GroupSize)
	}
	p := wideParams{
		attention: attentionOf(op), q: op.Q, qv: op.QV, k: op.K, v: op.V, valueDim: int32(op.ValueDim()),
		selected: sparse.Groups, groupSize: int32(sparse.GroupSize), best: int32(sparse.Best), cap: op.Cap,
	}
	m, splits, most := l.modules.named(name), 1, maxGridRows
	if op.Decode {
		// The grid has room for the splits of the longest past that there may be.
		const mostSplits, mostScratch = 128, 32 << 20
		p.mostSplits = int32(min(ceilDiv(2*l.info.Processors, op.KVHeads*ceilDiv(group, wideRows)), mostSplits))
		tiles := min(ceilDiv(seen, wideTile), ceilDiv(int(p.attention.window), wideTile)+1)
		splits = min(ceilDiv(tiles, splitTiles), int(p.mostSplits))
		perSpan := splits * op.Heads * strips * strip.partialBytes()
		most = min(op.Batch.Count, max(mostScratch/perSpan, 1))
		p.partials = l.scratch(most * perSpan)
	}
	threads := 32 * strips
	shared := strips * ((wideRows+2*wideTile)*strip.rowBytes() + 2*4*wideRows*wideTile) // WideShared
	for b := range pieces(op.Batch, most) {
		p.attention.spans, p.spans = b.Spans, int32(b.Count)
		launch(l, m, "append_wide", shape{grid: [3]int{b.Rows, b.Count}, threads: 256}, &p)
		launch(l, m, "attend_wide", shape{grid: [3]int{blocks, b.Count, splits}, threads: threads, shared: shared}, &p)
		if l.spread(); op.Decode {
			launch(l, m, "merge_wide", shape{grid: [3]int{op.Heads, b.Count}, threads: threads}, &p)
		}
	}
}
