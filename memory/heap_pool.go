package memory

import (
	"cmp"
	"slices"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
)

// heapGeometry holds the sizes that a heap is built on. Tests scale them down.
type heapGeometry struct {
	smallLimit int // the largest request that goes to the small pool
	pageUnit   int // the size of small pages and of the first pool's, and the step of all others
	sweepEvery int // allocations between sweeps; a page left empty for a whole period goes back
}

var defaultHeapGeometry = heapGeometry{smallLimit: 64 << 10, pageUnit: 1 << 20, sweepEvery: 1 << 15}

const (
	// requestsPerPage caps a new page at this many times the request that it is taken for, so
	// that one huge tensor does not make every later page huge.
	requestsPerPage = 8
	// privateSmallPages is how many pages the small pool takes before streams have to share them.
	privateSmallPages = 32
)

// A heapPool is a set of pages of at most pageSize bytes.
type heapPool struct {
	pageSize int
	pages    []*heapPage
	draining bool // it serves nothing new, and returns pages as they empty
}

func heapRound(n, unit int) int { return (n + unit - 1) / unit * unit }

// bestFit returns the smallest hole of at least size bytes in the pages that pass, or nil.
func (pool *heapPool) bestFit(size int, pass func(*heapPage) bool) (best *heapSpan) {
	for _, p := range pool.pages {
		if p.size-p.live < size || !pass(p) {
			continue
		}
		if hole := p.bestFit(size); hole != nil && (best == nil || hole.size < best.size) {
			best = hole
		}
	}
	return best
}

func anyHeapPage(*heapPage) bool     { return true }
func emptyHeapPage(p *heapPage) bool { return p.live == 0 }

// findHole returns room for size bytes of work on line, from the cheapest place that has any.
// When frugal, a new page is no larger than the request.
func (h *Heap) findHole(line *timeline, size int, frugal bool) (*heapSpan, error) {
	pool := h.current
	if size <= h.geometry.smallLimit {
		pool = &h.small
	}
	if hole := pool.bestFit(size, func(p *heapPage) bool { return p.home == line }); hole != nil {
		return hole, nil
	}

	// Streams that share a page keep waiting for each other. Small pages are cheap enough to
	// avoid that; large ones are not.
	shared := anyHeapPage
	if pool == &h.small && len(pool.pages) < privateSmallPages {
		shared = emptyHeapPage
	}
	hole := pool.bestFit(size, shared)
	if hole == nil {
		p, err := h.extend(pool, size, frugal)
		if err == nil {
			hole = p.first
		} else if hole = pool.bestFit(size, anyHeapPage); hole == nil {
			return nil, err
		}
	}
	if hole.page.live == 0 {
		hole.page.home = line
	}
	return hole, nil
}

// extend adds a page for a request of size bytes to pool or, if the request is larger than the
// pool's pages, to a new current pool.
func (h *Heap) extend(pool *heapPool, size int, frugal bool) (*heapPage, error) {
	// Empty pages have just proved too small, and the new one will do their work.
	if _, err := h.releaseEmpty(pool, anyHeapPage); err != nil {
		return nil, err
	}
	grows := size > pool.pageSize
	if grows {
		// Growing by a quarter at least keeps a buffer that creeps up from making a pool a step.
		pool = &heapPool{pageSize: heapRound(max(size, pool.pageSize+pool.pageSize/4), h.geometry.pageUnit)}
	}
	pageSize := min(pool.pageSize, heapRound(requestsPerPage*size, h.geometry.pageUnit))
	if frugal {
		pageSize = size
	}
	p, err := h.addPage(pool, pageSize)
	if err == nil && grows { // only now, since a request that is refused must outdate nothing
		if h.current.draining = true; len(h.current.pages) > 0 {
			h.outdated = append(h.outdated, h.current)
		}
		h.current = pool
	}
	return p, err
}

func (h *Heap) addPage(pool *heapPool, size int) (*heapPage, error) {
	p := &heapPage{size: size, pool: pool}
	err := h.cfg.Ledger.charge(size, func() (err error) {
		if h.cfg.Pinned {
			p.mem, err = h.dev.AllocPinned(size)
		} else {
			p.mem.Ptr, err = h.dev.Alloc(size)
		}
		return err
	})
	if err != nil {
		return nil, errors.Wrapf(err, "allocating a page of %d bytes", size)
	}
	p.first = &heapSpan{page: p, size: size}
	p.list(p.first)
	pool.pages = append(pool.pages, p)
	h.stats.HeldBytes += size
	h.stats.PeakBytes = max(h.stats.PeakBytes, h.stats.HeldBytes)
	h.stats.DeviceAllocs++
	clear(h.fruitless)
	return p, nil
}

// releasePage waits for the streams that touched p and gives it back to the device. After an
// error the page is still in its pool, where the next Trim or Close finds it.
func (h *Heap) releasePage(p *heapPage) (err error) {
	var pending touches
	for s := range p.spans() {
		pending.addAll(s.touches())
	}
	if err := pending.wait(); err != nil {
		return errors.Wrapf(err, "waiting to release a page of %d bytes", p.size)
	}
	if h.cfg.Pinned {
		err = h.dev.FreePinned(p.mem)
	} else {
		err = h.dev.Free(p.mem.Ptr)
	}
	if err != nil {
		return errors.Wrapf(err, "releasing a page of %d bytes", p.size)
	}
	p.pool.pages = slices.DeleteFunc(p.pool.pages, func(x *heapPage) bool { return x == p })
	h.outdated = slices.DeleteFunc(h.outdated, func(pool *heapPool) bool { return len(pool.pages) == 0 })
	h.cfg.Ledger.refund(p.size)
	h.stats.HeldBytes -= p.size
	clear(h.fruitless)
	return nil
}

// releaseEmpty releases those empty pages of pool that pass. It goes on after an error, and
// returns the first.
func (h *Heap) releaseEmpty(pool *heapPool, pass func(*heapPage) bool) (freed int, first error) {
	for i := len(pool.pages) - 1; i >= 0; i-- {
		if p := pool.pages[i]; p.live == 0 && pass(p) {
			if err := h.releasePage(p); err != nil {
				first = cmp.Or(first, err)
			} else {
				freed += p.size
			}
		}
	}
	return freed, first
}

// pools returns every pool, in a slice of its own.
func (h *Heap) pools() []*heapPool {
	return append([]*heapPool{&h.dedicated, &h.small, h.current}, h.outdated...)
}

// Trim releases every empty page, once the streams that touched it are done with it, and returns
// how many bytes they had. It moves nothing.
func (h *Heap) Trim() (int, error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.trim()
}

func (h *Heap) trim() (freed int, first error) {
	for _, pool := range h.pools() {
		n, err := h.releaseEmpty(pool, anyHeapPage)
		freed, first = freed+n, cmp.Or(first, err)
	}
	return freed, first
}

// sweep releases the pages that have been empty since the last sweep: those of a long prompt, say,
// some tokens after it. Releasing them as they empty would have every layer allocate them again.
func (h *Heap) sweep() error {
	for _, pool := range [...]*heapPool{&h.small, h.current} {
		if _, err := h.releaseEmpty(pool, func(p *heapPage) bool { return p.stale }); err != nil {
			return err
		}
		for _, p := range pool.pages {
			p.stale = p.live == 0
		}
	}
	return nil
}

// refusal describes a request that could not be met.
func (h *Heap) refusal(wanted int) error {
	ledger := h.cfg.Ledger
	if h.cfg.Pinned { // no device says how much more it would pin
		return &OutOfMemoryError{Wanted: wanted, Held: ledger.Held(), Free: max(ledger.limit-ledger.Held(), 0)}
	}
	return ledger.refusal(h.dev, wanted)
}

func isOutOfMemory(err error) bool { return err != nil && errors.Is(err, device.ErrOutOfMemory) }
