package cuda

import (
	"cmp"
	"iter"
	"unsafe"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
)

// attentionParams is the twin of Attention in attention.cuh.
type attentionParams struct {
	spans, sinks, out           device.Ptr
	offset                      int64
	heads, kvHeads, dim, window int32
	scale                       float32
}

type tokenParams struct {
	attention          attentionParams
	inputs             [3]rotation
	counters, partials device.Ptr
	spans, mostSplits  int32
}

type promptParams struct {
	attention attentionParams
	q, k, v   device.Ptr
	blockRows int32
}

// A headSize is one build of the attention kernels, with the constants that its source derives.
type headSize struct {
	module               string
	dim                  int // D
	tokenWarps           int // TOKEN_WARPS
	warpRows, promptTile int // WARP_ROWS and PROMPT_TILE
}

var headSizes = [...]headSize{
	{"attention64", 64, 10, 32, 64},
	{"attention128", 128, 10, 32, 64},
	{"attention256", 256, 8, 16, 32},
}

func (h headSize) rowBytes() int     { return 2 * (h.dim + 8) }
func (h headSize) partialBytes() int { return 4 * (h.dim + 4) }

func (l *lowering) attention(i int, op *kernel.Attention) {
	switch size := headSizes[min((op.HeadDim-1)/64, len(headSizes)-1)]; {
	case isWide(op):
		l.attendWide(op)
	case op.Decode:
		l.attendTokens(i, op, size)
	default:
		l.attendPrompts(op, size)
	}
}

func attentionOf(op *kernel.Attention) attentionParams {
	const endless = 1 << 30
	return attentionParams{
		spans: op.Batch.Spans, sinks: op.Sinks, out: op.Out, offset: int64(op.Offset),
		heads: int32(op.Heads), kvHeads: int32(op.KVHeads), dim: int32(op.HeadDim),
		window: int32(min(cmp.Or(max(op.Window, 0), endless), endless)), scale: op.Scale,
	}
}

func (l *lowering) attendTokens(i int, op *kernel.Attention, size headSize) {
	const rows, tile, unsplitPasses = 16, 16, 2                                    // TOKEN_ROWS, TOKEN_TILE and UNSPLIT_PASSES
	common, perWarp := (rows+2)*size.rowBytes(), 2*tile*size.rowBytes()+4*size.dim // TokenShared
	warps := min(size.tokenWarps, (l.info.MaxShared-common)/perWarp)
	blocks := op.KVHeads * ceilDiv(op.Heads/op.KVHeads, rows)
	p := tokenParams{
		attention: attentionOf(op), inputs: [3]rotation{l.takeInput(i, op.Q), l.takeInput(i, op.K), {x: op.V}},
		counters: l.ws.Counters, mostSplits: int32(max(l.info.Processors/blocks, 1)),
	}

	// The grid has room for the splits of the longest past that there may be.
	splits, most := 1, min(op.Batch.Count, maxGridRows)
	tiles := min(ceilDiv(op.Batch.Length, tile), ceilDiv(int(p.attention.window), tile)+1)
	if passes := ceilDiv(tiles, warps); passes > unsplitPasses && p.mostSplits > 1 {
		splits, most = min(passes, int(p.mostSplits)), min(most, counters/blocks)
		p.partials = l.scratch(splits * most * op.Heads * size.partialBytes())
	}
	for b := range pieces(op.Batch, most) {
		p.attention.spans, p.spans = b.Spans, int32(b.Count)
		s := shape{grid: [3]int{blocks, b.Count, splits}, threads: 32 * warps, shared: common + warps*perWarp}
		launch(l, l.modules.named(size.module), "attend_token", s, &p)
	}
}

func (l *lowering) attendPrompts(op *kernel.Attention, size headSize) {
	const warps = 4
	spareRows := l.info.MaxShared/size.rowBytes() - 2*size.promptTile // PromptShared
	blockRows := min(warps, spareRows/size.warpRows) * size.warpRows
	m, p := l.modules.named(size.module), &promptParams{attentionOf(op), op.Q, op.K, op.V, int32(blockRows)}
	for b := range pieces(op.Batch, maxGridRows) {
		p.attention.spans = b.Spans
		s := threadEach(b.Rows * op.KVHeads * op.HeadDim)
		s.grid[1] = b.Count
		launch(l, m, "append_cache", s, p)

		blocks := op.KVHeads * ceilDiv(b.Rows*op.Heads/op.KVHeads, blockRows)
		shared := (blockRows + 2*size.promptTile) * size.rowBytes()
		launch(l, m, "attend_prompt", shape{grid: [3]int{blocks, b.Count}, threads: 32 * warps, shared: shared}, p)
		l.spread()
	}
}

// pieces cuts a batch into those of at most n spans.
func pieces(b kernel.Batch, n int) iter.Seq[kernel.Batch] {
	return func(yield func(kernel.Batch) bool) {
		for left := b.Count; left > 0; left -= n {
			if b.Count = min(left, n); !yield(b) {
				return
			}
			b.Spans = b.Spans.Add(n * int(unsafe.Sizeof(kernel.Span{})))
		}
	}
}
