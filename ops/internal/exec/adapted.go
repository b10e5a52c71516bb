package exec

import (
	"slices"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/memory"
	"github.com/sluice/sluice/moe"
)

// ffnAdapters are optional, each of them.
type ffnAdapters struct{ gate, up, down *adapter }

func (a ffnAdapters) present() bool { return a != ffnAdapters{} }

// AdaptLayer returns a second layer with the weights of l, and adapters on them.
func AdaptLayer(r *Run, l *Layer, a moe.LayerAdapters) *Layer {
	if l.trained != nil || len(l.allAdapters()) > 0 {
		r.Fail(errors.New("a layer that is trainable, or has adapters already, can take none"))
		return nil
	}
	adapted := *l
	adapted.adapters = adaptFFN(r, "the routed experts'", a.Routed, &l.ffn, l.Routing.Experts)
	adapted.router.adapter = loadAdapter(r, "the router", a.Router, 1, l.router)
	var s shared
	if l.shared != nil {
		s, adapted.shared = *l.shared, &s
	}
	s.adapters = adaptFFN(r, "the shared expert's", a.Shared, &s.ffn, 1)
	s.gate.adapter = loadAdapter(r, "the gate on the shared expert", a.SharedGate, 1, s.gate)
	return &adapted
}

func adaptFFN(r *Run, whose string, a moe.FFNAdapters, ffn *kernel.FFN, experts int) ffnAdapters {
	load := func(matrix string, a moe.Adapter, p kernel.Projection) *adapter {
		if a.View.Heads > 0 {
			r.Fail(errors.Errorf("%s %s matrix has no heads, but its adapter does", whose, matrix))
		}
		w, _ := p.At(0)
		return loadAdapter(r, whose+" "+matrix+" matrix", a, experts, Weight{Matrix: w, exact: r.core.cfg.Exact})
	}
	return ffnAdapters{load("gate", a.Gate, ffn.Gate), load("up", a.Up, ffn.Up), load("down", a.Down, ffn.Down)}
}

func (l *Layer) allAdapters() []*adapter {
	all := []*adapter{l.adapters.gate, l.adapters.up, l.adapters.down, l.router.adapter}
	if s := l.shared; s != nil {
		all = append(all, s.adapters.gate, s.adapters.up, s.adapters.down, s.gate.adapter)
	}
	return slices.DeleteFunc(all, func(a *adapter) bool { return a == nil })
}

// Learns reports whether a backward pass through the layer adds to any gradient of its own.
func (l *Layer) Learns() bool {
	return l.trained != nil || slices.ContainsFunc(l.allAdapters(), (*adapter).learns)
}

// NeedsHost reports whether only a [Queue] can take the layer, because its routed experts have adapters.
func (l *Layer) NeedsHost() bool { return l.adapters.present() }

// serveAdapted is serve for experts that have adapters, which come between their products.
func (p *pass) serveAdapted(q *Queue) {
	if !p.begin(q.Run) {
		return
	}
	l, batches := p.layer, newBatcher(p)
	p.waves(q.Run, func(placed []memory.Placed) {
		for _, decode := range []bool{false, true} {
			ofKind := func(expert int) (first, n int) {
				key := sortKey(expert, decode)
				return int(p.starts[key]), int(p.starts[key+1] - p.starts[key])
			}
			batches.each(q, placed, ofKind, func(b batch) {
				x, y := q.floats(b.rows*l.Hidden), q.floats(b.rows*l.Hidden)
				q.Push(&kernel.Gather{X: p.x, Index: b.pairs, Out: x, Rows: b.rows, Width: l.Hidden, Divisor: l.Routing.TopK})
				l.network(q, b, l.exact).forward(q, x, y, Uniform(b.rows, decode))
				q.Push(&kernel.Scatter{X: y, Index: b.pairs, Out: p.results, Rows: b.rows, Width: l.Hidden})
			})
		}
	}, nil)
}
