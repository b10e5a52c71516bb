package llm

import (
	"strconv"

	"gorgonia.org/gorgonia"

	"github.com/sluice/sluice/moe/lora"
	"github.com/sluice/sluice/ops"
)

// A node is a (tokens, width) value on the device.
type node = *gorgonia.Node

// A builder is one walk through a model. It keeps the first error, so that families read as formulas.
// Without sequences it is the survey, in which every node is nil.
type builder struct {
	*Model
	sequences  ops.Sequences
	ids        node       // of the tokens, on the device
	footprint             // of the layers so far
	choice     ops.Choice // of the last layer with an index that others may share
	nGramFeeds []*nGramFeed
	err        error

	// The survey lists what can have an adapter.
	targets []lora.Target
	listed  map[string]bool
}

// surveying reports whether this is the survey, and has found nothing wrong.
func (b *builder) surveying() bool { return b.sequences == nil && b.weights.err == nil }

// op makes a node, unless this is the survey or an earlier one failed.
func (b *builder) op(build func() (node, error)) (y node) {
	if b.sequences != nil && b.err == nil {
		y, b.err = build()
	}
	return y
}

// logits returns the logits of the rows that a batch asks for.
func (b *builder) logits(ids node, batch *ops.Batch) node {
	x := b.hidden(ids, b.layer)
	x = b.final(b.op(func() (node, error) { return ops.Outputs(x, batch) }))
	head := b.head()
	if x = b.op(func() (node, error) { return ops.Linear(x, head) }); b.decoder.LogitCap == 0 {
		return x
	}
	return b.op(func() (node, error) { return ops.SoftCap(x, b.decoder.LogitCap) })
}

// hidden returns the residual stream after the last layer.
func (b *builder) hidden(ids node, layer func(block, node) node) node {
	top := block{builder: b}
	x := top.scale(top.embed(ids), b.decoder.EmbeddingScale)
	if b.decoder.Streams.Count > 0 {
		x = b.op(func() (node, error) { return top.residual().Start(x) })
	}
	for i := range b.layers {
		x = layer(b.block(i), x)
	}
	return x
}

func (b *builder) block(i int) block { return block{b, i, "blk." + strconv.Itoa(i) + "."} }

// final turns the residual stream into the head's input.
func (b *builder) final(x node) node {
	top := block{builder: b}
	switch {
	case b.decoder.Streams.Iterations > 0:
		x = top.joinBalanced(x)
	case b.decoder.Streams.Count > 0:
		x = top.joinStreams(x)
	default:
		x = top.norm("output_norm", x)
	}
	// Scaling commutes with a head that has no bias, and its input is far the narrower.
	return top.scale(x, b.decoder.LogitScale)
}

func (b *builder) head() *ops.Weight {
	module := "output"
	if b.decoder.TiedOutput {
		module = "token_embd"
	}
	return b.weights.matrix(module, allRows(b.config.Vocabulary), b.config.Hidden)
}
