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

// A Run is one goroutine's work on one stream, from [Core.Begin] to [Run.End].
//
// Its first error sticks: later calls do nothing and return zero values, so callers check Err once,
// after a sequence of them.
type Run struct {
	core    *Core
	ctx     context.Context
	hints   streams.Hints
	stream  device.Stream
	scratch *memory.WorkspacePool
	*resources
	err error
}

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
	res, err := c.resources.take(stream, hints.Owner)
	if err != nil {
		c.park(hints, stream)
		c.active.Done()
		return nil, err
	}
	return &Run{core: c, ctx: ctx, hints: hints, stream: stream, scratch: c.workspace(stream), resources: res}, nil
}

// End waits for the run's work, gives back what it held, and returns its error.
func (r *Run) End() error {
	r.drain()
	r.checkSources()
	if r.err == nil {
		r.Fail(r.core.cfg.Recorder.add(r.routes))
	}
	for _, h := range r.held {
		r.core.heap.Done(h)
	}
	for _, f := range r.atEnd {
		f(r.err == nil)
	}
	r.core.resources.put(r.resources)
	r.core.park(r.hints, r.stream)
	r.core.active.Done()
	return r.err
}

// drain waits for the stream even if the run has failed, and insists: queued work may be using what
// is about to be reused.
func (r *Run) drain() {
	if err := r.stream.Sync(); err != nil {
		r.Fail(err)
		_ = r.stream.Sync() // if this fails too, the device is lost and runs nothing more
	}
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

// note remembers that l has run, so that End checks its source, or returns it if it is trainable.
func (r *Run) note(l *Layer) {
	r.hold(l.trained)
	for _, a := range [...]*adapter{l.adapters.gate, l.adapters.up, l.adapters.down} {
		if a != nil {
			r.hold(a.trained) // now, since a run that has leased experts must not wait
		}
	}
	if l.checked != nil && !slices.Contains(r.sources, l.checked) {
		r.sources = append(r.sources, l.checked)
	}
}

// launch queues ops on the stream.
func (r *Run) launch(ops ...kernel.Op) {
	if r.err != nil || len(ops) == 0 {
		return
	}
	scratch := r.borrow(r.core.backend.Scratch(ops))
	if r.err != nil {
		return
	}
	defer r.scratch.Put(scratch)
	var err error
	if r.launches, err = r.core.backend.Lower(r.launches[:0], ops, kernel.Workspace{Scratch: scratch.Ptr(), Counters: r.counters}); r.ok(err) {
		r.Fail(r.stream.Launch(r.launches...))
	}
}

func (r *Run) borrow(n int) memory.Workspace {
	w, err := r.scratch.Get(n)
	r.Fail(errors.Wrap(err, "scratch memory"))
	return w
}
