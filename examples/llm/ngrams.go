package llm

import (
	"cmp"
	"context"
	"math"
	"sync"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/moe/checkpoint"
	"github.com/sluice/sluice/ops"
)

// recallNGrams adds to each stream what the layer's table holds for the last few tokens, as far as it suits
// that stream. Most layers have no table.
func (b block) recallNGrams(x node) node {
	table := b.nGrams[b.index]
	if table == nil {
		return x
	}
	width, hidden, all := len(table.Heads)*table.RowWidth, b.config.Hidden, b.streamValues()
	rows := b.op(func() (node, error) { return b.feedNGrams(x.Graph(), table) })
	keys := b.streamNorm("ple_norm_key", b.linear("ple_key", rows, all, width), 1)
	values := b.linear("ple_value", rows, hidden, width)
	queries := b.streamNorm("ple_norm_query", x, float32(1/math.Sqrt(float64(hidden))))
	recalled := b.op(func() (node, error) { return b.residual().Recall(queries, keys, values) })

	conv := ops.ConvConfig{Weight: b.vector("ple_conv1d.weight", all, table.Taps), Dilation: len(table.Multipliers)}
	b.keeps((table.Taps - 1) * conv.Dilation * all)
	normed := b.streamNorm("ple_norm_conv", recalled, 1)
	return b.add(x, b.add(recalled, b.op(func() (node, error) { return ops.CausalConv(normed, b.sequences, conv) })))
}

func (b *builder) feedNGrams(g *gorgonia.ExprGraph, table *checkpoint.NGrams) (node, error) {
	feed, err := ops.NewFeed(g, tensor.Float32, 1, len(table.Heads)*table.RowWidth)
	if err != nil {
		return nil, err
	}
	b.nGramFeeds = append(b.nGramFeeds, &nGramFeed{table: table, feed: feed})
	return ops.Upload(feed.Node(), b.rt)
}

// An nGramFeed reads the rows of a table that a step needs, straight from the checkpoint's files.
type nGramFeed struct {
	table *checkpoint.NGrams
	feed  *ops.Feed

	// These are kept from one step to the next, for their memory.
	rows  []int
	input *tensor.Dense
}

// set readies the feed for the entries that have no error.
func (f *nGramFeed) set(ctx context.Context, entries []Entry) error {
	f.rows = f.rows[:0]
	for _, e := range entries {
		for i := 0; i < len(e.IDs) && e.Err == nil; i++ {
			f.hash(e.Sequence.ids, e.IDs[:i+1])
		}
	}
	heads, width := len(f.table.Heads), f.table.RowWidth
	if f.input == nil || f.input.Size() != len(f.rows)*width {
		f.input = tensor.New(tensor.WithShape(len(f.rows)/heads, heads*width), tensor.Of(tensor.Float32))
	}
	f.feed.Set(f.input)
	return f.read(ctx, f.input.Float32s())
}

// hash appends each head's row for the last of some ids, which follow a past.
func (f *nGramFeed) hash(past, ids []int) {
	t := f.table
	id, perLength := ids[len(ids)-1], len(t.Heads)/(len(t.Multipliers)-1)
	hash := id * t.Multipliers[0]
	for back := 1; back < len(t.Multipliers); back++ {
		switch at := len(ids) - 1 - back; {
		case back > 1 && id == t.End, len(past)+at < 0:
			id = t.End
		case at < 0:
			id = past[len(past)+at]
		default:
			id = ids[at]
		}
		hash ^= id * t.Multipliers[back]
		for _, head := range t.Heads[(back-1)*perLength:][:perLength] {
			f.rows = append(f.rows, head.First+(hash%head.Rows+head.Rows)%head.Rows)
		}
	}
}

// read has many reads in flight, as each may wait for the disk.
func (f *nGramFeed) read(ctx context.Context, dst []float32) error {
	var errs [16]error
	var readers sync.WaitGroup
	for reader := range min(len(errs), len(f.rows)) {
		readers.Go(func() {
			for i := reader; i < len(f.rows) && errs[reader] == nil; i += len(errs) {
				errs[reader] = cmp.Or(ctx.Err(), f.table.ReadRow(dst[i*f.table.RowWidth:], f.rows[i]))
			}
		})
	}
	readers.Wait()
	return cmp.Or(errs[:]...)
}
