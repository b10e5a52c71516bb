package exec

import (
	"slices"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/memory"
)

// flushBytes is how much a queue may hold before it launches its operations. Memory that they refer to
// cannot be reused, so a long list of large values would hoard it.
const flushBytes = 4 << 20

// A Queue is the [List] of one run. It launches operations a stretch at a time, so that a backend can
// fuse them, and takes their memory from the heap.
type Queue struct {
	*Run
	ops []kernel.Op

	used     []memory.Handle // held in place for ops
	borrowed []memory.Workspace
	taken    int // bytes, since the last flush

	back *readback // optional
}

// NewQueue returns a queue for r. Its End stands in for that of r.
func NewQueue(r *Run) *Queue { return &Queue{Run: r} }

// End launches what is left, and ends the run.
func (q *Queue) End() error {
	q.Flush()
	q.closeReadback()
	return q.Run.End()
}

// Alloc implements [List].
func (q *Queue) Alloc(n int) *Buffer {
	q.taken += n
	return q.Run.Alloc(n)
}

// Ptr implements [List].
func (q *Queue) Ptr(b *Buffer) device.Ptr { return use(q.Run, b, &q.used) }

// Push implements [List].
func (q *Queue) Push(op kernel.Op) { q.ops = append(q.ops, op) }

// Input implements [List].
func (q *Queue) Input(n int, get func(*Run, device.Ptr) []byte) *Buffer {
	b := q.Alloc(n)
	if at := q.Ptr(b); q.err == nil {
		q.Upload(at, get(q.Run, at))
	}
	return b
}

// Output implements [List], and returns once the bytes are there.
func (q *Queue) Output(b *Buffer, _ int, room func() []byte) { q.Download(room(), q.Ptr(b)) }

// Settle implements [List]. It notices cancellation, and flushes if the queue has grown heavy.
func (q *Queue) Settle() {
	if q.Fail(q.ctx.Err()); q.taken > flushBytes {
		q.Flush()
	}
}

// Flush launches the operations so far, and lets go of the memory that they refer to.
func (q *Queue) Flush() {
	q.send()
	for _, handle := range q.used {
		q.core.heap.Done(handle)
	}
	for _, w := range q.borrowed {
		q.scratch.Put(w)
	}
	q.used, q.borrowed, q.taken = q.used[:0], q.borrowed[:0], 0
}

// send launches the operations so far, but keeps their addresses good.
func (q *Queue) send() {
	q.launch(q.ops...)
	q.ops = emptied(q.ops)
}

func (q *Queue) floats(n int) device.Ptr {
	if q.err != nil {
		return 0
	}
	w := q.borrow(4 * n)
	q.borrowed, q.taken = append(q.borrowed, w), q.taken+4*n
	return w.Ptr()
}

func (q *Queue) input(n int, fill func(*Run, []byte)) device.Ptr {
	at := q.floats(n / 4)
	if staged := q.stage(n); q.err == nil {
		fill(q.Run, staged.Bytes)
		q.Transfer(at, staged.Ptr, n)
	}
	return at
}

// ints returns the values on the device, until the next Settle.
func (q *Queue) ints(values []int32) device.Ptr {
	return q.input(4*len(values), func(_ *Run, dst []byte) { copy(dst, Bytes(values)) })
}

// briefly launches what f lists, and takes back the scratch memory that it took. So a loop within an op
// needs only as much as one turn.
func (q *Queue) briefly(f func()) {
	before := len(q.borrowed)
	f()
	q.send()
	for _, w := range q.borrowed[before:] {
		q.scratch.Put(w)
	}
	q.borrowed = q.borrowed[:before]
}

func (q *Queue) stageIDs(p *pass) {
	q.note(p.layer)
	if staged := q.stage(p.pinnedBytes()); q.err == nil {
		p.usePinned(staged)
		p.clearIDs()
	}
}

func (q *Queue) await(p *pass) {
	if q.send(); p.layer.adapters.present() {
		p.serveAdapted(q)
	} else {
		p.serve(q.Run, nil)
	}
}

// Choose returns the experts that the layer's rule picks from logits, top-k for each token.
func Choose(q *Queue, l *Layer, logits device.Ptr, tokens int) []int32 {
	p := newPass(q, l, 0, Uniform(tokens, false), Choice{Logits: logits})
	q.send()
	return slices.Clone(p.awaitIDs(q.Run))
}

// Download waits for the work so far, and fills dst from src.
func (q *Queue) Download(dst []byte, src device.Ptr) {
	for at := 0; at < len(dst) && q.ok(q.ctx.Err()); at += stagingBytes {
		piece := q.stage(min(len(dst)-at, stagingBytes))
		q.Copy(piece.Ptr, src.Add(at), len(piece.Bytes))
		if q.sync(); q.err == nil {
			copy(dst[at:], piece.Bytes)
		}
	}
}

// Copy copies n bytes on the device, after the work so far.
func (q *Queue) Copy(dst, src device.Ptr, n int) {
	q.send()
	q.Transfer(dst, src, n)
}

// Fill sets n bytes on the device, after the work so far.
func (q *Queue) Fill(dst device.Ptr, value byte, n int) {
	if q.send(); q.err == nil && n > 0 {
		q.Fail(q.stream.Fill(dst, value, n))
	}
}
