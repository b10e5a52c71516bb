package memory

import (
	"slices"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
)

// ErrStaleHandle means that a [Handle] has been freed, or is another heap's.
var ErrStaleHandle = errors.New("stale heap handle")

// A Handle names a block of a [Heap], wherever the block is now. Handles are comparable. The zero
// Handle names no bytes: it resolves to the zero address, and freeing it does nothing.
type Handle struct {
	block      *heapBlock
	generation uint64
}

// A heapBlock is the record behind a handle. Records are recycled, within their heap.
type heapBlock struct {
	heap       *Heap  // never changes, so it can be read without the lock
	generation uint64 // counts the blocks that have had this record

	span         *heapSpan
	n            int // the bytes asked for
	uses, guards int
	freed        bool    // it lives on only until its uses and guards end
	users        touches // each is ordered after span.former
}

// touches returns the work that has to run before the span's bytes can be reused, moved or released.
func (s *heapSpan) touches() touches {
	if s.block != nil && len(s.block.users) > 0 {
		return s.block.users
	}
	return s.former
}

func (h *Heap) newBlock(hole *heapSpan, size, n int) Handle {
	b := h.spareBlocks.get()
	if b.heap == nil {
		b.heap = h
	}
	b.span, b.n, b.freed = h.carve(hole, size, b), n, false
	h.stats.Allocs++
	h.stats.Blocks++
	h.stats.LiveBytes += size
	return Handle{b, b.generation}
}

// knows reports whether handle names a block that still has its memory.
func (h *Heap) knows(handle Handle) bool {
	b := handle.block
	return b != nil && !h.closed && b.heap == h && b.generation == handle.generation
}

// check returns why handle cannot be used any more, if it cannot.
func (h *Heap) check(handle Handle) error {
	switch {
	case h.knows(handle) && !handle.block.freed:
		return nil
	case h.closed:
		return errHeapClosed
	case handle.block.heap != h:
		return errors.Wrap(ErrStaleHandle, "the block belongs to another heap")
	}
	return errors.Wrap(ErrStaleHandle, "the block has been freed")
}

// Use returns the block's address, for work that is about to be queued on s. Until the matching
// Done the block neither moves nor is reused. Uses are counted, and may overlap on several streams.
//
// Use orders s after the work of whatever had this memory before. It does not order the block's
// own users: a stream that reads what another wrote has to wait for that itself.
func (h *Heap) Use(handle Handle, s device.Stream) (device.Ptr, error) {
	if handle.block == nil {
		return 0, nil
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if err := h.check(handle); err != nil {
		return 0, err
	}
	b, line := handle.block, h.lines.of(s)
	if line == nil {
		return 0, errors.Errorf("using a block of %d bytes needs a stream", b.n)
	}
	if !b.span.former.onlyBy(line) {
		if err := line.follow(b.span.former); err != nil {
			return 0, errors.WithMessagef(err, "using a block of %d bytes", b.n)
		}
	}
	b.users.add(touch{line, everyEpoch})
	b.uses++
	b.span.page.holds++
	return b.span.ptr(), nil
}

// Done ends one Use: its work has been queued, or never will be. It need not have run.
func (h *Heap) Done(handle Handle) {
	h.mu.Lock()
	defer h.mu.Unlock()
	b := handle.block
	if !h.knows(handle) || b.uses == 0 {
		return
	}
	if b.uses--; b.uses == 0 {
		for i := range b.users {
			if t := &b.users[i]; t.epoch == everyEpoch {
				t.epoch = t.line.now
			}
		}
	}
	h.unhold(b)
}

// Guard returns the block's address for use that the heap cannot follow, and keeps the block's
// page in place until the matching Unguard. Guards are counted. Guard first waits for the work
// queued on the memory so far, so the host can touch Bytes, which is nil unless the heap is
// pinned, and any stream can use Ptr at once.
func (h *Heap) Guard(handle Handle) (device.Pinned, error) {
	if handle.block == nil {
		return device.Pinned{}, nil
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if err := h.check(handle); err != nil {
		return device.Pinned{}, err
	}
	b := handle.block
	b.guards++
	b.span.page.holds++
	if err := h.waitUnlocked(b.span.touches()); err != nil {
		h.unguard(handle)
		return device.Pinned{}, errors.Wrap(err, "waiting to guard a block")
	}
	mem := device.Pinned{Ptr: b.span.ptr()}
	if h.cfg.Pinned {
		mem.Bytes = slices.Clip(b.span.page.mem.Bytes[b.span.offset:][:b.n])
	}
	return mem, nil
}

// waitUnlocked waits for the work of ts, and meanwhile lets other goroutines use the heap.
func (h *Heap) waitUnlocked(ts touches) error {
	if !slices.ContainsFunc(ts, func(t touch) bool { return !t.finished() }) {
		return nil
	}
	for _, t := range slices.Clone(ts) {
		if t.finished() {
			continue
		}
		epoch := t.line.endEpoch()
		err := h.callOut(t.line.stream.Sync)
		if h.closed {
			return err
		}
		if err := t.line.synced(epoch, err); err != nil {
			return err
		}
	}
	return nil
}

// Unguard ends one Guard. The caller first waits for the work that it queued on the address.
func (h *Heap) Unguard(handle Handle) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.unguard(handle)
}

func (h *Heap) unguard(handle Handle) {
	if b := handle.block; h.knows(handle) && b.guards > 0 {
		b.guards--
		h.unhold(b)
	}
}

func (h *Heap) unhold(b *heapBlock) {
	b.span.page.holds--
	_ = h.reap(b) // a page that cannot be released stays, and the next Trim or Close says so
}

// Free ends the block's life. The handle is stale at once, except to Done and Unguard, and the
// memory is reused after the last of those. Work on the block need not have run, though Free
// waits for it if that empties a dedicated or outdated page, in order to release the page.
func (h *Heap) Free(handle Handle) error {
	if handle.block == nil {
		return nil
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if err := h.check(handle); err != nil {
		return err
	}
	handle.block.freed = true
	return h.reap(handle.block)
}

// reap takes back the memory of b, if it is freed and nothing holds it.
func (h *Heap) reap(b *heapBlock) error {
	if !b.freed || b.uses > 0 || b.guards > 0 {
		return nil
	}
	s, p := b.span, b.span.page
	if len(b.users) > 0 {
		s.former, b.users = b.users, s.former[:0]
	}
	h.stats.Blocks--
	h.stats.LiveBytes -= s.size
	h.vacate(s)
	b.generation++
	h.spareBlocks.put(b)
	if p.live == 0 && p.pool.draining {
		return h.releasePage(p)
	}
	return nil
}
