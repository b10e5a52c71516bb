package memory

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/pkg/errors"
)

// A loadBatch starts the loads of one call, under the cache's lock. They share one event.
type loadBatch struct {
	cache   *ExpertCache
	stats   *CacheStats
	bulk    bool
	filling bool // the experts stay in the arena, so the host tier has no use for them
	experts int  // about how many there will be
	copied  bool // copies were queued, and commit has to record them
}

// load gives an unpinned slot to an expert, starts to fill it, and leaves it pinned once. After an
// error the slot is empty or as it was, and the batch's earlier loads are good.
func (b *loadBatch) load(s *expertSlot, k ExpertKey, version uint64) error {
	c := b.cache
	if err := c.followReaders(s); err != nil {
		return err
	}
	evicts := s.mapped
	c.table.assign(s, k, version)
	if evicts {
		b.stats.Evictions++
		if b.bulk {
			s.joinTransit()
		}
	}
	if err := b.start(s); err != nil {
		c.table.drop(s)
		s.unpin()
		return errors.Wrapf(err, "loading expert %d of layer %d", k.Expert, k.Layer)
	}
	return nil
}

// followReaders orders later copies after the kernels that read a slot. On an integrated device
// there are no copies, and the readers wait instead.
func (c *ExpertCache) followReaders(s *expertSlot) error {
	if c.copies == nil {
		return nil
	}
	for _, t := range s.readers {
		if t.known() {
			continue
		}
		u := c.users[t.clock.stream]
		if t.n <= u.followed {
			continue
		}
		e, err := t.pending()
		if e != nil && err == nil {
			err = errors.Wrap(c.copies.stream.Wait(e), "ordering a copy after the kernels that read its slot")
		}
		if err != nil {
			return err
		}
		u.followed = t.n
	}
	s.readers = s.readers[:0]
	return nil
}

// start copies what the host tier has of a slot's expert, and hands the rest to the readers.
func (b *loadBatch) start(s *expertSlot) error {
	c := b.cache
	layout := &c.layers[s.key.Layer].Slot
	var room [8]int
	unread, err := b.copyFromHost(s, room[:0])
	if err != nil {
		return err
	}
	read := 0
	for _, part := range unread {
		read += layout.parts[part].size
	}
	if read < layout.bytes {
		s.written, b.copied = c.copies.next(), true
		b.stats.Host.Bytes += layout.bytes - read
	}
	if read == 0 {
		b.stats.Host.Hits++
		return nil
	}
	if c.host.pinned.Load() > 0 {
		b.stats.Host.Misses++
	}
	b.startReads(s, unread, read)
	return nil
}

// copyFromHost queues the copies that need no read, and appends the parts that do to unread.
func (b *loadBatch) copyFromHost(s *expertSlot, unread []int) ([]int, error) {
	c := b.cache
	layout := &c.layers[s.key.Layer].Slot
	if held := c.host.find(s.key, s.version); held != nil {
		err := c.copies.stream.Copy(s.addr, held.addr, layout.size)
		held.readUntil(c.copies.next())
		return unread, err
	}
	for i, part := range layout.parts {
		offset := part.offset
		for _, run := range c.host.files.runs(s.key, i, len(layout.parts)) {
			if err := c.copies.stream.Copy(s.addr.Add(offset), run.addr, run.size); err != nil {
				return nil, err
			}
			offset += run.size
		}
		if offset < part.offset+part.size {
			unread = append(unread, i)
		}
	}
	return unread, nil
}

func (b *loadBatch) startReads(s *expertSlot, parts []int, bytes int) {
	c := b.cache
	layer := &c.layers[s.key.Layer]
	ld := &expertLoad{key: s.key, slot: s, bytes: bytes, stats: b.stats, done: make(chan struct{})}
	switch {
	case c.copies == nil:
		ld.into = s
	case !b.filling && bytes == layer.Slot.bytes:
		ld.into = c.host.admit(s.key, s.version, b.bulk, &b.stats.Host)
	}
	size := c.readers.tuning.rangeSize(bytes * b.experts)
	if ld.into != nil {
		ld.after, ld.into.load = slices.Clone(ld.into.readers), ld
	} else {
		size = min(size, c.ring.cellSize)
	}
	ld.ranges = cutRanges(&layer.Slot, parts, size)
	ld.left.Store(int32(len(ld.ranges)))
	s.load = ld
	s.pins++
	c.busy.Add(1)
	c.readers.submit(ld)
}

// commit records the batch's copies, so that waiting for them is not waiting for later ones too.
func (b *loadBatch) commit() (err error) {
	if b.copied {
		_, err = b.cache.copies.record()
	}
	return err
}

// An expertLoad is the readers' work on one expert. It pins its slots until the last range is
// done, even if an earlier one failed, since the others may still be writing.
type expertLoad struct {
	key    ExpertKey
	slot   *expertSlot // in the arena
	into   *expertSlot // what reads fill: slot itself, one of the host tier, or nil for the ring
	after  []tick      // the work that still reads into
	ranges []partRange
	bytes  int
	stats  *CacheStats

	next    atomic.Pointer[expertLoad] // in the readers' queue
	claimed atomic.Int32               // ranges that readers have taken
	left    atomic.Int32               // ranges that are not done
	err     atomic.Pointer[error]      // the first

	written tick // of its copies; set before it is over
	over    atomic.Bool
	done    chan struct{} // closed once it is over
}

// A partRange is what one reader fetches at a time.
type partRange struct{ part, offset, size int }

// cutRanges cuts each part into equal ranges of at most size bytes.
func cutRanges(layout *SlotLayout, parts []int, size int) []partRange {
	ranges := make([]partRange, 0, layout.bytes/size+len(parts))
	for _, part := range parts {
		total := layout.parts[part].size
		count := (total + size - 1) / size
		step := min(padTo((total+count-1)/count, diskBlock), size)
		for offset := 0; offset < total; offset += step {
			ranges = append(ranges, partRange{part, offset, min(step, total-offset)})
		}
	}
	return ranges
}

// wait returns once the load's bytes are in its slot, or their copies are queued.
func (ld *expertLoad) wait(ctx context.Context, spin time.Duration) error {
	if !spinUntil(spin, ld.over.Load) {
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

// readRange is a reader's whole job: it brings one range to its slot, and the last ends the load.
func (c *ExpertCache) readRange(ld *expertLoad, r partRange) {
	if ld.err.Load() == nil {
		if err := c.moveRange(ld, r); err != nil {
			wrapped := errors.Wrapf(err, "loading part %d of expert %d of layer %d", r.part, ld.key.Expert, ld.key.Layer)
			ld.err.CompareAndSwap(nil, &wrapped)
		}
	}
	if ld.left.Add(-1) == 0 {
		c.endLoad(ld)
	}
}

func (c *ExpertCache) moveRange(ld *expertLoad, r partRange) error {
	layer := &c.layers[ld.key.Layer]
	offset := layer.Slot.parts[r.part].offset + r.offset
	read := func(dst []byte) (err error) {
		defer sourcePanic(&err)
		if c.direct.read(layer, ld.key.Expert, r, dst) {
			return nil
		}
		return layer.Source.ReadPart(ld.key.Expert, r.part, r.offset, dst)
	}
	if ld.into == nil {
		return c.ring.stage(ld.slot.addr.Add(offset), r.size, read)
	}
	for _, t := range ld.after {
		if err := t.sync(); err != nil {
			return err
		}
	}
	if err := read(ld.into.bytes[offset : offset+r.size : offset+r.size]); err != nil || ld.into == ld.slot {
		return err
	}
	return c.ring.send(ld.slot.addr.Add(offset), ld.into.addr.Add(offset), r.size)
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
