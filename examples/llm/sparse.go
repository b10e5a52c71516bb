package llm

import (
	"slices"

	"github.com/sluice/sluice/ops"
)

// attendSparsely is attend over the positions that the layer's index chooses for x.
func (b block) attendSparsely(q, k, v, x node) node {
	a, index := b.attention(), b.sparseIndex(x)
	q, k = b.rotate(q), b.rotate(k)
	b.caches(cacheShape{width: 2 * a.KVHeads * a.HeadDim, index: b.decoder.Index})
	b.needs((a.Heads+2*a.KVHeads)*a.HeadDim + index.Best)
	config := ops.AttentionConfig{HeadDim: a.HeadDim, Scale: a.Scale}
	return b.op(func() (node, error) { return ops.SparseAttention(q, k, v, index, b.sequences, config) })
}

// sparseIndex gives a group the mean of its tokens' keys, at the position of the first.
func (b block) sparseIndex(x node) ops.Index {
	c := b.decoder.Index
	q, k := b.linearPair("indexer.qk_proj", "indexer.q_proj", "indexer.k_proj", x, c.Heads*c.HeadDim, c.HeadDim, b.config.Hidden)
	if c.GroupSize > 1 {
		mean := b.weights.constant("group mean", slices.Repeat([]float32{1 / float32(c.GroupSize)}, c.HeadDim*c.GroupSize))
		b.keeps((c.GroupSize - 1) * c.HeadDim)
		k = b.op(func() (node, error) {
			return ops.CausalConv(k, b.sequences, ops.ConvConfig{Weight: mean, Linear: true})
		})
	}
	return ops.Index{
		Q:         b.rotateHeads(b.normOver("indexer.q_norm", q, c.HeadDim), c.HeadDim, 0),
		K:         b.rotateHeads(b.normOver("indexer.k_norm", k, c.HeadDim), c.HeadDim, 1-c.GroupSize),
		GroupSize: c.GroupSize, Best: c.Best,
	}
}
