package llm

import (
	"github.com/sluice/sluice/moe"
	"github.com/sluice/sluice/ops"
)

func (b block) latentAttention(x node) node {
	return b.attendLatent(x, b.lowQueries(x), func(qLatent, q, latent, k node, scale float32) (node, error) {
		return ops.LatentAttention(qLatent, q, latent, k, b.sequences, scale)
	})
}

// attendLatent never expands the cache to each head's keys and values. It takes the queries back
// through the keys' matrices instead, and the results on through the values'.
func (b block) attendLatent(x, low node, attend func(qLatent, q, latent, k node, scale float32) (node, error)) node {
	a, l, hidden := b.attention(), b.decoder.Latent, b.config.Hidden
	module, inputs := "attn_q", hidden
	if l.QueryRank > 0 {
		module, inputs = "attn_q_b", l.QueryRank
	}
	cached, queries := grouping{1, []int{l.Rank, a.HeadDim}}, grouping{a.Heads, []int{l.KeyDim, a.HeadDim}}
	latent := b.linearRows("attn_kv_a_mqa", x, cached.rows("latent", 0), hidden)
	plain := b.linearRows(module, low, queries.rows("plain", 0), inputs)
	latent = b.normBy(b.vector("attn_kv_a_norm.weight", l.Rank), latent, l.NormEps)
	var q, k node
	if a.HeadDim > 0 {
		k = b.rotate(b.linearRows("attn_kv_a_mqa", x, cached.rows("rotary", 1), hidden))
		q = b.rotate(b.linearRows(module, low, queries.rows("rotary", 1), inputs))
	}

	keys, values := b.latentMatrices()
	b.caches(cacheShape{width: l.Rank + a.HeadDim})
	b.needs(a.Heads * max(l.Rank+a.HeadDim, l.KeyDim, l.ValueDim))
	qLatent := b.op(func() (node, error) { return ops.HeadLinear(plain, keys, a.Heads) })
	mixed := b.op(func() (node, error) { return attend(qLatent, q, latent, k, a.Scale) })
	heads := b.op(func() (node, error) { return ops.HeadLinear(mixed, values, a.Heads) })
	return b.linear("attn_output", heads, hidden, a.Heads*l.ValueDim)
}

// lowQueries returns what the queries are made from.
func (b block) lowQueries(x node) node {
	l := b.decoder.Latent
	if l.QueryRank == 0 {
		return x
	}
	x = b.linear("attn_q_a", x, l.QueryRank, b.config.Hidden)
	return b.normBy(b.vector("attn_q_a_norm.weight", l.QueryRank), x, l.NormEps)
}

// latentMatrices returns each head's matrix for its keys, transposed, and that for its values. Newer
// GGUFs have them so, perhaps beside the one matrix that other files have.
func (b block) latentMatrices() (keys, values *ops.Weight) {
	l, heads, both := b.decoder.Latent, b.attention().Heads, b.prefix+"attn_kv_b"
	parts := grouping{heads, []int{l.KeyDim, l.ValueDim}}
	keyRows, valueRows := parts.rows("keys", 0), parts.rows("values", 1)
	keyName, valueName := both+keyRows.label, both+valueRows.label
	if b.has("attn_k_b.weight") {
		b.weights.ignore(both + ".weight")
		keyName, valueName = b.prefix+"attn_k_b", b.prefix+"attn_v_b"
		keys, values = b.weights.matrix(keyName, allRows(heads*l.Rank), l.KeyDim), b.weights.matrix(valueName, allRows(heads*l.ValueDim), l.Rank)
	} else {
		keys, values = b.weights.transposedHeads(both, keyRows, l.Rank, heads), b.weights.matrix(both, valueRows, l.Rank)
	}
	if b.surveying() {
		b.adapt(keyName, origin{"attn_kv_b", keyRows.stored, l.Rank, moe.View{Rows: keyRows.list(), Heads: heads, Transposed: true}})
		b.adapt(valueName, origin{"attn_kv_b", valueRows.stored, l.Rank, moe.View{Rows: valueRows.list(), Heads: heads}})
	}
	return keys, values
}
