package exec

import (
	"context"
	"slices"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/memory"
	"github.com/sluice/sluice/streams"
)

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

	list

	sources []*checker // of the layers that have run
	loans   []*loan    // of their trainable sources
	routes  []route    // for the recorder
	atEnd   []func(ok bool)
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

// note remembers that l has run, so that End checks its source, or returns it if it is trainable.
func (r *Run) note(l *Layer) {
	r.takeLoan(l)
	if l.checked != nil && !slices.Contains(r.sources, l.checked) {
		r.sources = append(r.sources, l.checked)
	}
}
