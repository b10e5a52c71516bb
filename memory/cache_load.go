package memory

import (
	"slices"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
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
	var room [16]int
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
	c.transfers = c.transfers[:0]
	reach := 0 // from the last transfer's source to the end of its piece
	for i, part := range layout.parts {
		offset := part.offset
		for _, run := range c.host.files.runs(s.key, i, len(layout.parts)) {
			next := device.Transfer{Dst: s.addr.Add(offset), Src: run.Ptr, Bytes: len(run.Bytes)}
			if n := len(c.transfers); n == 0 || !extend(&c.transfers[n-1], next, reach) {
				c.transfers, reach = append(c.transfers, next), cap(run.Bytes)
			}
			offset += len(run.Bytes)
		}
		if offset < part.offset+part.size {
			unread = append(unread, i)
		}
	}
	if len(c.transfers) == 0 {
		return unread, nil
	}
	return unread, device.CopyAll(c.copies.stream, c.transfers)
}

// extend makes t do the next transfer too, and reports whether it could: if only padding lies between them, on
// both sides, and t then has no more bytes than the most given.
func extend(t *device.Transfer, next device.Transfer, most int) bool {
	step := padTo(t.Bytes, partAlignment)
	if next.Dst != t.Dst.Add(step) || next.Src != t.Src.Add(step) || step+next.Bytes > most {
		return false
	}
	t.Bytes = step + next.Bytes
	return true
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
	size := c.readers.tuning.rangeSize
	if ld.into != nil {
		ld.after, ld.into.load = slices.Clone(ld.into.readers), ld
	} else {
		size = c.ring.cellSize
	}
	ld.divide(&layer.Slot, parts, size, c.readers.tuning.pieceSize(bytes*b.experts))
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
	b.copied = false
	return err
}
