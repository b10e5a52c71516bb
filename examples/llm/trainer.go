package llm

import (
	"cmp"
	"context"

	"github.com/pkg/errors"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/ops"
)

// An Example is a sequence to learn from.
type Example struct {
	IDs []int
	// Counted says for each id whether predicting it counts in the loss. Nil counts all. Nothing
	// predicts the first.
	Counted []bool
}

func (e Example) counts(i int) bool { return i > 0 && (e.Counted == nil || e.Counted[i]) }

// Targets returns how many of the example's tokens count.
func (e Example) Targets() (n int) {
	for i := range e.IDs {
		if e.counts(i) {
			n++
		}
	}
	return n
}

// rows returns how many tokens the model has to read, to predict the last that counts.
func (e Example) rows() int {
	n := len(e.IDs) - 1
	for n > 0 && !e.counts(n) {
		n--
	}
	return max(n, 0)
}

// A Trainer takes examples through a model, whose adapters learn from them if they are those of a
// train.Store. It is for one goroutine at a time.
type Trainer struct {
	model  *Model
	graphs map[bool]*lossGraph // by whether they learn
}

// NewTrainer returns a trainer. See [Options].TrainTokens for its memory.
func (m *Model) NewTrainer() (*Trainer, error) {
	if err := m.checkTrainable(); err != nil {
		return nil, err
	}
	return &Trainer{m, map[bool]*lossGraph{}}, nil
}

// Loss returns the mean cross-entropy of the examples' tokens that count. No example sees another.
// Progress, if it is not nil, is told how far the work has come.
func (t *Trainer) Loss(ctx context.Context, examples []Example, progress func(done, total int)) (float64, error) {
	return t.run(ctx, false, examples, progress)
}

// Backward is Loss, and also adds its gradient to the adapters'. After an error, have their store Discard.
func (t *Trainer) Backward(ctx context.Context, examples []Example, progress func(done, total int)) (float64, error) {
	return t.run(ctx, true, examples, progress)
}

func (t *Trainer) run(ctx context.Context, learn bool, examples []Example, progress func(done, total int)) (loss float64, err error) {
	targets, rows := 0, 0
	for i, e := range examples {
		if e.Counted != nil && len(e.Counted) != len(e.IDs) || len(e.IDs) > t.model.Context() {
			return 0, errors.Errorf("example %d has %d ids and %d marks, and the model's context is %d", i, len(e.IDs), len(e.Counted), t.model.Context())
		}
		targets, rows = targets+e.Targets(), rows+e.rows()
	}
	if targets == 0 {
		return 0, errors.New("no token of the examples counts")
	}
	g, done := t.graphs[learn], 0
	if g == nil {
		if g, err = newLossGraph(t.model, learn); err != nil {
			return 0, err
		}
		t.graphs[learn] = g
	}
	mostExamples := max(packedBytes/t.model.exampleBytes(), 1)
	defer g.machine.OnProgress(nil)
	for len(examples) > 0 {
		taken, n := g.set(examples[:min(len(examples), mostExamples)], t.model.ChunkTokens())
		if examples = examples[taken:]; n == 0 {
			continue
		}
		if progress != nil {
			g.machine.OnProgress(func(op, ops int) { progress(done+n*op/ops, rows) })
		}
		if err := cmp.Or(gorgonia.Let(g.weight, 1/float32(targets)), g.machine.Run(ctx)); err != nil {
			return 0, err
		}
		loss, done = loss+float64(g.sum.Data().(float32)), done+n
	}
	return loss / float64(targets), nil
}

// Close releases the trainer's graphs.
func (t *Trainer) Close() (err error) {
	for _, g := range t.graphs {
		err = cmp.Or(err, g.machine.Close())
	}
	return err
}

// A lossGraph is the model from whole sequences to their loss, and perhaps back.
type lossGraph struct {
	machine      *ops.Machine
	ids, targets *ops.Feed
	packing      *ops.Packing
	weight       node // of each token's loss, in the gradient
	sum          gorgonia.Value
}

func newLossGraph(m *Model, learn bool) (*lossGraph, error) {
	nodes, g := gorgonia.NewGraph(), &lossGraph{packing: m.rt.NewPacking()}
	g.weight = gorgonia.NewScalar(nodes, tensor.Float32, gorgonia.WithName("weight"))
	b := &builder{Model: m, sequences: g.packing}
	if g.ids, b.err = ops.NewFeed(nodes, tensor.Int, 2); b.err == nil {
		g.targets, b.err = ops.NewFeed(nodes, tensor.Int, 2)
	}
	if b.err != nil {
		return nil, b.err
	}
	x := b.final(b.hidden(g.ids.Node(), b.recomputed))
	head := b.head()
	sum := b.op(func() (node, error) { return ops.CrossEntropy(x, g.targets.Node(), head, m.decoder.LogitCap) })
	cost := b.op(func() (node, error) {
		gorgonia.Read(sum, &g.sum)
		return gorgonia.Mul(sum, g.weight)
	})
	if learn && b.err == nil {
		_, b.err = ops.Grad(cost)
	}
	if b.err == nil {
		g.machine, b.err = ops.NewMachine(nodes)
	}
	return g, b.err
}

// recomputed is a layer whose values the backward pass makes again.
func (b *builder) recomputed(layer block, x node) node {
	return b.op(func() (node, error) {
		return ops.Recompute(x, func(x node) (node, error) {
			y := b.layer(layer, x)
			return y, b.err
		})
	})
}

// set feeds the graph as many of the examples as have so many rows together, or else the first alone.
func (g *lossGraph) set(examples []Example, most int) (taken, rows int) {
	var ids, targets, lengths []int
	for _, e := range examples {
		n := e.rows()
		if len(ids) > 0 && len(ids)+n > most {
			break
		}
		if taken++; n > 0 {
			ids, lengths = append(ids, e.IDs[:n]...), append(lengths, n)
		}
		for i := 1; i <= n; i++ {
			if targets = append(targets, ops.NoTarget); e.counts(i) {
				targets[len(targets)-1] = e.IDs[i]
			}
		}
	}
	if len(ids) > 0 {
		g.ids.Set(tensor.New(tensor.WithShape(len(ids)), tensor.WithBacking(ids)))
		g.targets.Set(tensor.New(tensor.WithShape(len(ids)), tensor.WithBacking(targets)))
		g.packing.Set(lengths...)
	}
	return taken, len(ids)
}
