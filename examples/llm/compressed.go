package llm

import (
	"fmt"
	"slices"

	"github.com/sluice/sluice/ops"
)

// compressedAttention has one row for each token, which is key and value to every head. As the values are
// therefore rotated too, the results are rotated back.
func (b block) compressedAttention(x node) node {
	a, c, hidden := b.attention(), b.decoder.Compressed, b.config.Hidden
	low := b.normOver("attn_q_a_norm", b.linear("attn_q_a", x, c.QueryRank, hidden), c.QueryRank)
	q := b.rotateEnds(b.bareNorm(b.linear("attn_q_b", low, a.Heads*a.HeadDim, c.QueryRank), a.HeadDim), a.HeadDim, 0, 1)
	rows := b.rotateEnds(b.normOver("attn_kv_a_norm", b.linear("attn_kv", x, a.HeadDim, hidden), a.HeadDim), a.HeadDim, 0, 1)
	groups := b.groups(x, low)

	config := ops.AttentionConfig{HeadDim: a.HeadDim, Window: a.Windows[b.index], Scale: a.Scale, Sinks: b.vector("attn_sinks.weight", a.Heads)}
	b.caches(cacheShape{window: config.Window, width: a.HeadDim})
	b.needs((a.Heads + 4) * a.HeadDim)
	heads := b.op(func() (node, error) { return ops.CompressedAttention(q, rows, groups, b.sequences, config) })
	return b.mergeByGroups(b.rotateEnds(heads, a.HeadDim, 0, -1))
}

// groups returns what the layer sees beyond its window. Its index, if it has one, makes queries from low.
func (b block) groups(x, low node) ops.Groups {
	c, index, dim := b.decoder.Compressed, b.decoder.Index, b.attention().HeadDim
	size, indexed := c.GroupSizes[b.index], b.has("indexer.proj.weight")
	if size == 0 {
		return ops.Groups{}
	}
	groups := ops.Groups{Size: size, Rows: b.compress("attn_compressor_", x, dim, indexed)}
	if index.GroupSize = size; indexed {
		q := b.linear("indexer.attn_q_b", low, index.Heads*index.HeadDim, c.QueryRank)
		groups.Index = &ops.Index{
			Q: b.rotateEnds(q, index.HeadDim, 0, 1), K: b.compress("indexer_compressor_", x, index.HeadDim, true),
			Weights: b.linear("indexer.proj", x, index.Heads, b.config.Hidden), GroupSize: size, Best: index.Best,
		}
	} else {
		index.HeadDim = 0
	}
	b.caches(cacheShape{groupWidth: dim, index: index})
	return groups
}

// compress pools each group to a row of dim values, at the position of its first token.
func (b block) compress(prefix string, x node, dim int, overlap bool) node {
	size, width := b.decoder.Compressed.GroupSizes[b.index], dim
	if overlap {
		width *= 2
	}
	values, gates := b.linear(prefix+"kv", x, width, b.config.Hidden), b.linear(prefix+"gate", x, width, b.config.Hidden)
	config := ops.PoolConfig{GroupSize: size, Bias: b.vector(prefix+"ape.weight", size, width), Overlap: overlap}
	b.keeps(3 * width)
	pooled := b.op(func() (node, error) { return ops.Pool(values, gates, b.sequences, config) })
	return b.rotateEnds(b.normOver(prefix+"norm", pooled, dim), dim, 1-size, 1)
}

// rotateEnds rotates the last values of each head to their positions plus a shift, or with a direction of −1,
// back from there. The couples before them have a frequency of zero.
func (b block) rotateEnds(x node, headDim, shift int, direction float32) node {
	rope, grouped := b.attention().Rope, b.decoder.Compressed.GroupSizes[b.index] > 0
	if grouped {
		rope = b.decoder.Compressed.Rope
	}
	frequencies := make([]float32, headDim/2-len(rope.Frequencies), headDim/2)
	for _, f := range rope.Frequencies {
		frequencies = append(frequencies, direction*f)
	}
	name := fmt.Sprint("rotary frequencies ", headDim, direction, grouped)
	config := ops.RopeConfig{HeadDim: headDim, Shift: shift, Frequencies: b.weights.constant(name, frequencies), Interleaved: true}
	return b.op(func() (node, error) { return ops.Rope(x, b.sequences, config) })
}

// bareNorm is normOver without a weight.
func (b block) bareNorm(x node, width int) node {
	return b.normBy(b.weights.constant(fmt.Sprint(width, " ones"), slices.Repeat([]float32{1}, width)), x, b.decoder.NormEps)
}

// mergeByGroups is merge in two steps, of which the first keeps groups of heads apart.
func (b block) mergeByGroups(heads node) node {
	c := b.decoder.Compressed
	width, _ := b.widths()
	var parts []*ops.Weight
	for i := range c.OutputGroups {
		rows := allRows(c.OutputRank).within(fmt.Sprint("group ", i), c.OutputGroups*c.OutputRank, i*c.OutputRank)
		parts = append(parts, b.weights.matrix(b.prefix+"attn_output_a", rows, width/c.OutputGroups))
	}
	low := b.op(func() (node, error) { return ops.GroupedLinear(heads, parts...) })
	return b.linear("attn_output_b", low, b.config.Hidden, c.OutputGroups*c.OutputRank)
}
