package exec

import (
	"slices"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/memory"
	"github.com/sluice/sluice/moe"
)

// An adapter comes between an expert's products, so adapted experts do without the kernels that fuse those.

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
	adapted.router.adapter = loadAdapter(r, "the router", a.Router, 1, l.router.Rows, l.router.Cols)
	var s shared
	if l.shared != nil {
		s, adapted.shared = *l.shared, &s
	}
	s.adapters = adaptFFN(r, "the shared expert's", a.Shared, &s.ffn, 1)
	s.gate.adapter = loadAdapter(r, "the gate on the shared expert", a.SharedGate, 1, s.gate.Rows, s.gate.Cols)
	return &adapted
}

func adaptFFN(r *Run, whose string, a moe.FFNAdapters, ffn *kernel.FFN, experts int) ffnAdapters {
	load := func(matrix string, a moe.Adapter, p kernel.Projection) *adapter {
		if a.View.Heads > 0 {
			r.Fail(errors.Errorf("%s %s matrix has no heads, but its adapter does", whose, matrix))
		}
		return loadAdapter(r, whose+" "+matrix+" matrix", a, experts, p.Rows, p.Cols)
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

// An expert is one network on the device, as separate weights.
type expert struct {
	*kernel.FFN
	gate, up, down Weight
}

func newExpert(ffn *kernel.FFN, adapters ffnAdapters, e memory.Placed, exact bool) expert {
	weight := func(p kernel.Projection, a *adapter) Weight {
		w, bias := p.At(e.Addr)
		return Weight{Matrix: w, Bias: bias, exact: exact, adapter: a, expert: e.Expert}
	}
	return expert{ffn, weight(ffn.Gate, adapters.gate), weight(ffn.Up, adapters.up), weight(ffn.Down, adapters.down)}
}

// expand lists the values on either side of the activation, and returns that operation.
func (e expert) expand(l List, x, gate, up, hidden device.Ptr, rows Rows) *kernel.Activate {
	act := &kernel.Activate{Activation: e.Activation, Gate: up, Out: hidden, N: rows.Len() * e.Up.Rows}
	if Linear(l, e.up, x, up, rows); e.Gated {
		act.Gate, act.Up = gate, up
		Linear(l, e.gate, x, gate, rows)
	}
	l.Push(act)
	return act
}

func (e expert) forward(l List, x, out device.Ptr, rows Rows) {
	n := rows.Len() * e.Up.Rows
	act := e.expand(l, x, l.floats(n), l.floats(n), l.floats(n), rows)
	Linear(l, e.down, act.Out, out, rows)
}

// serveAdapted is serve for experts that have adapters.
func (p *pass) serveAdapted(q *Queue) {
	if p.pairs == 0 {
		p.pairs = q.floats(p.pairCount())
	}
	if !p.begin(q.Run) {
		return
	}
	l := p.layer
	p.waves(q.Run, func(placed []memory.Placed) {
		for _, e := range placed {
			for _, decode := range []bool{false, true} {
				key := sortKey(e.Expert, decode)
				index, n := p.pairs.Add(4*int(p.starts[key])), int(p.starts[key+1]-p.starts[key])
				if n == 0 {
					continue
				}
				q.briefly(func() {
					x, y := q.floats(n*l.Hidden), q.floats(n*l.Hidden)
					q.Push(&kernel.Gather{X: p.x, Index: index, Out: x, Rows: n, Width: l.Hidden, Divisor: l.Routing.TopK})
					newExpert(&l.ffn, l.adapters, e, l.exact).forward(q, x, y, Uniform(n, decode))
					q.Push(&kernel.Scatter{X: y, Index: index, Out: p.results, Rows: n, Width: l.Hidden})
				})
			}
		}
	}, nil)
}
