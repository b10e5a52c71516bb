package memory

import (
	"iter"
	"slices"

	"github.com/sluice/sluice/device"
)

// A heapPage is one allocation from the device, cut into spans.
type heapPage struct {
	mem  device.Pinned // Bytes is nil unless the heap is pinned
	size int
	pool *heapPool
	home *timeline // the stream that has first call on its holes

	first *heapSpan   // spans tile the page, and no two holes are neighbours
	holes []*heapSpan // smallest first
	live  int         // the bytes that are not in holes
	holds int         // the uses and guards of its blocks; it stays in place while there are any
	stale bool        // nothing was allocated from it since the last sweep
}

// A heapSpan is a range of a page: the place of a block, or a hole.
type heapSpan struct {
	page         *heapPage
	offset, size int
	prev, next   *heapSpan
	block        *heapBlock // nil in a hole
	former       touches    // work that the range's former blocks may still have queued
}

func (s *heapSpan) ptr() device.Ptr { return s.page.mem.Ptr.Add(s.offset) }

func (p *heapPage) spans() iter.Seq[*heapSpan] {
	return func(yield func(*heapSpan) bool) {
		for s := p.first; s != nil && yield(s); s = s.next {
			continue
		}
	}
}

// search returns the index of the first hole of at least size bytes. It is written out because
// slices.BinarySearchFunc's indirect calls are a large part of an allocation's cost.
func (p *heapPage) search(size int) int {
	lo, hi := 0, len(p.holes)
	for lo < hi {
		if mid := (lo + hi) / 2; p.holes[mid].size < size {
			lo = mid + 1
		} else {
			hi = mid
		}
	}
	return lo
}

// bestFit returns the smallest hole that holds size bytes, or nil.
func (p *heapPage) bestFit(size int) *heapSpan {
	if i := p.search(size); i < len(p.holes) {
		return p.holes[i]
	}
	return nil
}

func (p *heapPage) list(hole *heapSpan) {
	p.holes = slices.Insert(p.holes, p.search(hole.size), hole)
}

func (p *heapPage) unlist(hole *heapSpan) {
	i := p.search(hole.size)
	for p.holes[i] != hole {
		i++
	}
	p.holes = append(p.holes[:i], p.holes[i+1:]...)
}

// carve gives the first size bytes of hole to b. What remains, if anything, is still hole.
func (h *Heap) carve(hole *heapSpan, size int, b *heapBlock) *heapSpan {
	p, s := hole.page, hole
	p.unlist(hole)
	if size < hole.size {
		s = h.spareSpans.get()
		s.page, s.offset, s.size, s.prev, s.next = p, hole.offset, size, hole.prev, hole
		s.former = s.former[:0]
		s.former.addAll(hole.former)
		if s.prev != nil {
			s.prev.next = s
		} else {
			p.first = s
		}
		hole.offset, hole.size, hole.prev = hole.offset+size, hole.size-size, s
		p.list(hole)
	}
	s.block = b
	p.live += size
	p.stale = false
	return s
}

// vacate turns s into a hole, joined to those beside it.
func (h *Heap) vacate(s *heapSpan) {
	p := s.page
	p.live -= s.size
	s.block = nil
	if next := s.next; next != nil && next.block == nil {
		p.unlist(next)
		h.absorbNext(s)
	}
	if prev := s.prev; prev != nil && prev.block == nil {
		p.unlist(prev)
		h.absorbNext(prev)
		s = prev
	}
	p.list(s)
}

func (h *Heap) absorbNext(s *heapSpan) {
	next := s.next
	s.size += next.size
	s.former.addAll(next.former)
	if s.next = next.next; s.next != nil {
		s.next.prev = s
	}
	h.spareSpans.put(next)
}

// heapSpares recycles records, so that a heap in its steady state gives the collector no work.
// A record comes back as it was put.
type heapSpares[T any] []*T

func (s *heapSpares[T]) put(x *T) { *s = append(*s, x) }

func (s *heapSpares[T]) get() *T {
	if len(*s) == 0 {
		return new(T)
	}
	x := (*s)[len(*s)-1]
	*s = (*s)[:len(*s)-1]
	return x
}
