package cuda

import (
	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
)

// lowerCompressed lowers the operations of compressed attention, and reports whether op is one.
func (l *lowering) lowerCompressed(op kernel.Op) bool {
	switch op := op.(type) {
	case *kernel.Pool:
		l.pool(op)
	case *kernel.CompressedAttention:
		l.attendCompressed(op)
	default:
		return false
	}
	return true
}

// poolParams is Pool in pool.cu.
type poolParams struct {
	spans, values, gates, bias, out device.Ptr
	offset                          int64
	dim, groupSize, halves          int32
}

func (l *lowering) pool(op *kernel.Pool) {
	const threads = 128
	for b := range pieces(op.Batch, maxGridRows) {
		p := poolParams{b.Spans, op.Values, op.Gates, op.Bias, op.Out, int64(op.Offset), int32(op.Dim), int32(op.GroupSize), int32(op.Halves())}
		grid := [3]int{ceilDiv(b.Rows, op.GroupSize) + 1, b.Count, ceilDiv(op.Dim, threads)}
		launch(l, l.modules.named("pool"), "pool", shape{grid: grid, threads: threads}, &p)
	}
}

// compressedParams is Compressed in attention_compressed.cu.
type compressedParams struct {
	attention                                  attentionParams
	grouped, q, kv, pooled, selected, partials device.Ptr
	groupOffset                                int64
	groupSize, best, mostSplits                int32
}

func (l *lowering) attendCompressed(op *kernel.CompressedAttention) {
	const strips, heads, tile, splitTiles, mostSplits, mostScratch = 4, 16, 16, 2, 64, 32 << 20
	p := compressedParams{
		attention: attentionOf(&kernel.Attention{
			Batch: op.Batch, Sinks: op.Sinks, Out: op.Out, Offset: op.Offset,
			Heads: op.Heads, KVHeads: 1, HeadDim: op.Dim, Window: op.Window, Scale: op.Scale,
		}),
		q: op.Q, kv: op.KV, pooled: op.Pooled, selected: op.Groups,
		groupOffset: int64(op.GroupOffset), groupSize: int32(op.GroupSize), best: int32(op.Best), mostSplits: 1,
	}
	m, splits, most := l.modules.named("attention_compressed"), 1, maxGridRows
	if op.Decode {
		places := min(op.Window, op.Batch.Length) + op.SeenGroups(op.Batch.Length-1)
		p.mostSplits, splits = mostSplits, min(ceilDiv(places, splitTiles*tile), mostSplits)
		perSpan := splits * op.Heads * strips * strip.partialBytes()
		most = min(op.Batch.Count, max(mostScratch/perSpan, 1))
		p.partials = l.scratch(most * perSpan)
	}
	shared := strips * ((heads+2*tile)*strip.rowBytes() + 2*4*heads*tile) // CompressedShared
	for b := range pieces(op.Batch, most) {
		p.attention.spans, p.grouped = b.Spans, op.Grouped+b.Spans-op.Batch.Spans
		launch(l, m, "append_compressed", shape{grid: [3]int{b.Rows, b.Count}, threads: 256}, &p)
		launch(l, m, "attend_compressed", shape{grid: [3]int{b.Rows * ceilDiv(op.Heads, heads), b.Count, splits}, threads: 32 * strips, shared: shared}, &p)
		if l.spread(); op.Decode {
			launch(l, m, "merge_compressed", shape{grid: [3]int{op.Heads, b.Count}, threads: 32 * strips}, &p)
		}
	}
}
