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
	// bulkTokens is the length from which a prompt's experts pass through the cache without displacing
	// those that decoding uses.
	bulkTokens = 16
	// pollTime is how long the host spins on what a kernel is to post before it asks the device.
	// Spinning sees it a few microseconds sooner.
	pollTime = 2 * time.Millisecond
	// unposted stands where a kernel has yet to store a value for the host.
	unposted = -1
)

// A Choice says how a layer's tokens choose experts: by Logits, by IDs and Weights, or if it is zero,
// by the layer's own router. Only a [Queue] takes IDs.
type Choice struct {
	Logits  device.Ptr // (tokens, experts)
	IDs     []int32    // (tokens, top-k), all valid
	Weights device.Ptr // (tokens, top-k)
}

// A pass takes some rows through a layer's routed experts, forward or backward. This file has the way
// that always works: the host waits for the routing, and leases the experts from the cache.
type pass struct {
	layer *Layer
	rows  Rows
	x     device.Ptr

	logits, weights device.Ptr
	route           *kernel.Route // nil if the caller chose
	ids, order      device.Pinned // the expert of each pair, and room to sort the pairs by it
	pairs           device.Ptr    // sorted by expert, and then prompt before decoded; zero for one row
	results         device.Ptr    // a row for each pair

	// These are kept from one run of a plan to the next, for their memory.
	experts, wanted []int   // those that were chosen, in ascending order; and those not yet served
	starts          []int32 // of the pairs of each expert and kind
	groups          []kernel.Group
	ops             []kernel.Experts
}

// newPass lists the kernels that choose each token's experts, and returns the pass that awaits them.
// Its ids may be in the staging memory, so nothing is to be uploaded until they are sorted.
func newPass(l List, layer *Layer, x device.Ptr, rows Rows, c Choice) *pass {
	p := &pass{layer: layer, rows: rows, x: x, logits: c.Logits, weights: c.Weights}
	if rows.Len() > 1 {
		p.pairs = l.floats(p.pairCount())
	}
	if p.logits == 0 && c.IDs == nil {
		p.logits = project(l, layer.router, x, rows)
	}
	if l.stageIDs(p); c.IDs != nil {
		copy(p.ids.Bytes, Bytes(c.IDs))
		return p
	}
	p.weights = l.floats(p.pairCount())
	p.route = &kernel.Route{
		Routing: layer.Routing, Logits: p.logits, SelectionBias: layer.selectionBias, ExpertScales: layer.expertScales,
		IDs: p.ids.Ptr, Weights: p.weights, Tokens: rows.Len(),
	}
	l.Push(p.route)
	return p
}

func (p *pass) pairCount() int   { return p.rows.Len() * p.layer.Routing.TopK }
func (p *pass) pinnedBytes() int { return 2 * 4 * p.pairCount() }
func (p *pass) bulk() bool       { return p.rows.Prompt() >= bulkTokens }

func (p *pass) usePinned(mem device.Pinned) {
	n := 4 * p.pairCount()
	p.ids, p.order = cut(mem, 0, n), cut(mem, n, n)
}

// clearIDs readies the memory that a kernel will post the ids to.
func (p *pass) clearIDs() {
	posts := Values[int32](p.ids.Bytes)
	for i := range posts {
		posts[i] = unposted
	}
}

// posted reports whether the ids arrive within a time.
func (p *pass) posted(limit time.Duration) bool {
	posts := Values[int32](p.ids.Bytes)
	return spin.Until(limit, func() bool {
		for len(posts) > 0 && atomic.LoadInt32(&posts[0]) != unposted {
			posts = posts[1:]
		}
		return len(posts) == 0
	})
}

// awaitIDs returns the pairs' experts, once the router has been launched and has run. The CPU's router
// is Go code, whose stores only a Sync lets the host read.
func (p *pass) awaitIDs(r *Run) []int32 {
	if r.err == nil && p.route != nil && (r.core.info.Kind == device.CPU || p.bulk() || !p.posted(pollTime)) {
		r.Fail(r.stream.Sync())
	}
	if r.err != nil {
		return nil
	}
	return Values[int32](p.ids.Bytes)
}

// serve runs the pass's experts. Unless it is a long prompt, it calls then, if that is not nil, before
// it releases the last of them, which takes an event that would hold up what then launches. A prompt
// releases first, so that PCIe can refill those slots at once.
func (p *pass) serve(r *Run, then func()) {
	if !p.begin(r) {
		return
	}
	p.groups, p.ops = p.groups[:0], p.ops[:0]
	p.waves(r, func(placed []memory.Placed) {
		p.launch(r, placed, false)
		p.launch(r, placed, true)
	}, then)
}

// begin records and sorts the pairs of a forward pass, and reports whether it can go on.
func (p *pass) begin(r *Run) bool {
	ids := p.awaitIDs(r)
	if r.err != nil {
		return false
	}
	if r.core.cfg.Recorder != nil {
		r.routes = append(r.routes, route{layer: p.layer, ids: slices.Clone(ids)})
	}
	p.sort(r, ids)
	return true
}

// launch runs some experts on their pairs of one kind.
func (p *pass) launch(r *Run, placed []memory.Placed, decode bool) {
	first := len(p.groups)
	for _, e := range placed {
		p.groups = p.appendGroups(p.groups, e, decode)
	}
	if len(p.groups) == first {
		return
	}
	l := p.layer
	p.ops = append(p.ops, kernel.Experts{
		FFN: &l.ffn, Groups: p.groups[first:], Pairs: p.pairs, X: p.x, Out: p.results,
		Tokens: p.rows.Len(), TopK: l.Routing.TopK, Exact: l.exact, Decode: decode,
	})
	r.launch(&p.ops[len(p.ops)-1])
}

func (p *pass) appendGroups(groups []kernel.Group, e memory.Placed, decode bool) []kernel.Group {
	key := sortKey(e.Expert, decode)
	first, end := int(p.starts[key]), int(p.starts[key+1])
	if p.pairs != 0 && end > first {
		return append(groups, kernel.Group{Slot: e.Addr, First: first, Count: end - first})
	}
	for _, pair := range Values[int32](p.order.Bytes)[first:end] { // one row spares the device the order
		groups = append(groups, kernel.Group{Slot: e.Addr, First: int(pair), Count: 1})
	}
	return groups
}

func sortKey(expert int, decode bool) int {
	if decode {
		return 2*expert + 1
	}
	return 2 * expert
}

// pairsOf returns where an expert's pairs of both kinds start, and how many there are.
func (p *pass) pairsOf(expert int) (first, n int) {
	return int(p.starts[2*expert]), int(p.starts[2*expert+2] - p.starts[2*expert])
}

// sort groups the pairs by expert and kind, keeping their order within each group.
func (p *pass) sort(r *Run, ids []int32) {
	topK, keys := p.layer.Routing.TopK, 2*p.layer.Routing.Experts
	eachPair := func(f func(pair, key int)) {
		for _, rows := range p.rows {
			for pair := rows.First * topK; pair < (rows.First+rows.Count)*topK; pair++ {
				f(pair, sortKey(int(ids[pair]), rows.Decode))
			}
		}
	}
	p.experts, p.starts = p.experts[:0], append(p.starts[:0], make([]int32, keys+2)...)
	eachPair(func(_, key int) { p.starts[key+2]++ })
	for key := range keys {
		if key%2 == 0 && p.starts[key+2]+p.starts[key+3] > 0 {
			p.experts = append(p.experts, key/2)
		}
		p.starts[key+2] += p.starts[key+1]
	}
	order := Values[int32](p.order.Bytes)
	eachPair(func(pair, key int) {
		order[p.starts[key+1]] = int32(pair)
		p.starts[key+1]++
	})
	if p.pairs != 0 {
		r.Transfer(p.pairs, p.order.Ptr, len(p.order.Bytes))
	}
}

// waves brings the pass's experts to the device, as many at a time as the cache can hold, and calls
// compute to launch the work of each set. Hits compute while misses travel.
func (p *pass) waves(r *Run, compute func([]memory.Placed), then func()) {
	if r.err != nil {
		return
	}
	cache, err := r.core.experts.open(r.ctx, p.layer)
	if !r.ok(err) {
		return
	}
	defer r.core.experts.mu.RUnlock()

	p.wanted = append(p.wanted[:0], p.experts...)
	req := memory.Request{Layer: p.layer.index, Experts: p.wanted, Bulk: p.bulk()}
	for ; len(req.Experts) > 0 && r.err == nil; req.Wave++ {
		lease, err := cache.Acquire(r.ctx, req)
		if !r.ok(err) {
			return
		}
		if req.Experts = without(without(req.Experts, lease.Hits()), lease.Misses()); len(req.Experts) > 0 || req.Bulk {
			wave(r, lease, compute, nil)
		} else {
			wave(r, lease, compute, then)
		}
	}
	// A prompt that needed nearly all of this layer will need nearly all of the next.
	if r.err == nil && req.Bulk && 10*len(p.experts) >= 9*p.layer.Routing.Experts {
		next := p.layer.index + 1
		if p.results == 0 { // a backward pass
			next = p.layer.index - 1
		}
		cache.Prefetch(next)
	}
}

func wave(r *Run, lease *memory.Lease, compute func([]memory.Placed), then func()) {
	defer func() { r.Fail(lease.Release(r.stream)) }()
	if hits := lease.Hits(); len(hits) > 0 {
		compute(hits)
	}
	if misses := lease.Misses(); len(misses) > 0 && r.err == nil && r.ok(lease.Await(r.ctx, r.stream)) {
		compute(misses)
	}
	if then != nil {
		then()
	}
}

func without(experts []int, placed []memory.Placed) []int {
	return slices.DeleteFunc(experts, func(e int) bool {
		return slices.ContainsFunc(placed, func(p memory.Placed) bool { return p.Expert == e })
	})
}
