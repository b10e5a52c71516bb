package llm

import (
	"strconv"

	"gorgonia.org/gorgonia"

	"github.com/sluice/sluice/ops"
)

// A node is a (tokens, width) value on the device.
type node = *gorgonia.Node

// A builder is one walk through a model. It keeps the first error, so that families read as formulas.
// Without a batch it is the survey, in which every node is nil.
type builder struct {
	*Model
	batch     *ops.Batch
	footprint footprint // of the layers so far
	err       error
}

// A footprint is what the memory of a model's runs depends on, beside its weights.
type footprint struct {
	caches []cacheShape // of the attention layers; the others have a delta net
	widest int          // the most values that a token has at one place within a layer
}

// A cacheShape is how many positions an attention sees, if not all, and how many values it keeps of each.
type cacheShape struct{ window, width int }

func (b *builder) caches(window, width int) {
	b.footprint.caches = append(b.footprint.caches, cacheShape{window, width})
}

func (b *builder) needs(width int) { b.footprint.widest = max(b.footprint.widest, width) }

// op makes a node, unless this is the survey or an earlier one failed.
func (b *builder) op(build func() (node, error)) (y node) {
	if b.batch != nil && b.err == nil {
		y, b.err = build()
	}
	return y
}

// logits returns the logits of the rows that the batch asks for.
func (b *builder) logits(ids node) node {
	top := block{builder: b}
	x := top.scale(top.embed(ids), b.decoder.EmbeddingScale)
	for i := range b.layers {
		x = b.layer(block{b, i, "blk." + strconv.Itoa(i) + "."}, x)
	}
	x = top.norm("output_norm", b.op(func() (node, error) { return ops.Outputs(x, b.batch) }))
	head := "output"
	if b.decoder.TiedOutput {
		head = "token_embd"
	}
	// Scaling commutes with a head that has no bias, and its input is far the narrower.
	x = top.linear(head, top.scale(x, b.decoder.LogitScale), b.config.Vocabulary, b.config.Hidden)
	if b.decoder.LogitCap == 0 {
		return x
	}
	return b.op(func() (node, error) { return ops.SoftCap(x, b.decoder.LogitCap) })
}
