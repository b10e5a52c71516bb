package exec

import (
	"slices"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/internal/sys/spin"
	"github.com/sluice/sluice/memory"
)

const (
	// bulkTokens is the length from which an input counts as a prompt, whose experts pass through
	// the cache without displacing those that decoding uses.
	bulkTokens = 16
	// pollTime is how long the host spins on a router's answer before it blocks. Spinning sees the
	// answer a few microseconds sooner, in every layer of every token.
	pollTime = 2 * time.Millisecond
	// unposted stands where a kernel has yet to store a value for the host. No id has these bits, and
	// of floats only a NaN, for which the host would wait out pollTime.
	unposted = -1
)

// A Choice says how a step's tokens choose experts: by Logits, by IDs and Weights, or if it is
// zero, by the layer's own router.
type Choice struct {
	Logits  device.Ptr // (tokens, experts)
	IDs     []int32    // (tokens, top-k), all valid
	Weights device.Ptr // (tokens, top-k)
}

// A step is one pass of some tokens through a layer's routed experts, forward or backward.
type step struct {
	run    *Run
	layer  *Layer
	x      device.Ptr
	tokens int

	followers int // see list

	logits, weights device.Ptr
	ids, order      device.Pinned // the expert of each pair, and room to sort the pairs by it
	routed          bool          // ids is complete
	sharing         bool          // the CPU may compute experts
	hostX           device.Pinned // room for a copy of x, for the CPU

	experts []int      // those that were chosen, in ascending order
	starts  []int32    // expert e's pairs are pairs[starts[e]:starts[e+1]]
	pairs   device.Ptr // sorted by expert
	results device.Ptr // a row for each pair
}

// route lists the kernels that choose each token's experts, and returns the step that awaits them.
func (r *Run) route(l *Layer, x device.Ptr, tokens int, c Choice) *step {
	r.note(l)
	n := tokens * l.Routing.TopK
	s := &step{run: r, layer: l, x: x, tokens: tokens, logits: c.Logits, weights: c.Weights}
	input := 0
	if r.shares(tokens) {
		input = 4 * l.Hidden
	}
	staged := r.stage(aligned(8*n) + input)
	if r.err != nil {
		return s
	}
	cut := func(at, n int) device.Pinned {
		return device.Pinned{Bytes: staged.Bytes[at:][:n], Ptr: staged.Ptr.Add(at)}
	}
	s.ids, s.order, s.hostX = cut(0, 4*n), cut(4*n, 4*n), cut(aligned(8*n), input)
	if c.IDs != nil {
		copy(Values[int32](s.ids.Bytes), c.IDs)
		s.routed = true
		return s
	}
	clearPosts(s.ids.Bytes)
	if s.logits == 0 {
		s.logits = r.project(l.router, x, tokens)
	}
	s.weights = r.floats(n)
	r.Push(&kernel.Route{
		Routing: l.Routing, Logits: s.logits, SelectionBias: l.selectionBias,
		IDs: s.ids.Ptr, Weights: s.weights, Tokens: tokens,
	})
	return s
}

// await returns the pairs' experts, once the kernels that route listed have been sent and have run.
func (s *step) await() []int32 {
	if !s.routed {
		s.awaitPosts(s.ids.Bytes)
	}
	if s.run.err != nil {
		return nil
	}
	return Values[int32](s.ids.Bytes)
}

// clearPosts readies pinned memory for values that a kernel will post to it.
func clearPosts(pinned []byte) {
	posts := Values[int32](pinned)
	for i := range posts {
		posts[i] = unposted
	}
}

// awaitPosts returns once they are all there.
func (s *step) awaitPosts(pinned []byte) {
	r := s.run
	if r.err == nil && (r.core.info.Kind == device.CPU || s.tokens >= bulkTokens || !poll(pinned, pollTime)) {
		r.Fail(r.stream.Sync())
	}
}

// ready reports that await would not wait. The CPU's kernels are Go code, whose stores only a Sync
// lets the host read.
func (s *step) ready() bool {
	return s.routed || s.run.core.info.Kind != device.CPU && poll(s.ids.Bytes, 0)
}

func poll(pinned []byte, limit time.Duration) bool {
	posts := Values[int32](pinned)
	return spin.Until(limit, func() bool {
		for len(posts) > 0 && atomic.LoadInt32(&posts[0]) != unposted {
			posts = posts[1:]
		}
		return len(posts) == 0
	})
}

// sort groups the pairs by expert, keeping their order within each group.
func (s *step) sort(ids []int32) {
	s.starts = make([]int32, s.layer.Routing.Experts+2)
	for _, e := range ids {
		s.starts[e+2]++
	}
	for e := range s.layer.Routing.Experts {
		if s.starts[e+2] > 0 {
			s.experts = append(s.experts, e)
		}
		s.starts[e+2] += s.starts[e+1]
	}
	order := Values[int32](s.order.Bytes)
	for pair, e := range ids {
		order[s.starts[e+1]] = int32(pair)
		s.starts[e+1]++
	}
	r := s.run
	if s.pairs = r.floats(len(ids)); r.err == nil {
		r.Fail(r.stream.Copy(s.pairs, s.order.Ptr, len(s.order.Bytes)))
	}
}

// groups returns the kernel's view of experts that are in place.
func (s *step) groups(placed []memory.Placed) []kernel.Group {
	groups := make([]kernel.Group, 0, len(placed))
	for _, p := range placed {
		if s.starts != nil {
			first, end := int(s.starts[p.Expert]), int(s.starts[p.Expert+1])
			groups = append(groups, kernel.Group{Slot: p.Addr, First: first, Count: end - first})
			continue
		}
		for pair, e := range Values[int32](s.ids.Bytes) { // unsorted: each pair is its own group
			if int(e) == p.Expert {
				groups = append(groups, kernel.Group{Slot: p.Addr, First: pair, Count: 1})
			}
		}
	}
	return groups
}

// waves brings the step's experts to the device, as many at a time as the cache can hold, and calls
// compute to launch the work of each set. Hits compute while misses travel.
//
// It calls then, if that is not nil, before it gives up the last wave.
func (s *step) waves(compute func([]memory.Placed), then func()) {
	r := s.run
	if r.err != nil {
		return
	}
	cache, err := r.core.experts.open(r.ctx, s.layer)
	if !r.ok(err) {
		return
	}
	defer r.core.experts.mu.RUnlock()

	req := memory.Request{Layer: s.layer.index, Experts: slices.Clone(s.experts), Bulk: s.tokens >= bulkTokens, Divertible: s.sharing}
	for ; len(req.Experts) > 0 && r.err == nil; req.Wave++ {
		lease, err := cache.Acquire(r.ctx, req)
		if !r.ok(err) {
			return
		}
		req.Experts = without(without(req.Experts, lease.Hits()), lease.Misses())
		if len(req.Experts) > 0 {
			s.serve(lease, compute, nil)
		} else {
			s.serve(lease, compute, then)
		}
	}
	// A prompt that needed nearly all of this layer will need nearly all of the next.
	if r.err == nil && req.Bulk && 10*len(s.experts) >= 9*s.layer.Routing.Experts && s.results != 0 {
		cache.Prefetch(s.layer.index + 1)
	}
}

func (s *step) serve(lease *memory.Lease, compute func([]memory.Placed), then func()) {
	r := s.run
	defer func() { r.Fail(lease.Release(r.stream)) }()
	if hits := lease.Hits(); len(hits) > 0 {
		compute(hits)
	}
	var imports []kernel.Op
	if s.sharing {
		imports = s.divert(lease)
	}
	if misses := lease.Misses(); len(misses) > 0 && r.err == nil && r.ok(lease.Await(r.ctx, r.stream)) {
		compute(misses)
	}
	if r.launch(imports...); then != nil {
		then()
	}
}

func without(experts []int, placed []memory.Placed) []int {
	return slices.DeleteFunc(experts, func(e int) bool {
		return slices.ContainsFunc(placed, func(p memory.Placed) bool { return p.Expert == e })
	})
}
