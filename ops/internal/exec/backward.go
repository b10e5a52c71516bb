package exec

import (
	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/memory"
)

// Gradients says where [MoEBack] puts its results.
type Gradients struct {
	X device.Ptr
	// Choice receives the gradient of the Choice's Logits or Weights, if it has either.
	Choice device.Ptr
}

// MoEBack propagates grad, the gradient of a layer's output, to its inputs, and to its experts if
// they are trainable. It recomputes them a batch at a time, so its memory does not depend on how many
// there are.
func MoEBack(r *Queue, l *Layer, x, grad device.Ptr, rows Rows, c Choice, out Gradients) {
	tokens := rows.Len()
	combine := &kernel.Combine{Out: out.X, Tokens: tokens, TopK: l.Routing.TopK, Width: l.Hidden}
	if l.shared != nil {
		combine.Shared = sharedBack(r, l.shared, x, grad, rows)
	}
	if l.Routing.Experts == 0 {
		r.Push(combine)
		return
	}

	pairs := tokens * l.Routing.TopK
	s := newPass(r, l, x, rows, c)
	r.beginBackward(l.trained)
	b := backward{run: r, ffn: &l.ffn, topK: l.Routing.TopK, x: x, grad: grad, weights: s.weights}
	b.xGrads, b.weightGrads = r.floats(pairs*l.Hidden), out.Choice
	if c.IDs == nil {
		b.weightGrads = r.floats(pairs)
	}
	ids := r.floats(pairs) // uploads reuse the staging memory that they are in
	r.Copy(ids, s.ids.Ptr, 4*pairs)
	b.routed(s)
	combine.Results = b.xGrads
	r.Push(combine)
	if c.IDs != nil {
		return
	}

	logitGrads := out.Choice
	if c.Logits == 0 {
		logitGrads = r.floats(tokens * l.Routing.Experts)
	}
	r.Push(&kernel.RouteBack{
		Routing: l.Routing, Logits: s.logits, ExpertScales: l.expertScales, IDs: ids, Grad: b.weightGrads, Out: logitGrads, Tokens: tokens,
	})
	if c.Logits == 0 {
		LinearBack(r, l.router, x, logitGrads, out.X, tokens, true)
	}
}

// routed takes the experts that a pass chose through the backward pass.
func (b *backward) routed(s *pass) {
	r, l := b.run, s.layer
	chosen := s.awaitIDs(r.Run)
	if r.err != nil {
		return
	}
	s.sort(r.Run, chosen)
	batches := newBatcher(s)
	b.allocate(batches.rows)
	var t *trainer
	if l.trained != nil {
		t = newTrainer(r, s)
	}
	s.waves(r.Run, func(placed []memory.Placed) {
		batches.each(r, placed, s.pairsOf, func(some batch) {
			b.pass(l.network(r, some, r.recomputesExactly()), some.pairs, some.rows)
			for i := 0; t != nil && i < len(some.groups); i++ {
				t.expert(b, some.experts[i], Range{First: some.groups[i].First, Count: some.groups[i].Count})
			}
		})
	}, nil)
}

// recomputesExactly reports whether a backward pass recomputes experts without rounding. A GPU rounds to 16 bits,
// which a gradient can bear, but the CPU would round to 8.
func (r *Run) recomputesExactly() bool { return r.core.cfg.Exact || r.core.info.Kind == device.CPU }

// sharedBack returns the shared expert's part of the input's gradient.
func sharedBack(r *Queue, s *shared, x, grad device.Ptr, rows Rows) device.Ptr {
	tokens := rows.Len()
	b := backward{run: r, ffn: &s.ffn, topK: 1, x: x, grad: grad}
	b.allocate(tokens)
	e := s.network(r, r.recomputesExactly())
	if s.gate.Data == 0 {
		b.pass(e, 0, tokens)
		return b.dx
	}
	sigmoid := kernel.Activation{Function: kernel.Sigmoid}
	logits, logitGrads := project(r, s.gate, x, rows), r.floats(tokens)
	b.weights = r.floats(tokens)
	r.Push(&kernel.Activate{Activation: sigmoid, Gate: logits, Out: b.weights, N: tokens})
	b.pass(e, 0, tokens)
	r.Push(&kernel.ActivateBack{Activation: sigmoid, Gate: logits, Grad: b.dWeight, GateGrad: logitGrads, N: tokens})
	LinearBack(r, s.gate, x, logitGrads, b.dx, tokens, true)
	return b.dx
}

// backward takes one batch after another through a backward pass.
type backward struct {
	run  *Queue
	ffn  *kernel.FFN
	topK int

	x, grad             device.Ptr // a row for each token
	weights             device.Ptr // for each pair; optional: ones
	xGrads, weightGrads device.Ptr // the results, for each pair

	// The current batch's values and gradients, a row for each of its pairs.
	in, gate, up, hidden, y, unweighted  device.Ptr
	dx, dGate, dUp, dHidden, dy, dWeight device.Ptr
}

// allocate makes room for a batch with the given number of pairs.
func (b *backward) allocate(pairs int) {
	for _, p := range []*device.Ptr{&b.in, &b.y, &b.unweighted, &b.dx, &b.dy} {
		*p = b.run.floats(pairs * b.ffn.Up.Cols)
	}
	for _, p := range []*device.Ptr{&b.gate, &b.up, &b.hidden, &b.dGate, &b.dUp, &b.dHidden} {
		*p = b.run.floats(pairs * b.ffn.Up.Rows)
	}
	b.dWeight = b.run.floats(pairs)
}

// pass lists the pass through e, for the n pairs listed at index. Without an index it takes all pairs
// in order, and leaves the results in dx and dWeight.
func (b *backward) pass(e network, index device.Ptr, n int) {
	r, width, rows := b.run, b.ffn.Up.Cols, Uniform(n, false)
	gather := func(x, factors, out device.Ptr) {
		r.Push(&kernel.Gather{X: x, Index: index, Factors: factors, Out: out, Rows: n, Width: width, Divisor: b.topK})
	}

	gather(b.x, 0, b.in)
	act := e.expand(r, b.in, b.gate, b.up, b.hidden, rows)
	if b.weights != 0 {
		Linear(r, e.down, b.hidden, b.y, rows)
		gather(b.grad, 0, b.unweighted)
		r.Push(&kernel.RowDot{A: b.y, B: b.unweighted, Out: b.dWeight, Rows: n, Width: width})
	}

	gather(b.grad, b.weights, b.dy)
	LinearBack(r, e.down, b.hidden, b.dy, b.dHidden, n, false)
	back := &kernel.ActivateBack{Activation: act.Activation, Gate: act.Gate, Up: act.Up, Grad: b.dHidden, GateGrad: b.dUp, N: act.N}
	if e.Gated {
		back.GateGrad, back.UpGrad = b.dGate, b.dUp
	}
	r.Push(back)
	if LinearBack(r, e.up, b.in, b.dUp, b.dx, n, false); e.Gated {
		LinearBack(r, e.gate, b.in, b.dGate, b.dx, n, true)
	}
	if index != 0 {
		r.Push(&kernel.Scatter{X: b.dx, Index: index, Out: b.xGrads, Rows: n, Width: width})
		r.Push(&kernel.Scatter{X: b.dWeight, Index: index, Out: b.weightGrads, Rows: n, Width: 1})
	}
}
