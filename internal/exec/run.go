package exec

import (
	"context"
	"slices"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/memory"
	"github.com/sluice/sluice/streams"
)

// flushBytes is how much a run may allocate before it launches its list. Memory that the list
// refers to cannot be reused, so a long list of large values would hoard it.
const flushBytes = 4 << 20

// A Run is one goroutine's work on one stream, from [Core.Begin] to [Run.End].
//
// Its first error sticks: later calls do nothing and return zero values, so callers check Err once,
// after a sequence of them. The addresses that it hands out are good until the next Flush or Settle.
type Run struct {
	core    *Core
	ctx     context.Context
	hints   streams.Hints
	stream  device.Stream
	scratch *memory.WorkspacePool
	*desk
	err error

	ops       []kernel.Op     // the list
	pending   *step           // a MoE step whose experts must run ahead of the list
	used      []memory.Handle // held in place for the list
	borrowed  []memory.Workspace
	allocated int     // bytes, of those
	settled   holding // how much of those the operations before the present one took

	sources []*checker // of the layers that have run
	loans   []*loan    // of their trainable sources
	routes  []route    // for the recorder
	atEnd   []func(ok bool)
}

// A holding measures a first part of what a run holds for its list.
type holding struct{ used, borrowed, allocated int }

func (r *Run) held() holding { return holding{len(r.used), len(r.borrowed), r.allocated} }

// Begin starts a run, which the caller must End.
func (c *Core) Begin(ctx context.Context, hints streams.Hints) (*Run, error) {
	if err := c.enter(); err != nil {
		return nil, err
	}
	stream, err := c.acquire(hints)
	if err != nil {
		c.active.Done()
		return nil, err
	}
	r := &Run{core: c, ctx: ctx, hints: hints, stream: stream, scratch: c.workspace(stream)}
	if r.takeDesk(); r.err != nil {
		return nil, r.End()
	}
	return r, nil
}

// End waits for the run's work, gives back what it held, and returns its error.
func (r *Run) End() error {
	r.Flush()
	// Even a failed run waits, and insists: queued work may be using what is about to be reused.
	if err := r.stream.Sync(); err != nil {
		r.Fail(err)
		_ = r.stream.Sync() // if this fails too, the device is lost and runs nothing more
	}
	r.checkSources()
	if r.err == nil {
		r.Fail(r.core.cfg.Recorder.add(r.routes))
	}
	for _, f := range r.atEnd {
		f(r.err == nil)
	}
	r.returnDesk()
	r.core.park(r.hints, r.stream)
	r.core.active.Done()
	return r.err
}

// AtEnd has End call f, once it is known whether the run succeeded.
func (r *Run) AtEnd(f func(ok bool)) { r.atEnd = append(r.atEnd, f) }

// Err returns the run's first error.
func (r *Run) Err() error { return r.err }

// Fail makes err the run's error, unless it has one.
func (r *Run) Fail(err error) {
	if r.err == nil {
		r.err = err
	}
}

func (r *Run) ok(err error) bool {
	r.Fail(err)
	return r.err == nil
}

// Push appends op to the list.
func (r *Run) Push(op kernel.Op) { r.ops = append(r.ops, op) }

// Settle marks the end of an operation, where no addresses are in the caller's hands. It notices
// cancellation, and flushes if the list has grown heavy.
func (r *Run) Settle() {
	r.Fail(r.ctx.Err())
	if r.settled = r.held(); r.allocated > flushBytes {
		r.Flush()
	}
}

// Flush launches the list, and lets go of the memory that it refers to.
func (r *Run) Flush() {
	r.send()
	r.letGo(r.held())
}

// letGo ends the hold on memory that only launched work refers to.
func (r *Run) letGo(h holding) {
	for _, handle := range r.used[:h.used] {
		r.core.heap.Done(handle)
	}
	for _, w := range r.borrowed[:h.borrowed] {
		r.scratch.Put(w)
	}
	r.used, r.borrowed = slices.Delete(r.used, 0, h.used), slices.Delete(r.borrowed, 0, h.borrowed)
	r.allocated, r.settled = r.allocated-h.allocated, holding{}
}

// send launches the list, but keeps its addresses good.
func (r *Run) send() {
	list := func() {
		r.launch(r.ops...)
		clear(r.ops)
		r.ops = r.ops[:0]
	}
	if s := r.pending; s != nil {
		r.pending = nil
		s.finish(list)
	}
	list()
}

// launch queues ops on the stream, ahead of the list.
func (r *Run) launch(ops ...kernel.Op) {
	if r.err != nil || len(ops) == 0 {
		return
	}
	ws := kernel.Workspace{Counters: r.counters}
	if n := r.core.backend.Scratch(ops); n > 0 {
		w := r.borrow(n)
		if r.err != nil {
			return
		}
		defer r.scratch.Put(w)
		ws.Scratch = w.Ptr()
	}
	var err error
	if r.launches, err = r.core.backend.Lower(r.launches[:0], ops, ws); r.ok(err) {
		r.Fail(r.stream.Launch(r.launches...))
	}
}

// floats returns scratch memory for n float32 or int32 values.
func (r *Run) floats(n int) device.Ptr {
	if r.err != nil || n == 0 {
		return 0
	}
	w := r.borrow(4 * n)
	if r.err != nil {
		return 0
	}
	r.borrowed = append(r.borrowed, w)
	r.allocated += 4 * n
	return w.Ptr()
}

func (r *Run) borrow(n int) memory.Workspace {
	w, err := r.scratch.Get(n)
	r.Fail(errors.Wrap(err, "scratch memory"))
	return w
}

// note remembers that l has run, so that End checks its source, or returns it if it is trainable.
func (r *Run) note(l *Layer) {
	r.takeLoan(l)
	if l.checked != nil && !slices.Contains(r.sources, l.checked) {
		r.sources = append(r.sources, l.checked)
	}
}
