package llm

import (
	"context"
	"sync"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/ops"
)

// A graph is the model as Gorgonia's nodes. It serves any sequences, one step at a time.
type graph struct {
	machine *ops.Machine
	feed    *ops.Feed
	nGrams  []*nGramFeed
	batch   *ops.Batch
	best    *ops.TopK
	logits  node
	fetched int // how many rows of logits the next run is to bring to the host

	// These are kept from one step to the next, for their memory.
	ids   []int
	input *tensor.Dense
	spans []ops.Span
}

func newGraph(m *Model) (_ *graph, err error) {
	nodes, g := gorgonia.NewGraph(), &graph{batch: m.rt.NewBatch()}
	if g.feed, err = ops.NewFeed(nodes, tensor.Int, 1); err != nil {
		return nil, err
	}
	b := &builder{Model: m, sequences: g.batch}
	logits := b.logits(g.feed.Node(), g.batch)
	fetched := b.op(func() (node, error) { return ops.Tail(logits, func() int { return g.fetched }) })
	if g.logits = b.op(func() (node, error) { return ops.DownloadInPlace(fetched) }); b.err != nil {
		return nil, b.err
	}
	g.nGrams = b.nGramFeeds
	if g.best, err = ops.NewTopK(logits); err != nil {
		return nil, err
	}
	g.machine, err = ops.NewMachine(nodes)
	return g, err
}

// run takes the entries that have no error through the model, and gives them their results.
func (g *graph) run(ctx context.Context, entries []Entry, progress func(done, total int)) error {
	g.set(entries)
	for _, f := range g.nGrams {
		if err := f.set(ctx, entries); err != nil {
			return err
		}
	}
	g.machine.OnProgress(progress)
	defer g.machine.OnProgress(nil)
	if err := g.machine.Run(ctx); err != nil {
		return err
	}
	row := 0
	for i := range entries {
		if e := &entries[i]; e.Err == nil {
			e.Sequence.ids = append(e.Sequence.ids, e.IDs...)
			g.answer(e, row)
			row += e.rows()
		}
	}
	return nil
}

func (g *graph) set(entries []Entry) {
	g.ids, g.spans = g.ids[:0], g.spans[:0]
	rows, best, whole := 0, 0, false
	for _, e := range entries {
		if e.Err != nil {
			continue
		}
		g.ids = append(g.ids, e.IDs...)
		g.spans = append(g.spans, ops.Span{Cache: e.Sequence.cache, Rows: len(e.IDs), Prompt: e.Prompt, Output: e.output})
		rows, best, whole = rows+e.rows(), max(best, e.Best), whole || e.Best == 0
	}
	if g.input == nil || g.input.Size() != len(g.ids) {
		g.input = tensor.New(tensor.WithShape(len(g.ids)), tensor.Of(tensor.Int))
	}
	copy(g.input.Ints(), g.ids)
	g.feed.Set(g.input)
	g.batch.Set(g.spans...)
	g.best.Set(best)
	if g.fetched = 0; whole {
		g.fetched = rows
	}
}

// answer copies an entry's results, which start at a row of the outputs, to its sequence's memory.
func (g *graph) answer(e *Entry, row int) {
	s, n := e.Sequence, e.rows()
	switch vocabulary := s.model.Vocabulary(); {
	case n == 0:
	case e.Best > 0:
		s.best = append(s.best[:0], g.best.Row(row)[:min(e.Best, vocabulary)]...)
		e.Candidates = s.best
	default:
		rows := g.logits.Value().(*tensor.Dense).Float32s()[row*vocabulary:][:n*vocabulary]
		s.logits = append(s.logits[:0], rows[(n-1)*vocabulary:]...)
		if e.Logits = s.logits; e.allLogits != nil {
			e.Err = e.allLogits(rows)
		}
	}
}

// A graphPool holds as many graphs as there have been steps at once. The last to be put back is the
// first to be taken, as its plans are the likeliest to serve.
type graphPool struct {
	mu   sync.Mutex
	idle []*graph
}

func (p *graphPool) take(m *Model) (*graph, error) {
	p.mu.Lock()
	last := len(p.idle) - 1
	if last < 0 {
		p.mu.Unlock()
		return newGraph(m)
	}
	defer p.mu.Unlock()
	g := p.idle[last]
	p.idle = p.idle[:last]
	return g, nil
}

func (p *graphPool) put(g *graph) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.idle = append(p.idle, g)
}
