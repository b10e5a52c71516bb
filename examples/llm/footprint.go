package llm

import (
	"math/bits"
	"slices"

	"github.com/sluice/sluice/moe/checkpoint"
	"github.com/sluice/sluice/ops"
)

// A footprint is what the memory of a model's runs depends on, beside its weights. Blocks add to it.
type footprint struct {
	attentions []cacheShape
	state      int // the values of recurrent state that a sequence has
	mostState  int // and the most that one block has of them
	widest     int // the most values that a token has at one place within a layer
}

// A cacheShape is what one attention keeps.
type cacheShape struct {
	window     int // how many positions it sees, if not all
	width      int // the values of a position
	groupWidth int // and those of a group of the index's size
	index      checkpoint.Index
}

func (f *footprint) caches(c cacheShape) { f.attentions = append(f.attentions, c) }
func (f *footprint) keeps(state int)     { f.state, f.mostState = f.state+state, max(f.mostState, state) }
func (f *footprint) needs(width int)     { f.widest = max(f.widest, width) }

// A KVSize tells what a model's sequences keep on a device.
type KVSize struct{ model *Model }

// MeasureKV returns the KVSize of a checkpoint on a runtime. It loads and reserves nothing.
func MeasureKV(rt *ops.Runtime, ckpt *checkpoint.Checkpoint) (KVSize, error) {
	b, err := walk(ckpt, nil)
	if err != nil {
		return KVSize{}, err
	}
	b.rt = rt
	return KVSize{b.Model}, nil
}

// Bytes returns the most that a sequence of so many tokens keeps.
func (k KVSize) Bytes(tokens int) int { return k.model.kvBytes(tokens) }

// Forgets reports whether the model has recurrent state or a window, and so needs [Sequence.Snapshot].
func (k KVSize) Forgets() bool {
	f := k.model.surveyed
	return f.state > 0 || slices.ContainsFunc(f.attentions, func(c cacheShape) bool { return c.window > 0 })
}

// kvBytes returns what a sequence of so many tokens keeps.
func (m *Model) kvBytes(tokens int) int {
	f := m.surveyed
	n := 3 * 4 * f.state // before a run, after it, and in the snapshot
	chunk := m.ChunkTokens()
	for _, c := range f.attentions {
		held := tokens
		if c.window > 0 { // a chunk, and with spare pages the windows before it and in the snapshot
			held = min(held, chunk+2*(c.window+256))
		}
		n += m.rt.KVBytes(held, c.width/2) + ops.IndexBytes(held, c.index.HeadDim, c.index.GroupSize)
		n += m.rt.GroupBytes(held, c.groupWidth, c.index.GroupSize)
	}
	return n
}

// scratchBytes returns the most that a run of so many tokens holds at once: a few values as wide as
// the residual stream, a few as wide as queries, keys and values, and a layer's logits and expert
// results, whose buffers are rounded up to powers of two.
func (m *Model) scratchBytes(tokens int) int {
	values := 6*max(m.decoder.Streams.Count, 1)*m.config.Hidden + 3*m.surveyed.widest
	buffer := func(width int) int { return 1 << bits.Len(uint(max(4*tokens*width-1, 0))) }
	buffers := 0
	for _, l := range m.layers {
		buffers = max(buffers, buffer(l.Experts)+buffer(l.Router.TopK*l.Hidden))
	}
	return 4*tokens*values + buffers
}

// packedBytes bounds the room that the examples of one run take beside that for their tokens.
const packedBytes = 128 << 20

// exampleBytes returns that room for one example: in the block that needs most, its state or a page that is not full.
func (m *Model) exampleBytes() int {
	n := max(4*m.surveyed.mostState, 1)
	for _, c := range m.surveyed.attentions {
		n = max(n, m.rt.KVBytes(1, c.width/2))
	}
	return n
}

// trainingBytes returns the most that a backward pass over so many tokens holds at once: the input of every
// layer, one layer's values and their gradients, its examples, and the logits of a [ops.CrossEntropy].
func (m *Model) trainingBytes(tokens int) int {
	return 4*tokens*m.config.Hidden*len(m.layers) + 3*m.scratchBytes(tokens) +
		min(tokens*m.exampleBytes(), packedBytes) + min(8*tokens*m.Vocabulary(), 64<<20)
}
