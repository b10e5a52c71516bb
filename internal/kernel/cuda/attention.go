package cuda

import (
	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
)

// attentionParams is the twin of Attention in attention.cuh.
type attentionParams struct {
	sinks, keys, values, out, partials device.Ptr
	tokens, past, heads, kvHeads, dim  int32
	window, splits                     int32
	scale                              float32
}

type tokenParams struct {
	attention attentionParams
	inputs    [3]rotation
	counters  device.Ptr
	span      int32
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
	size := headSizes[min((op.HeadDim-1)/64, len(headSizes)-1)]
	if op.Tokens == 1 {
		l.attendToken(i, op, size)
	} else {
		l.attendPrompt(op, size)
	}
}

// visible returns the most positions that one of op's tokens sees.
func visible(op *kernel.Attention) int {
	if op.Window > 0 {
		return min(op.Window, op.Past+op.Tokens)
	}
	return op.Past + op.Tokens
}

func (l *lowering) attentionParams(op *kernel.Attention, size headSize, splits int) attentionParams {
	p := attentionParams{
		sinks: op.Sinks, keys: op.Keys, values: op.Values, out: op.Out,
		tokens: int32(op.Tokens), past: int32(op.Past), heads: int32(op.Heads), kvHeads: int32(op.KVHeads),
		dim: int32(op.HeadDim), window: int32(visible(op)), splits: int32(splits), scale: op.Scale,
	}
	if splits > 1 {
		p.partials = l.scratch(splits * op.Tokens * op.Heads * size.partialBytes())
	}
	return p
}

func (l *lowering) attendToken(i int, op *kernel.Attention, size headSize) {
	const (
		rows, tile = 16, 16 // TOKEN_ROWS and TOKEN_TILE
		// Merging splits costs about as much as this many more tiles for each warp.
		unsplitPasses = 2
	)
	common, perWarp := (rows+2)*size.rowBytes(), 2*tile*size.rowBytes()+4*size.dim // TokenShared
	warps := min(size.tokenWarps, (l.info.MaxShared-common)/perWarp)
	rowBlocks := ceilDiv(op.Heads/op.KVHeads, rows)

	positions := visible(op)
	span := roundUp(positions, tile)
	if pass := warps * tile; positions > unsplitPasses*pass {
		room := max(l.info.Processors/(op.KVHeads*rowBlocks), 1)
		span = roundUp(ceilDiv(positions, min(room, ceilDiv(positions, pass))), tile)
	}
	splits := ceilDiv(positions, span)

	s := shape{grid: [3]int{op.KVHeads, splits, rowBlocks}, threads: 32 * warps, shared: common + warps*perWarp}
	launch(l, l.modules.named(size.module), "attend_token", s, &tokenParams{
		attention: l.attentionParams(op, size, splits),
		inputs:    [3]rotation{l.takeInput(i, op.Q), l.takeInput(i, op.K), {x: op.V}},
		counters:  l.ws.Counters, span: int32(span),
	})
}

func (l *lowering) attendPrompt(op *kernel.Attention, size headSize) {
	const (
		warps              = 4
		blocksPerProcessor = 2 // as registers allow
	)
	spareRows := l.info.MaxShared/size.rowBytes() - 2*size.promptTile // PromptShared
	blockRows := min(warps, spareRows/size.warpRows) * size.warpRows
	rows := op.Tokens * op.Heads / op.KVHeads
	blocks := op.KVHeads * ceilDiv(rows, blockRows)
	leastTiles := max(2, min(rows, blockRows)/16) // that make a split worth saving and merging its rows
	splits := max(min(blocksPerProcessor*l.info.Processors/blocks, visible(op)/(leastTiles*size.promptTile)), 1)

	m := l.modules.named(size.module)
	p := &promptParams{l.attentionParams(op, size, splits), op.Q, op.K, op.V, int32(blockRows)}
	launch(l, m, "append_cache", threadEach(op.Tokens*op.KVHeads*op.HeadDim), p)
	shared := (blockRows + 2*size.promptTile) * size.rowBytes()
	launch(l, m, "attend_prompt", shape{grid: [3]int{blocks, splits}, threads: 32 * warps, shared: shared}, p)
	l.spread()
	if splits > 1 {
		launch(l, m, "merge_prompt", threadEach(op.Tokens*op.Heads*size.dim/4), p)
	}
}
