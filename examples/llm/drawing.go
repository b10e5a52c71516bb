package llm

import (
	"strconv"

	"gorgonia.org/gorgonia"

	"github.com/sluice/sluice/ops"
)

// A node is a (tokens, width) value on the device.
type node = *gorgonia.Node

// A drawing is one walk through a model. It keeps the first error, so that families read as
// formulas. Without a cache it is the survey, in which every node is nil.
type drawing struct {
	*Model
	cache      *ops.KVCache
	attentions int
	err        error
}

// op makes a node, unless this is the survey or an earlier one failed.
func (d *drawing) op(build func() (node, error)) (y node) {
	if d.cache != nil && d.err == nil {
		y, d.err = build()
	}
	return y
}

// draw returns the logits, on the host, for the last rows() of the ids.
func (d *drawing) draw(ids node, rows func() int) node {
	b := block{drawing: d}
	x := b.scale(b.embed(ids), d.decoder.EmbeddingScale)
	for i := range d.layers {
		x = d.layer(block{d, i, "blk." + strconv.Itoa(i) + "."}, x)
	}
	x = b.norm("output_norm", d.op(func() (node, error) { return ops.Tail(x, rows) }))
	head := "output"
	if d.decoder.TiedOutput {
		head = "token_embd"
	}
	// Scaling commutes with a head that has no bias, and its input is far the narrower.
	logits := b.linear(head, b.scale(x, d.decoder.LogitScale), d.config.Vocabulary, d.config.Hidden)
	return d.op(func() (node, error) { return ops.DownloadInPlace(logits) })
}
