package memory

import (
	"cmp"
	"slices"
	"sync"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
)

var errHeapClosed = errors.WithMessage(device.ErrClosed, "heap")

// HeapConfig configures a [Heap]. The zero value is a relocating heap of device memory.
type HeapConfig struct {
	// Ledger counts the heap's pages, and may cap them. It is optional.
	Ledger *Ledger
	// Pinned makes the pages of pinned host memory, which [Heap.Guard] lets the host touch.
	Pinned bool
	// NoRelocation keeps every block where it was allocated.
	NoRelocation bool

	// Reclaim, if set, gives back memory held elsewhere, by trimming workspace pools say. The heap
	// calls it before it retries an allocation that was refused.
	Reclaim func() error
	// DropGuards, if set, lifts the guards that are cheap to do without, such as those of captured
	// graphs. The heap calls it before every relocation that may take new pages.
	//
	// Both functions run with no lock held, perhaps on several goroutines at once.
	DropGuards func() error
}

// A Heap holds tensors: blocks of memory, named by handles, that it may move while nothing holds
// them. It is safe for concurrent use on any number of streams of its device, which their owners
// may close at any time.
type Heap struct {
	dev      device.Device
	cfg      HeapConfig
	geometry heapGeometry

	// mu is held while the heap waits for a stream in order to release or empty a page. That is
	// rare, and cannot deadlock: the heap waits only for work that is already queued.
	mu     sync.Mutex
	closed bool

	dedicated heapPool // a page per block
	small     heapPool
	current   *heapPool
	outdated  []*heapPool // none is without pages

	lines     timelines
	ownStream device.Stream                    // made for the first relocation that is given no stream
	fruitless map[relocationTrigger]ArenaShape // the shapes at which plans found nothing

	spareBlocks heapSpares[heapBlock]
	spareSpans  heapSpares[heapSpan]
	untilSweep  int
	stats       HeapStats
}

// NewHeap returns an empty heap on dev.
func NewHeap(dev device.Device, cfg HeapConfig) *Heap {
	return newHeap(dev, cfg, defaultHeapGeometry)
}

func newHeap(dev device.Device, cfg HeapConfig, g heapGeometry) *Heap {
	cfg.Ledger = cmp.Or(cfg.Ledger, NewLedger(0))
	return &Heap{
		dev: dev, cfg: cfg, geometry: g,
		dedicated:  heapPool{draining: true},
		small:      heapPool{pageSize: g.pageUnit},
		current:    &heapPool{pageSize: g.pageUnit},
		lines:      timelines{byStream: map[device.Stream]*timeline{}},
		fruitless:  map[relocationTrigger]ArenaShape{},
		untilSweep: g.sweepEvery,
	}
}

// Alloc returns a block of n bytes with undefined contents, aligned to [device.Alignment]. Any
// stream may use it, but s is cheapest; s may be nil. Zero bytes give the zero Handle.
//
// If the device or the ledger refuses a page, Alloc calls Reclaim, releases empty pages, relocates
// within the room it holds, and tries once more. Then it returns an [*OutOfMemoryError].
func (h *Heap) Alloc(s device.Stream, n int) (Handle, error) {
	return h.alloc(heapRequest{stream: s, n: n})
}

// AllocDedicated is like Alloc for a block that lives long, such as a weight. The block has a page
// to itself, never moves, and has no bearing on the size of other pages.
func (h *Heap) AllocDedicated(n int) (Handle, error) {
	return h.alloc(heapRequest{n: n, dedicated: true})
}

type heapRequest struct {
	stream    device.Stream
	n         int
	dedicated bool
	frugal    bool // memory is short: take no more than n
}

func (h *Heap) alloc(r heapRequest) (Handle, error) {
	if err := h.cfg.Ledger.checkRequest(h.dev, r.n); err != nil || r.n == 0 {
		return Handle{}, err
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if err := h.maintain(r); err != nil {
		return Handle{}, err
	}
	handle, err := h.place(r)
	if !isOutOfMemory(err) {
		return handle, err
	}
	if err := h.relieve(r.stream); err != nil {
		return Handle{}, errors.WithMessagef(err, "making room for %d bytes", r.n)
	}
	r.frugal = true
	if handle, err = h.place(r); isOutOfMemory(err) {
		err = h.refusal(r.n)
	}
	return handle, err
}

// maintain does the housekeeping that is due before r is placed.
func (h *Heap) maintain(r heapRequest) error {
	if h.closed {
		return errHeapClosed
	}
	if h.untilSweep--; h.untilSweep < 0 {
		h.untilSweep = h.geometry.sweepEvery
		if err := h.sweep(); err != nil {
			return err
		}
	}
	if len(h.outdated) > maxOutdatedPools && r.n > h.geometry.smallLimit {
		if _, err := h.relocate(r.stream, tooManyPools); !isOutOfMemory(err) {
			return err
		}
	}
	return nil
}

func (h *Heap) place(r heapRequest) (Handle, error) {
	size := heapRound(r.n, device.Alignment)
	if r.dedicated {
		p, err := h.addPage(&h.dedicated, size)
		if err != nil {
			return Handle{}, err
		}
		return h.newBlock(p.first, size, r.n), nil
	}
	line := h.lines.of(r.stream)
	hole, err := h.findHole(line, size, r.frugal)
	if err != nil {
		return Handle{}, err
	}
	// Use would order the stream after the others too, but doing it for the whole hole puts the
	// rest of the hole back on the path that makes no device call.
	if line != nil && !hole.former.onlyBy(line) {
		if err := line.follow(hole.former); err != nil {
			return Handle{}, errors.WithMessagef(err, "allocating %d bytes", r.n)
		}
		hole.former = append(hole.former[:0], touch{line, line.now})
	}
	return h.newBlock(hole, size, r.n), nil
}

// relieve gives back all the memory that it can without taking any.
func (h *Heap) relieve(s device.Stream) error {
	if err := h.callOut(h.cfg.Reclaim); err != nil {
		return err
	}
	if _, err := h.trim(); err != nil {
		return err
	}
	_, err := h.relocate(s, underPressure)
	return err
}

// callOut runs f, if there is one, without the lock: it may well call the heap.
func (h *Heap) callOut(f func() error) (err error) {
	if f == nil {
		return nil
	}
	h.mu.Unlock()
	defer func() {
		if h.mu.Lock(); h.closed {
			err = errHeapClosed
		}
	}()
	return f()
}

// HeapStats describes a [Heap].
type HeapStats struct {
	HeldBytes      int `json:"held_bytes"` // in all pages
	PeakBytes      int `json:"peak_bytes"`
	LiveBytes      int `json:"live_bytes"`      // in all blocks, each rounded up to the alignment
	DedicatedBytes int `json:"dedicated_bytes"` // the part of HeldBytes in dedicated pages
	SmallBytes     int `json:"small_bytes"`     // the part of HeldBytes in the small pool
	Blocks         int `json:"blocks"`
	PageSize       int `json:"page_size"` // of the current pool

	Shape ArenaShape `json:"shape"`

	// These count from when the heap was made.
	Allocs       int `json:"allocs"`
	DeviceAllocs int `json:"device_allocs"`
	Plans        int `json:"plans"` // of relocation, whether or not they found anything
	MovedBytes   int `json:"moved_bytes"`
}

// Stats returns the heap's present figures.
func (h *Heap) Stats() HeapStats {
	h.mu.Lock()
	defer h.mu.Unlock()
	stats := h.stats
	stats.PageSize, stats.Shape = h.current.pageSize, h.shape()
	for _, p := range h.dedicated.pages {
		stats.DedicatedBytes += p.size
	}
	for _, p := range h.small.pages {
		stats.SmallBytes += p.size
	}
	return stats
}

// Close waits for the work queued on the heap's memory and releases all of it, whatever handles
// remain. If it fails, calling it again releases what is left.
func (h *Heap) Close() (first error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.closed, h.stats.Blocks, h.stats.LiveBytes = true, 0, 0
	for _, pool := range h.pools() {
		for _, p := range slices.Backward(pool.pages) {
			first = cmp.Or(first, insist(func() error { return h.releasePage(p) }))
		}
	}
	for _, line := range h.lines.byStream {
		first = cmp.Or(first, h.lines.forget(line))
	}
	if h.ownStream != nil {
		if err := h.ownStream.Close(); !workHasEnded(err) {
			return cmp.Or(first, errors.Wrap(err, "closing the heap's stream"))
		}
		h.ownStream = nil
	}
	return first
}
