package memory

import (
	"cmp"
	"context"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
)

const (
	// pinPiece is how much is pinned in one call: enough that few parts straddle two pieces, and
	// little enough to share among threads and to make use of a small allowance.
	pinPiece   = 256 << 20
	pinThreads = 8
)

// A hostTier is the pinned memory from which a miss needs only a copy: files pinned in place, copies
// of the parts that cannot be, and a second cache for other layers. The zero value has none.
//
// Pinning can take as long as reading the model, so it waits for the first call that has a context.
type hostTier struct {
	dev     device.Device
	cfg     *arenaConfig
	due     atomic.Bool   // it has yet to be pinned
	pinning chan struct{} // a lock that a context can give up on
	pieces  []*pinnedPiece
	pinned  atomic.Int64

	// These are nil until then, and guarded by the cache's lock.
	files  pinnedFiles
	whole  bool // the files have every byte of every expert
	table  *slotTable
	missed []int // scratch
}

// A pinnedPiece is memory that one call pins: part of a file, copied parts, or slots of the second cache.
type pinnedPiece struct {
	fileSpan     // its file is nil for the others
	copies       []copiedPart
	class, slots int           // of the second cache
	mem          device.Pinned // zero unless it is pinned
}

func (h *hostTier) plan(dev device.Device, cfg *arenaConfig) {
	h.dev, h.cfg, h.pinning = dev, cfg, make(chan struct{}, 1)
	h.due.Store(true)
}

// pinHostTier makes the host tier, unless that has been done. After an error, nothing is pinned
// and the next call tries again.
func (c *ExpertCache) pinHostTier(ctx context.Context, progress func(done, total int)) error {
	h := &c.host
	if !h.due.Load() {
		return nil
	}
	if err := c.enter(); err != nil {
		return err
	}
	defer c.busy.Done()
	select {
	case h.pinning <- struct{}{}:
		defer func() { <-h.pinning }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if !h.due.Load() {
		return nil
	}
	extents, plans, err := h.build(ctx, c.layers, progress)
	if err != nil {
		_ = h.close() // the first failure is the one to report
		return errors.Wrap(err, "pinning the host tier")
	}
	files := newPinnedFiles(extents, h.pieces)
	files.addCopies(c.layers, h.pieces)

	c.mu.Lock()
	defer c.mu.Unlock()
	h.whole = files.cover(c.layers)
	h.files, h.table = files, newSlotTable(plans, c.layers, h.cfg.policy)
	for _, p := range h.pieces {
		if p.slots > 0 && p.mem.Bytes != nil {
			h.table.classes[p.class].addSlots(p.mem.Ptr, p.mem.Bytes, p.slots, p.size/p.slots)
		}
	}
	h.due.Store(false)
	return nil
}

// build divides the budget and pins it, or as much as the device allows.
func (h *hostTier) build(ctx context.Context, layers []Layer, progress func(done, total int)) ([][]fileSpan, []classPlan, error) {
	extents, plans, err := h.divide(layers)
	if err != nil {
		return nil, nil, err
	}
	refusal := h.pinAll(ctx, layers, progress)
	if refusal == nil || ctx.Err() != nil || isFailure(refusal) {
		return extents, plans, cmp.Or(ctx.Err(), refusal)
	}
	// The rest of the program needs to pin a little too, so the tier does not keep the last of it.
	err = h.unpin(h.cfg.pinPiece)
	h.cfg.log.Warn("pinning was refused, so experts outside the host tier go through the ring",
		slog.Int("wanted", h.wanted()), slog.Int64("pinned", h.pinned.Load()), slog.String("cause", refusal.Error()))
	return extents, plans, err
}

// isFailure tells an error that must be reported from a refusal to pin, which the tier makes do with.
func isFailure(err error) bool {
	return errors.Is(err, device.ErrContextPoisoned) || errors.As(err, new(unreadError))
}

func (h *hostTier) wanted() (bytes int) {
	for _, p := range h.pieces {
		bytes += p.size
	}
	return bytes
}

// divide shares the budget between files and the second cache, and lists the pieces of both.
func (h *hostTier) divide(layers []Layer) (extents [][]fileSpan, plans []classPlan, err error) {
	budget, total := h.cfg.hostBytes, 0
	for _, l := range layers {
		total += l.Experts * l.Slot.bytes
	}
	cached := slices.Clone(layers)
	if total <= budget {
		if extents, err = listExtents(layers); err != nil {
			return nil, nil, err
		}
		if err := h.coverFiles(extents); err != nil {
			return nil, nil, err
		}
		// Every expert may have a small part among the copies, so they are not left to what room remains.
		h.pieces = slices.Insert(h.pieces, min(1, len(h.pieces)), coverCopies(layers, extents, h.cfg.pinPiece)...)
		for i, l := range layers {
			if extents[i] != nil {
				budget -= l.Experts * l.Slot.bytes
				cached[i].Experts = 0
			}
		}
	}
	if slices.ContainsFunc(cached, func(l Layer) bool { return l.Experts > 0 }) {
		plans = planClasses(budget, cached)
	}
	for class, p := range plans {
		most := max(h.cfg.pinPiece/p.size, 1)
		for left := p.slots; left > 0; left -= most {
			slots := min(left, most)
			h.pieces = append(h.pieces, &pinnedPiece{fileSpan: fileSpan{size: slots * p.size}, class: class, slots: slots})
		}
	}
	return extents, plans, nil
}

// coverFiles lists the pieces of the files, and pins the first. If that is refused it takes the files out of
// the extents instead, so that every part is copied: allocating pinned memory may still work.
func (h *hostTier) coverFiles(extents [][]fileSpan) (err error) {
	if h.pieces, err = coverExtents(extents, h.cfg.pinPiece); err != nil || len(h.pieces) == 0 {
		return err
	}
	refusal := h.pin(h.pieces[0], nil)
	if refusal == nil || isFailure(refusal) {
		return refusal
	}
	h.cfg.log.Info("files cannot be pinned in place, so the host tier is a copy of the experts", "cause", refusal.Error())
	h.pieces = nil
	for _, spans := range extents {
		clear(spans)
	}
	return nil
}

// pinAll pins the pieces, a few at a time, until one is refused or fails. A failure outranks a refusal.
func (h *hostTier) pinAll(ctx context.Context, layers []Layer, progress func(done, total int)) (refusal error) {
	total, results := h.wanted(), make(chan error, pinThreads)
	var threads sync.WaitGroup
	defer threads.Wait() // even if progress panics
	for next, running := 0, 0; ; running-- {
		for ; running < pinThreads && next < len(h.pieces) && refusal == nil && ctx.Err() == nil; next++ {
			p := h.pieces[next]
			threads.Go(func() { results <- h.pin(p, layers) })
			running++
		}
		if running == 0 {
			return refusal
		}
		if err := <-results; refusal == nil || isFailure(err) {
			refusal = err
		}
		if progress != nil {
			progress(int(h.pinned.Load()), total)
		}
	}
}

func (h *hostTier) pin(p *pinnedPiece, layers []Layer) (err error) {
	switch {
	case p.mem.Bytes != nil:
		return nil
	case p.file == nil:
		p.mem, err = h.dev.AllocPinned(p.size)
	default:
		p.mem, err = p.register(h.dev)
	}
	if err != nil {
		return err
	}
	h.pinned.Add(int64(p.size))
	return p.readCopies(layers)
}

// unpin releases the last pieces, until they come to so many bytes.
func (h *hostTier) unpin(bytes int) (err error) {
	for _, p := range slices.Backward(h.pieces) {
		if p.mem.Bytes == nil || bytes <= 0 {
			continue
		}
		if p.file == nil {
			err = cmp.Or(err, h.dev.FreePinned(p.mem))
		} else {
			err = cmp.Or(err, unregisterFile(h.dev, p.mem))
		}
		p.mem = device.Pinned{}
		h.pinned.Add(-int64(p.size))
		bytes -= p.size
	}
	return err
}

func (h *hostTier) close() error {
	err := h.unpin(int(h.pinned.Load()))
	h.pieces = nil
	return err
}

// class returns the second cache's slots for a layer, if it has any.
func (h *hostTier) class(layer int) *slotClass {
	if h.table == nil {
		return nil
	}
	return h.table.classOf[layer]
}

// step tells the second cache's policy of a step's misses. Seeing only those, it lets go of what
// stays in the arena, so the two tiers come to hold different experts.
func (h *hostTier) step(r Request, arena *slotTable) {
	class := h.class(r.Layer)
	if class == nil || class.roomy {
		return
	}
	h.missed = h.missed[:0]
	for _, e := range r.Experts {
		if arena.at(ExpertKey{r.Layer, e}) == nil {
			h.missed = append(h.missed, e)
		}
	}
	class.policy.Step(r.Layer, h.missed)
}

// find returns the second cache's slot that holds an expert whole, if any.
func (h *hostTier) find(k ExpertKey, version uint64) *expertSlot {
	if h.class(k.Layer) == nil {
		return nil
	}
	s := h.table.find(k, version)
	if s != nil && s.load != nil { // its load is for an arena slot that has been disowned
		h.table.drop(s)
		return nil
	}
	return s
}

// admit returns a pinned slot of the second cache to read an expert into, or nil to use the ring.
// A prompt sweeps over more than the tier holds, so it would gain nothing by evicting.
func (h *hostTier) admit(k ExpertKey, version uint64, bulk bool, stats *TierStats) *expertSlot {
	class := h.class(k.Layer)
	if class == nil {
		return nil
	}
	s := class.spare()
	if s == nil && !bulk {
		if s = h.table.victim(class, h.table.unpinned); s != nil {
			stats.Evictions++
		}
	}
	if s != nil {
		h.table.assign(s, k, version)
	}
	return s
}
