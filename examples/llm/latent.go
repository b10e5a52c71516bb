package llm

import "github.com/sluice/sluice/ops"

// latentAttention never expands the cache to each head's keys and values. It takes the queries back
// through the keys' matrices instead, and the results on through the values'.
func (b block) latentAttention(x node) node {
	a, l, hidden := b.attention(), b.decoder.Latent, b.config.Hidden
	cached := grouping{1, []int{l.Rank, a.HeadDim}}
	latent := b.linearRows("attn_kv_a_mqa", x, cached.rows("latent", 0), hidden)
	k := b.linearRows("attn_kv_a_mqa", x, cached.rows("rotary", 1), hidden)
	plain, q := b.latentQueries(x)
	latent = b.normBy(b.vector("attn_kv_a_norm.weight", l.Rank), latent, l.NormEps)
	q, k = b.rotate(q), b.rotate(k)

	keys, values := b.latentMatrices()
	b.caches(cacheShape{width: l.Rank + a.HeadDim})
	b.needs(a.Heads * max(l.Rank+a.HeadDim, l.KeyDim, l.ValueDim))
	qLatent := b.op(func() (node, error) { return ops.HeadLinear(plain, keys, a.Heads) })
	mixed := b.op(func() (node, error) { return ops.LatentAttention(qLatent, q, latent, k, b.batch, a.Scale) })
	heads := b.op(func() (node, error) { return ops.HeadLinear(mixed, values, a.Heads) })
	return b.linear("attn_output", heads, hidden, a.Heads*l.ValueDim)
}

// latentQueries returns the part of each query that does not rotate, and the part that will.
func (b block) latentQueries(x node) (plain, rotary node) {
	a, l := b.attention(), b.decoder.Latent
	module, inputs := "attn_q", b.config.Hidden
	if l.QueryRank > 0 {
		x = b.linear("attn_q_a", x, l.QueryRank, inputs)
		x = b.normBy(b.vector("attn_q_a_norm.weight", l.QueryRank), x, l.NormEps)
		module, inputs = "attn_q_b", l.QueryRank
	}
	heads := grouping{a.Heads, []int{l.KeyDim, a.HeadDim}}
	return b.linearRows(module, x, heads.rows("plain", 0), inputs), b.linearRows(module, x, heads.rows("rotary", 1), inputs)
}

// latentMatrices returns each head's matrix for its keys, transposed, and that for its values. Newer
// GGUFs have them so, perhaps beside the one matrix that other files have.
func (b block) latentMatrices() (keys, values *ops.Weight) {
	l, heads, both := b.decoder.Latent, b.attention().Heads, b.prefix+"attn_kv_b"
	if b.has("attn_k_b.weight") {
		b.weights.ignore(both + ".weight")
		return b.weights.matrix(b.prefix+"attn_k_b", allRows(heads*l.Rank), l.KeyDim),
			b.weights.matrix(b.prefix+"attn_v_b", allRows(heads*l.ValueDim), l.Rank)
	}
	parts := grouping{heads, []int{l.KeyDim, l.ValueDim}}
	return b.weights.transposedHeads(both, parts.rows("keys", 0), l.Rank, heads), b.weights.matrix(both, parts.rows("values", 1), l.Rank)
}
