package exec

import (
	"slices"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/memory"
)

const (
	leastBatchRows    = 64
	batchAdapterBytes = 32 << 20 // unless one expert's are more
)

// A batch is some experts that are on the device, and that go through each of their products together. Its
// values have a row for each of their pairs, an expert's after another's.
//
// That is the way of backward passes, and of adapted experts, which [kernel.Experts] cannot serve.
type batch struct {
	experts []int
	groups  []kernel.Group // nil for a shared expert, whose rows are the tokens
	pairs   device.Ptr     // of the rows
	rows    int
}

// lone is the experts of a batch that has only one.
var lone = []int{0}

// A batcher cuts the experts of a pass into batches.
type batcher struct {
	order         []int32
	rows, experts int // the most in a batch
}

// newBatcher must follow the pass's sorting at once, before an upload can overwrite the order.
func newBatcher(p *pass) batcher {
	a := p.layer.adapters
	b := batcher{
		order:   slices.Clone(Values[int32](p.order.Bytes)),
		rows:    min(max(p.rows.Len(), leastBatchRows), p.pairCount()),
		experts: max(batchAdapterBytes/max(a.gate.bytes()+a.up.bytes()+a.down.bytes(), 1), 1),
	}
	for _, e := range p.experts { // a caller may choose one expert twice for a token
		_, n := p.pairsOf(e)
		b.rows = max(b.rows, n)
	}
	return b
}

// each launches what f lists for each batch of the placed experts, and takes back the scratch memory that f took.
// pairsOf says which of their pairs take part.
func (c batcher) each(q *Queue, placed []memory.Placed, pairsOf func(expert int) (first, n int), f func(batch)) {
	for len(placed) > 0 && q.err == nil {
		var b batch
		var pairs []int32
		for ; len(placed) > 0 && len(b.experts) < c.experts; placed = placed[1:] {
			first, n := pairsOf(placed[0].Expert)
			if b.rows+n > c.rows {
				break
			}
			if n > 0 {
				b.experts, b.groups = append(b.experts, placed[0].Expert), append(b.groups, kernel.Group{Slot: placed[0].Addr, First: b.rows, Count: n})
				b.rows, pairs = b.rows+n, append(pairs, c.order[first:first+n]...)
			}
		}
		if b.rows > 0 {
			q.briefly(func() {
				b.pairs = q.ints(pairs)
				f(b)
			})
		}
	}
}

// A network is the weights of a batch's experts.
type network struct {
	*kernel.FFN
	gate, up, down Weight
}

// newNetwork uploads the adapters that are not resident. The slot is the first expert's.
func newNetwork(l List, ffn *kernel.FFN, adapters ffnAdapters, slot device.Ptr, b batch, exact bool) network {
	weight := func(p kernel.Projection, a *adapter) Weight {
		w := Weight{exact: exact, groups: b.groups}
		if w.Matrix, w.Bias = p.At(slot); a != nil {
			w.change = a.place(l, b.experts, b.groups)
		}
		return w
	}
	return network{ffn, weight(ffn.Gate, adapters.gate), weight(ffn.Up, adapters.up), weight(ffn.Down, adapters.down)}
}

func (l *Layer) network(q *Queue, b batch, exact bool) network {
	return newNetwork(q, &l.ffn, l.adapters, b.groups[0].Slot, b, exact)
}

func (s *shared) network(l List, exact bool) network {
	return newNetwork(l, &s.ffn, s.adapters, s.slot, batch{experts: lone}, exact)
}

// expand lists the values on either side of the activation, and returns that operation.
func (e network) expand(l List, x, gate, up, hidden device.Ptr, rows Rows) *kernel.Activate {
	act := &kernel.Activate{Activation: e.Activation, Gate: up, Out: hidden, N: rows.Len() * e.Up.Rows}
	if Linear(l, e.up, x, up, rows); e.Gated {
		act.Gate, act.Up = gate, up
		Linear(l, e.gate, x, gate, rows)
	}
	l.Push(act)
	return act
}

func (e network) forward(l List, x, out device.Ptr, rows Rows) {
	n := rows.Len() * e.Up.Rows
	act := e.expand(l, x, l.floats(n), l.floats(n), l.floats(n), rows)
	Linear(l, e.down, act.Out, out, rows)
}
