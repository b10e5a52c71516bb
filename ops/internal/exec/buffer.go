package exec

import (
	"sync/atomic"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/memory"
)

// A Buffer is a counted reference to device memory, which may move between runs and flushes. The
// nil Buffer is empty.
type Buffer struct {
	heap   *memory.Heap
	handle memory.Handle
	refs   atomic.Int32
}

// Alloc returns a buffer of n bytes with undefined contents, and one reference to it.
func (r *Run) Alloc(n int) *Buffer {
	if r.err != nil || n == 0 {
		return nil
	}
	h, err := r.core.heap.Alloc(r.stream, n)
	if !r.ok(err) {
		return nil
	}
	r.allocated += n
	b := &Buffer{heap: r.core.heap, handle: h}
	return b.Retain()
}

// Ptr returns the buffer's address, and holds it there until the next Flush.
func (r *Run) Ptr(b *Buffer) device.Ptr {
	if r.err != nil || b == nil {
		return 0
	}
	p, err := r.core.heap.Use(b.handle, r.stream)
	if r.ok(err) {
		r.used = append(r.used, b.handle)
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

// Release drops a reference. Work that is listed or queued keeps the memory until it is done.
func (b *Buffer) Release() {
	if b != nil && b.refs.Add(-1) == 0 {
		_ = b.heap.Free(b.handle) // fails only if the heap is closed, which freed everything
	}
}

// A Block is memory that stays where it is until it is freed, because its address is out of our
// hands. Its Bytes are nil unless it is pinned host memory.
type Block struct {
	device.Pinned
	heap   *memory.Heap
	handle memory.Handle
}

// AllocBlock returns n > 0 bytes of device memory, or of pinned memory, with undefined contents.
func (r *Run) AllocBlock(n int, pinned bool) Block {
	heap := r.core.heap
	if pinned {
		heap = r.core.pinned
	}
	h, err := heap.Alloc(r.stream, n)
	return r.guard(heap, h, err)
}

// allocDedicated returns a Block that shares its pages with no other.
func (r *Run) allocDedicated(n int) Block {
	h, err := r.core.heap.AllocDedicated(n)
	return r.guard(r.core.heap, h, err)
}

func (r *Run) guard(heap *memory.Heap, h memory.Handle, err error) Block {
	if err != nil {
		r.Fail(err)
		return Block{}
	}
	p, err := heap.Guard(h)
	if err != nil {
		r.Fail(err)
		_ = heap.Free(h) // the first error is the one to report
		return Block{}
	}
	return Block{Pinned: p, heap: heap, handle: h}
}

// Free releases a block that no queued work uses. It does nothing to the zero Block.
func (b Block) Free() error {
	if b.heap == nil {
		return nil
	}
	b.heap.Unguard(b.handle)
	return b.heap.Free(b.handle)
}
