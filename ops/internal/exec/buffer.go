package exec

import (
	"sync/atomic"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/memory"
)

// A Buffer is a counted reference to device memory. The nil Buffer is empty.
type Buffer struct {
	refs atomic.Int32

	heap   *memory.Heap // where it may move, while nothing holds it
	handle memory.Handle

	planner *planner // or else
	place   place
}

// Alloc returns n bytes of the heap with undefined contents, and one reference to them.
func (r *Run) Alloc(n int) *Buffer {
	if r.err != nil || n == 0 {
		return nil
	}
	h, err := r.core.heap.Alloc(r.stream, n)
	if !r.ok(err) {
		return nil
	}
	return (&Buffer{heap: r.core.heap, handle: h}).Retain()
}

// Hold returns the address of a buffer of the heap, and keeps it there until the run ends.
func (r *Run) Hold(b *Buffer) device.Ptr { return use(r, b, &r.held) }

// use returns the address of a buffer of the heap, and adds it to those that are held.
func use(r *Run, b *Buffer, held *[]memory.Handle) device.Ptr {
	if r.err != nil || b == nil {
		return 0
	}
	p, err := b.heap.Use(b.handle, r.stream)
	if r.ok(err) {
		*held = append(*held, b.handle)
	}
	return p
}

// Retain adds a reference to b, and returns b.
func (b *Buffer) Retain() *Buffer {
	if b != nil {
		b.refs.Add(1)
	}
	return b
}

// Shared reports whether there are other references than the caller's.
func (b *Buffer) Shared() bool { return b != nil && b.refs.Load() > 1 }

// Release drops a reference. Work that is listed or queued keeps the memory until it is done.
func (b *Buffer) Release() {
	switch {
	case b == nil || b.refs.Add(-1) > 0:
	case b.planner != nil:
		b.planner.release(b.place)
	default:
		_ = b.heap.Free(b.handle) // fails only if the heap is closed, which freed everything
	}
}

// A Block is memory that stays where it is until it is freed, because its address is out of the
// heap's hands. Its Bytes are nil unless it is pinned host memory.
type Block struct {
	device.Pinned
	heap   *memory.Heap
	handle memory.Handle
}

// NewBlock returns n > 0 bytes of device memory, or of pinned memory, with undefined contents.
func NewBlock(r *Run, n int, pinned bool) Block {
	heap := r.core.heap
	if pinned {
		heap = r.core.pinned
	}
	h, err := heap.Alloc(r.stream, n)
	if !r.ok(err) {
		return Block{}
	}
	b, err := guard(heap, h)
	r.Fail(err)
	return b
}

// dedicated returns a Block that shares its pages with no other.
func dedicated(heap *memory.Heap, n int) (Block, error) {
	h, err := heap.AllocDedicated(n)
	if err != nil {
		return Block{}, err
	}
	return guard(heap, h)
}

func guard(heap *memory.Heap, h memory.Handle) (Block, error) {
	p, err := heap.Guard(h)
	if err != nil {
		_ = heap.Free(h) // the first error is the one to report
		return Block{}, err
	}
	return Block{Pinned: p, heap: heap, handle: h}, nil
}

// Free releases a block that no queued work uses. It does nothing to the zero Block.
func (b Block) Free() error {
	if b.heap == nil {
		return nil
	}
	b.heap.Unguard(b.handle)
	return b.heap.Free(b.handle)
}
