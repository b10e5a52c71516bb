package exec

import (
	"slices"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/memory"
)

const (
	// flushBytes is how much a run may hold before it launches its list. Memory that the list refers
	// to cannot be reused, so a long list of large values would hoard it.
	flushBytes = 4 << 20
	// stepsAhead is how many MoE steps of a few tokens the list may hold.
	stepsAhead = 8
)

// A list is the work that a run has yet to launch, and the memory that it holds for that work.
//
// MoE steps cut it into stretches. A step cannot run until the host knows its routing, and the stretch
// after it, which ends with the next step's router, cannot run until the step has. Rather than wait
// for a router, the host goes on listing. So the time that it has to spare while misses travel pays
// for the layers that have none, where it would otherwise keep the device waiting.
type list struct {
	ops     []kernel.Op
	pending []*step // each knows how many of ops come between it and the next

	used      []memory.Handle // held in place
	borrowed  []memory.Workspace
	allocated int       // bytes, ever
	released  holding   // what is no longer in used and borrowed
	settled   holding   // what the operations before the present one took
	marks     []holding // settled, as it was at each of the latest steps
}

// A holding counts what a run has taken, up to some point.
type holding struct{ used, borrowed, allocated int }

func (l *list) taken() holding {
	return holding{l.released.used + len(l.used), l.released.borrowed + len(l.borrowed), l.allocated}
}

// Push appends op to the list.
func (r *Run) Push(op kernel.Op) {
	if r.ops = append(r.ops, op); len(r.pending) > 0 {
		r.pending[len(r.pending)-1].followers++
	}
}

// pushStep appends a step whose router has been listed.
func (r *Run) pushStep(s *step) {
	if len(r.pending) == 0 {
		r.send()
	}
	r.pending, r.marks = append(r.pending, s), append(r.marks, r.settled)
	depth := 1
	if s.tokens < bulkTokens && !r.core.info.Integrated {
		depth = stepsAhead
	}
	for len(r.pending) > depth {
		r.sendStep()
	}
	// Letting go by depth, and not as steps happen to end, keeps timing out of the memory's use.
	r.marks = slices.Delete(r.marks, 0, max(len(r.marks)-depth, 0))
	r.letGo(r.marks[0])
}

// Settle marks the end of an operation, where no addresses are in the caller's hands. It notices
// cancellation, launches what has become ready, and flushes if the list has grown heavy.
func (r *Run) Settle() {
	r.Fail(r.ctx.Err())
	for len(r.pending) > 1 && r.pending[0].ready() {
		r.sendStep()
	}
	if r.settled = r.taken(); r.allocated-r.released.allocated > flushBytes {
		r.Flush()
	}
}

// Flush launches the list, and lets go of the memory that it refers to.
func (r *Run) Flush() {
	r.send()
	r.settled, r.marks = r.taken(), r.marks[:0]
	r.letGo(r.settled)
}

// letGo ends the hold on all that was taken up to h, to which only launched work may refer.
func (r *Run) letGo(h holding) {
	used, borrowed := h.used-r.released.used, h.borrowed-r.released.borrowed
	for _, handle := range r.used[:used] {
		r.core.heap.Done(handle)
	}
	for _, w := range r.borrowed[:borrowed] {
		r.scratch.Put(w)
	}
	r.used, r.borrowed, r.released = slices.Delete(r.used, 0, used), slices.Delete(r.borrowed, 0, borrowed), h
}

// send launches the list, but keeps its addresses good.
func (r *Run) send() {
	for len(r.pending) > 0 {
		r.sendStep()
	}
	r.sendOps(len(r.ops))
}

// sendStep launches the first step, once it is routed, and the stretch that follows it.
func (r *Run) sendStep() {
	s := r.pending[0]
	r.pending = slices.Delete(r.pending, 0, 1)
	follow := func() {
		r.sendOps(s.followers)
		s.followers = 0
	}
	s.finish(follow)
	follow()
}

func (r *Run) sendOps(n int) {
	r.launch(r.ops[:n]...)
	r.ops = slices.Delete(r.ops, 0, n)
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
