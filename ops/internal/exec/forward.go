package exec

import (
	"slices"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/memory"
)

// MoE computes a layer's output for x.
//
// It does not wait for the router: see [list].
func (r *Run) MoE(l *Layer, x, out device.Ptr, tokens int, c Choice) {
	combine := &kernel.Combine{Out: out, Tokens: tokens, TopK: l.Routing.TopK, Width: l.Hidden}
	if l.Routing.Experts == 0 {
		r.runShared(l.shared, x, combine)
		r.Push(combine)
		return
	}
	s := r.route(l, x, tokens, c)
	if s.sharing = r.shares(tokens); s.sharing {
		s.exportInput()
	}
	r.runShared(l.shared, x, combine)
	r.pushStep(s)
	s.results = r.floats(tokens * l.Routing.TopK * l.Hidden)
	combine.Results, combine.Weights = s.results, s.weights
	r.Push(combine)
}

// runShared lists the shared expert, if there is one, and tells combine where its results are.
func (r *Run) runShared(s *shared, x device.Ptr, combine *kernel.Combine) {
	if s == nil {
		return
	}
	tokens := combine.Tokens
	combine.Shared = r.floats(tokens * combine.Width)
	r.Push(&kernel.Experts{
		FFN: &s.ffn, Groups: []kernel.Group{{Slot: s.slot, Count: tokens}},
		X: x, Out: combine.Shared, Tokens: tokens, TopK: 1, Exact: r.core.cfg.Exact,
	})
	if s.gate.Data != 0 {
		combine.SharedGate = r.project(s.gate, x, tokens)
	}
}

// finish runs a pending step's experts. For a few tokens it also calls list before it releases
// them, which takes an event that would hold up the list; a prompt releases first, so that the link
// can refill those slots at once.
func (s *step) finish(list func()) {
	r, l := s.run, s.layer
	ids := s.await()
	if r.err != nil {
		return
	}
	if s.tokens > 1 {
		s.sort(ids)
	} else {
		s.experts = distinct(ids)
	}
	if s.tokens >= bulkTokens {
		list = nil
	}
	if r.core.cfg.Recorder != nil {
		r.routes = append(r.routes, route{layer: l, ids: slices.Clone(ids)})
	}
	s.waves(func(placed []memory.Placed) {
		r.launch(&kernel.Experts{
			FFN: &l.ffn, Groups: s.groups(placed), Pairs: s.pairs,
			X: s.x, Out: s.results, Tokens: s.tokens, TopK: l.Routing.TopK, Exact: r.core.cfg.Exact,
		})
	}, list)
}

func distinct(ids []int32) []int {
	experts := make([]int, len(ids))
	for i, e := range ids {
		experts[i] = int(e)
	}
	slices.Sort(experts)
	return slices.Compact(experts)
}

// Choose returns the experts that the layer's rule picks from logits, top-k for each token.
func (r *Run) Choose(l *Layer, logits device.Ptr, tokens int) []int32 {
	s := r.route(l, 0, tokens, Choice{Logits: logits})
	r.send()
	return slices.Clone(s.await())
}
