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
	batch      *ops.Batch
	ids        node       // of the tokens, on the device
	footprint             // of the layers so far
	choice     ops.Choice // of the last layer with an index that others may share
	nGramFeeds []*nGramFeed
	err        error
}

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
	join := func(x node) node { return top.norm("output_norm", x) }
	if b.decoder.Streams.Count > 0 {
		x, join = b.op(func() (node, error) { return top.residual().Start(x) }), top.joinStreams
	}
	if b.decoder.Streams.Iterations > 0 {
		join = top.joinBalanced
	}
	for i := range b.layers {
		x = b.layer(block{b, i, "blk." + strconv.Itoa(i) + "."}, x)
	}
	x = join(b.op(func() (node, error) { return ops.Outputs(x, b.batch) }))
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
