package exec

import (
	"cmp"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
)

// A plan is the work of a graph for one class of inputs, with every address fixed. A run writes the
// inputs, and replays it in one of two ways:
//
//   - whole, as one graph of launches, if the device can find and fetch its experts itself;
//   - in stretches, with the host serving each layer's experts between two of them.
type plan struct {
	ops       []kernel.Op
	passes    []plannedPass
	workspace kernel.Workspace
	decodes   bool // it may be replayed whole

	inputs    []input
	uploads   device.Pinned // the inputs on their way
	uploadsTo device.Ptr
	outputs   []output
	mailbox   mailbox

	// These are made when first needed.
	stretches [][]device.Kernel
	whole     device.Graph
	wholeFor  *directory // whose tables whole reads
	launched  device.Event
}

type plannedPass struct {
	*pass
	after     int        // so many operations
	deviceIDs device.Ptr // where the router leaves its ids if the host is not waiting for them
}

type input struct {
	staged []byte
	at     device.Ptr
	get    func(*Run, device.Ptr) []byte
}

type output struct {
	at     device.Ptr
	staged device.Pinned
	room   func() []byte
}

// Replay does the work that list describes. It calls list only if the run's owner has no plan for the
// key, which must therefore tell apart whatever list would describe differently.
func Replay(r *Run, key []byte, list func(List)) {
	p := r.plans.find(r.hints.Owner, key)
	if p == nil {
		if p = r.plans.add(r, key, list); r.err != nil {
			return
		}
	}
	for _, in := range p.inputs {
		copy(in.staged, in.get(r, in.at))
	}
	r.Transfer(p.uploadsTo, p.uploads.Ptr, len(p.uploads.Bytes))
	for _, routed := range p.passes {
		r.note(routed.layer)
	}
	if r.err == nil && (!p.decodes || !p.replayWhole(r)) {
		p.replayStretches(r)
	}
	if r.Fail(r.ctx.Err()); r.err != nil {
		return
	}
	for _, out := range p.outputs {
		copy(out.room(), out.staged.Bytes)
	}
}

// fetchOutputs queues the copies that end a replay.
func (p *plan) fetchOutputs(r *Run) {
	for _, out := range p.outputs {
		r.Transfer(out.staged.Ptr, out.at, len(out.staged.Bytes))
	}
}

func (p *plan) replayStretches(r *Run) {
	if p.stretches == nil && !r.ok(p.lowerStretches(r.core.backend)) {
		return
	}
	for _, routed := range p.passes {
		routed.clearIDs()
	}
	launched := 0
	launchNext := func() {
		if r.err == nil {
			r.Fail(r.stream.Launch(p.stretches[launched]...))
		}
		launched++
	}
	launchNext()
	for i, routed := range p.passes {
		if routed.serve(r, launchNext); launched == i+1 {
			launchNext()
		}
	}
	p.fetchOutputs(r)
	r.sync()
}

func (p *plan) lowerStretches(backend kernel.Backend) error {
	stretches, first := make([][]device.Kernel, len(p.passes)+1), 0
	for i := range stretches {
		end := len(p.ops)
		if i < len(p.passes) {
			end = p.passes[i].after
		}
		var err error
		if stretches[i], err = backend.Lower(nil, p.ops[first:end], p.workspace); err != nil {
			return err
		}
		first = end
	}
	p.stretches = stretches
	return nil
}

// replayWhole reports whether it could, or else has failed the run.
func (p *plan) replayWhole(r *Run) bool {
	if len(p.passes) == 0 {
		return p.launchWhole(r, nil)
	}
	last := p.passes[0].layer
	for _, routed := range p.passes {
		if routed.layer.index > last.index {
			last = routed.layer
		}
	}
	e := &r.core.experts
	if _, err := e.open(r.ctx, last); !r.ok(err) {
		return true
	}
	defer e.mu.RUnlock()
	return e.directory.replay(r, p)
}

// launchWhole is replayWhole where no expert can miss.
func (p *plan) launchWhole(r *Run, d *directory) bool {
	if !p.capture(r, d) {
		return r.err != nil
	}
	r.Fail(p.whole.Launch(r.stream))
	p.fetchOutputs(r)
	r.drain()
	return true
}

// capture makes the graph that reads a directory's tables, and reports whether there is one.
func (p *plan) capture(r *Run, d *directory) bool {
	if p.whole != nil && p.wholeFor == d {
		return true
	}
	kernels, err := r.core.backend.Lower(nil, p.wholeOps(d), p.workspace)
	if errors.Is(err, kernel.ErrNoKernel) { // the experts are too wide
		p.decodes = false
		return false
	}
	if !r.ok(cmp.Or(err, p.close())) {
		return false
	}
	if p.launched, err = r.core.dev.NewEvent(); r.ok(err) {
		if p.whole, err = device.Capture(r.stream, kernels); r.ok(err) {
			p.wholeFor = d
		}
	}
	return r.err == nil
}

// wholeOps returns the plan's operations, with the passes among them.
func (p *plan) wholeOps(d *directory) (ops []kernel.Op) {
	first := 0
	for i, routed := range p.passes {
		for _, op := range p.ops[first:routed.after] {
			if op == kernel.Op(routed.route) {
				route := *routed.route
				route.IDs, op = routed.deviceIDs, &route
			}
			ops = append(ops, op)
		}
		experts := routed.cached(d.slotsOf(routed.layer))
		if !d.resident.Load() {
			experts.Misses = d.misses(routed.pass)
			if d.shares(routed.layer) {
				experts.Misses.Host = p.mailbox.share(i, d.split(), d.usedOf(routed.layer))
			}
		}
		ops, first = append(ops, experts), routed.after
	}
	return append(ops, p.ops[first:]...)
}

func (p plannedPass) cached(slots device.Ptr) *kernel.CachedExperts {
	l := p.layer
	return &kernel.CachedExperts{
		FFN: &l.ffn, IDs: p.deviceIDs, Slots: slots, X: p.x, Out: p.results,
		Tokens: p.rows.Len(), TopK: l.Routing.TopK, Exact: l.exact,
	}
}

// close releases what the plan has of the device, apart from its memory.
func (p *plan) close() (err error) {
	if p.whole != nil {
		err = p.whole.Close()
	}
	if p.launched != nil {
		err = cmp.Or(err, p.launched.Close())
	}
	p.whole, p.wholeFor, p.launched = nil, nil, nil
	return err
}
