package memory

import (
	"context"
	"iter"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/sys/disk"
	"github.com/sluice/sluice/internal/sys/spin"
	"github.com/sluice/sluice/memory/internal/uncached"
)

// An expertLoad is the readers' work on one expert. It pins its slots until the last range is
// done, even if an earlier one failed, since the others may still be writing.
type expertLoad struct {
	key    ExpertKey
	slot   *expertSlot // in the arena
	into   *expertSlot // what reads fill: slot itself, one of the host tier, or nil for the ring
	after  []tick      // the work that still reads into
	pieces []loadPiece
	bytes  int
	stats  *CacheStats

	next    atomic.Pointer[expertLoad] // in the readers' queue
	claimed atomic.Int32               // pieces that readers have taken
	left    atomic.Int32               // ranges that are not done
	err     atomic.Pointer[error]      // the first

	written tick // of its copies; set before it is over
	over    atomic.Bool
	done    chan struct{} // closed once it is over
}

// A partRange is some consecutive bytes of one part of an expert.
type partRange struct{ part, offset, size int }

// cut yields ranges of about equal size, and at most the given one, that make up r.
func (r partRange) cut(most int) iter.Seq[partRange] {
	count := (r.size + most - 1) / most
	step := min(padTo((r.size+count-1)/count, disk.Block), most)
	return func(yield func(partRange) bool) {
		for at := 0; at < r.size; at += step {
			if !yield(partRange{r.part, r.offset + at, min(step, r.size-at)}) {
				return
			}
		}
	}
}

// A loadRange is what one copy carries: some of a part, and any small ones that follow it.
type loadRange struct {
	offset, size int          // in the slot
	unread       atomic.Int32 // pieces

	mu     sync.Mutex // held by the first of its readers, while it waits for the ring
	placed bool
	buffer device.Pinned // where its pieces are read to
	cell   ringCell
}

// A loadPiece is what one reader fetches at a time.
type loadPiece struct {
	partRange
	of *loadRange
	at int // in that range
}

// divide cuts the parts into ranges, and those into pieces. A part that is no more than a piece, such as a bias or
// a few scales, goes with the range before it if that has room, and so takes no cell or copy of its own.
func (ld *expertLoad) divide(layout *SlotLayout, parts []int, rangeSize, pieceSize int) {
	ld.pieces = make([]loadPiece, 0, 2*(ld.bytes/min(rangeSize, pieceSize)+len(parts)))
	var last *loadRange
	for _, part := range parts {
		p := layout.parts[part]
		for r := range (partRange{part, 0, p.size}).cut(rangeSize) {
			start := p.offset + r.offset
			follows := last != nil && start == padTo(last.offset+last.size, partAlignment)
			if !follows || p.size > pieceSize || start+r.size-last.offset > rangeSize {
				last = &loadRange{offset: start}
				ld.left.Add(1)
			}
			last.size = start + r.size - last.offset
			for piece := range r.cut(pieceSize) {
				ld.pieces = append(ld.pieces, loadPiece{piece, last, p.offset + piece.offset - last.offset})
				last.unread.Add(1)
			}
		}
	}
}

// wait returns once the load's bytes are in its slot, or their copies are queued.
func (ld *expertLoad) wait(ctx context.Context, patience time.Duration) error {
	if !spin.Until(patience, ld.over.Load) {
		select {
		case <-ld.done:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	if err := ld.err.Load(); err != nil {
		return *err
	}
	return nil
}

func (ld *expertLoad) fail(part int, err error) {
	if err != nil {
		wrapped := errors.Wrapf(err, "loading part %d of expert %d of layer %d", part, ld.key.Expert, ld.key.Layer)
		ld.err.CompareAndSwap(nil, &wrapped)
	}
}

// readPiece is a reader's whole job. The last piece of a range sends it, and the last range ends
// the load.
func (c *ExpertCache) readPiece(ld *expertLoad, p loadPiece, own *[]byte) {
	r := p.of
	if c.place(ld, p); ld.err.Load() == nil {
		dst := r.buffer.Bytes[p.at:][:p.size:p.size]
		if uncached.Available && c.copies != nil {
			*own = slices.Grow((*own)[:0], p.size)[:p.size]
			ld.fail(p.part, c.read(ld.key, p.partRange, slices.Clip(*own)))
			uncached.Copy(dst, *own)
		} else {
			ld.fail(p.part, c.read(ld.key, p.partRange, dst))
		}
	}
	if r.unread.Add(-1) > 0 {
		return
	}
	if ld.err.Load() == nil && ld.into != ld.slot {
		ld.fail(p.part, c.ring.send(ld.slot.addr.Add(r.offset), r.buffer.Ptr, r.size))
	}
	if ld.into == nil {
		c.ring.put(r.cell)
	}
	if ld.left.Add(-1) == 0 {
		c.endLoad(ld)
	}
}

// place finds a piece's range its buffer, unless another of its readers has. That cannot deadlock with two
// cells or more: pieces are claimed in order, so all ranges but one have the readers they need.
func (c *ExpertCache) place(ld *expertLoad, p loadPiece) {
	r := p.of
	spin.Lock(c.readers.tuning.spin, &r.mu)
	defer r.mu.Unlock()
	if r.placed {
		return
	}
	r.placed = true
	if ld.into == nil {
		var err error
		r.cell, err = c.ring.take()
		r.buffer = device.Pinned{Bytes: c.ring.mem.Bytes[r.cell.offset:], Ptr: c.ring.mem.Ptr.Add(r.cell.offset)}
		ld.fail(p.part, err)
		return
	}
	r.buffer = device.Pinned{Bytes: ld.into.bytes[r.offset:], Ptr: ld.into.addr.Add(r.offset)}
	for _, t := range ld.after {
		ld.fail(p.part, t.sync())
	}
}

func (c *ExpertCache) read(k ExpertKey, r partRange, dst []byte) (err error) {
	defer sourcePanic(&err)
	layer := &c.layers[k.Layer]
	if c.direct.read(layer, k.Expert, r, dst) {
		return nil
	}
	return layer.Source.ReadPart(k.Expert, r.part, r.offset, dst)
}

func (c *ExpertCache) endLoad(ld *expertLoad) {
	if c.copies != nil {
		ld.written, _ = c.copies.record() // or else whoever needs the tick records it, or fails
	}
	c.mu.Lock()
	failed := ld.err.Load() != nil
	if !failed {
		ld.stats.Source.Hits++
		ld.stats.Source.Bytes += ld.bytes
	}
	if ld.into != nil && ld.into != ld.slot {
		ld.into.readUntil(ld.written)
		c.host.table.loaded(ld.into, failed)
	}
	ld.slot.written = ld.written
	c.table.loaded(ld.slot, failed)
	c.mu.Unlock()
	ld.over.Store(true)
	close(ld.done)
	c.busy.Done()
}

// loaded ends the readers' hold on a slot.
func (t *slotTable) loaded(s *expertSlot, failed bool) {
	s.load = nil
	if failed {
		t.drop(s)
	}
	s.unpin()
}
