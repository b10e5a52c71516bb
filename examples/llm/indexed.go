package llm

import "github.com/sluice/sluice/ops"

// indexedLatentAttention is latentAttention over the positions that the layer's index chooses or, if it has none,
// that the last one chose.
func (b block) indexedLatentAttention(x node) node {
	low := b.lowQueries(x)
	if b.decoder.OwnIndex[b.index] {
		b.choose(x, low)
	} else {
		for _, tensor := range indexTensors { // some files have copies
			b.weights.ignore(b.prefix + tensor)
		}
	}
	return b.attendLatent(x, low, b.choice.LatentAttention)
}

var indexTensors = []string{
	"indexer.attn_q_b.weight", "indexer.attn_k.weight", "indexer.k_norm.weight", "indexer.k_norm.bias", "indexer.proj.weight",
	"indexer_compressor_gate.weight", "indexer_compressor_ape.weight",
}

// choose replaces the builder's choice. It leaves out the constant factors of the scores, which change no ranking.
func (b block) choose(x, low node) {
	const normEps = 1e-6 // whatever the model's other norms have
	c, hidden := b.decoder.Index, b.config.Hidden
	q := b.linear("indexer.attn_q_b", low, c.Heads*c.HeadDim, b.decoder.Latent.QueryRank)
	k := b.linear("indexer.attn_k", x, c.HeadDim, hidden)
	w, bias := b.vector("indexer.k_norm.weight", c.HeadDim), b.vector("indexer.k_norm.bias", c.HeadDim)
	k = b.op(func() (node, error) { return ops.LayerNorm(k, w, bias, normEps) })
	if b.attention().HeadDim > 0 {
		q, k = b.rotateHeads(q, c.HeadDim, 0), b.rotateHeads(k, c.HeadDim, 0)
	}
	if c.GroupSize > 1 {
		gates := b.linear("indexer_compressor_gate", x, c.HeadDim, hidden)
		config := ops.PoolConfig{GroupSize: c.GroupSize, Bias: b.vector("indexer_compressor_ape.weight", c.GroupSize, c.HeadDim)}
		b.keeps(3 * c.HeadDim)
		k = b.op(func() (node, error) { return ops.Pool(k, gates, b.sequences, config) })
	} else { // a mean of one key is that key
		b.weights.ignore(b.prefix + "indexer_compressor_gate.weight")
		b.weights.ignore(b.prefix + "indexer_compressor_ape.weight")
	}
	index := ops.Index{
		Q: q, K: k, Weights: b.linear("indexer.proj", x, c.Heads, hidden),
		GroupSize: c.GroupSize, Best: min(c.Best, b.config.Context/c.GroupSize+1),
	}
	b.caches(cacheShape{index: c})
	b.needs(c.Heads*c.HeadDim + index.Best)
	b.op(func() (_ node, err error) {
		b.choice, err = ops.Choose(index, b.sequences)
		return nil, err
	})
}
