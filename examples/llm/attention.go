package llm

import (
	"github.com/sluice/sluice/moe/checkpoint"
	"github.com/sluice/sluice/ops"
)

func (b block) attention() checkpoint.Attention { return b.decoder.AttentionOf(b.index) }

// widths returns how many values a token's queries have, and how many its keys or its values.
func (b block) widths() (q, kv int) {
	a := b.attention()
	return a.Heads * a.HeadDim, a.KVHeads * a.HeadDim
}

// qkv projects x to queries, keys and values.
func (b block) qkv(x node) (q, k, v node) {
	qWidth, kvWidth := b.widths()
	return b.project("attn_q", x, allRows(qWidth)), b.project("attn_k", x, allRows(kvWidth)), b.project("attn_v", x, allRows(kvWidth))
}

// gatedQKV is qkv where the queries' matrix holds a gate too, after each head's rows.
func (b block) gatedQKV(x node) (q, gate, k, v node) {
	a := b.attention()
	_, kvWidth := b.widths()
	heads := grouping{a.Heads, []int{a.HeadDim, a.HeadDim}}
	q, gate = b.project("attn_q", x, heads.rows("queries", 0)), b.project("attn_q", x, heads.rows("gates", 1))
	return q, gate, b.project("attn_k", x, allRows(kvWidth)), b.project("attn_v", x, allRows(kvWidth))
}

// project applies rows of attn_q, attn_k or attn_v. A GGUF may hold the three, in that order, as one
// matrix.
func (b block) project(module string, x node, rows rowSet) node {
	if !b.has("attn_qkv.weight") {
		return b.linearRows(module, x, rows, b.config.Hidden)
	}
	qWidth, kvWidth := b.widths()
	if b.decoder.DeltaNet.ValueHeads > 0 { // such models gate their attention
		qWidth *= 2
	}
	first := map[string]int{"attn_k": qWidth, "attn_v": qWidth + kvWidth}[module]
	return b.linearWithin("attn_qkv", rows.within(module, qWidth+2*kvWidth, first), module, rows, x, b.config.Hidden)
}

// headNorms normalises each head of the queries and the keys.
func (b block) headNorms(q, k node) (node, node) {
	width := b.attention().HeadDim
	return b.normOver("attn_q_norm", q, width), b.normOver("attn_k_norm", k, width)
}

// attend rotates queries and keys to their positions, and attends within the layer's window.
func (b block) attend(q, k, v node) node { return b.attendWithSinks(q, k, v, nil) }

func (b block) attendWithSinks(q, k, v node, sinks *ops.Weight) node {
	a := b.attention()
	q, k = b.rotate(q), b.rotate(k)
	b.caches(cacheShape{window: a.Windows[b.index], width: 2 * a.KVHeads * a.HeadDim})
	b.needs((a.Heads + 2*a.KVHeads) * a.HeadDim)
	config := ops.AttentionConfig{HeadDim: a.HeadDim, Window: a.Windows[b.index], Scale: a.Scale, Sinks: sinks}
	return b.op(func() (node, error) { return ops.Attention(q, k, v, b.sequences, config) })
}

func (b block) rotate(x node) node { return b.rotateHeads(x, b.attention().HeadDim, 0) }

// rotateHeads rotates heads of any size, to their positions plus a shift.
func (b block) rotateHeads(x node, headDim, shift int) node {
	a := b.attention()
	name := "rotary frequencies"
	if a.Windows[b.index] == 0 && b.decoder.Global != nil {
		name = "global " + name
	}
	config := ops.RopeConfig{
		HeadDim:     headDim,
		Shift:       shift,
		Frequencies: b.weights.constant(name, a.Rope.Frequencies),
		Magnitude:   a.Rope.Magnitude,
		Interleaved: a.Rope.Interleaved,
	}
	return b.op(func() (node, error) { return ops.Rope(x, b.sequences, config) })
}

// merge maps the heads' results back to the residual stream.
func (b block) merge(heads node) node {
	width, _ := b.widths()
	return b.linear("attn_output", heads, b.config.Hidden, width)
}
