package memory

import (
	"cmp"
	"slices"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
)

// ArenaShape sums up the pages that relocation works on, which are neither small nor dedicated.
// After a plan that found nothing, the heap tries none again for the same reason until the shape
// changes or Cleanup is called.
type ArenaShape struct {
	CurrentPages  int `json:"current_pages"`
	OutdatedPools int `json:"outdated_pools"`
	OutdatedPages int `json:"outdated_pages"`
	// OutdatedGuarded counts the outdated pages that a guard or a use keeps in place.
	OutdatedGuarded int `json:"outdated_guarded"`
}

// Shape returns the heap's present shape.
func (h *Heap) Shape() ArenaShape {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.shape()
}

func (h *Heap) shape() ArenaShape {
	shape := ArenaShape{CurrentPages: len(h.current.pages), OutdatedPools: len(h.outdated)}
	for _, pool := range h.outdated {
		shape.OutdatedPages += len(pool.pages)
		for _, p := range pool.pages {
			if p.holds > 0 {
				shape.OutdatedGuarded++
			}
		}
	}
	return shape
}

// Cleanup releases empty pages, then empties outdated and sparse ones, and returns the bytes that
// it moved. It copies on s, or on a stream of its own if s is nil, and waits only for that stream
// and those that touched the pages concerned. It passes over pages that a guard or a use holds.
//
// Whatever the error, every block keeps its contents. An [*OutOfMemoryError] means only that some
// outdated page stays for want of room to move its blocks to.
func (h *Heap) Cleanup(s device.Stream) (moved int, err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.closed {
		return 0, errHeapClosed
	}
	clear(h.fruitless)
	if _, err := h.trim(); err != nil {
		return 0, err
	}
	return h.relocate(s, onRequest)
}

// relocate does what the trigger calls for, unless that is known to be nothing.
func (h *Heap) relocate(s device.Stream, trigger relocationTrigger) (moved int, err error) {
	if shape, ok := h.fruitless[trigger]; h.cfg.NoRelocation || ok && shape == h.shape() {
		return 0, nil
	}
	allowance := 0
	if trigger != underPressure {
		if err := h.callOut(h.cfg.DropGuards); err != nil {
			return 0, errors.WithMessage(err, "dropping guards before relocation")
		}
		allowance = h.current.pageSize
	}
	moved, refused, err := h.relocateInRounds(s, trigger, allowance)
	if err != nil {
		return moved, errors.WithMessage(err, "relocating")
	}
	shape := h.shape()
	h.fruitless[trigger] = shape
	if refused > 0 && shape.OutdatedPages > shape.OutdatedGuarded {
		return moved, h.refusal(refused)
	}
	return moved, nil
}

// relocateInRounds plans, copies and commits until a plan finds nothing. A round takes one new
// page at most and releases the pages that it empties, so the heap never holds two copies of
// everything. Refused is the size of the last new page that could not be had, if any.
func (h *Heap) relocateInRounds(s device.Stream, trigger relocationTrigger, allowance int) (moved, refused int, err error) {
	for {
		snapshot := h.snapshot()
		plan := planRelocation(snapshot.pages, trigger, allowance)
		h.stats.Plans++
		if len(plan.moves) == 0 {
			if refused == 0 || trigger == underPressure {
				return moved, refused, nil
			}
			trigger, allowance = underPressure, 0 // memory is short after all, so use every hole
			continue
		}
		n, err := h.carryOut(plan, snapshot, s)
		if moved += n; isOutOfMemory(err) && plan.newPage > 0 {
			refused, allowance = plan.newPage, plan.newPage/2
		} else if err != nil {
			return moved, refused, err
		}
	}
}

// A heapSnapshot is what a plan reads, and the spans that its indices stand for.
type heapSnapshot struct {
	pages         []pageSnapshot
	blocks, holes [][]*heapSpan
}

func (h *Heap) snapshot() (snap heapSnapshot) {
	sizes := func(spans []*heapSpan) (sizes []int) {
		for _, s := range spans {
			sizes = append(sizes, s.size)
		}
		return sizes
	}
	for _, pool := range append([]*heapPool{h.current}, h.outdated...) {
		for _, p := range pool.pages {
			blocks := slices.DeleteFunc(slices.Collect(p.spans()), func(s *heapSpan) bool { return s.block == nil })
			slices.SortStableFunc(blocks, func(a, b *heapSpan) int { return cmp.Compare(b.size, a.size) })
			snap.blocks, snap.holes = append(snap.blocks, blocks), append(snap.holes, slices.Clone(p.holes))
			snap.pages = append(snap.pages, pageSnapshot{
				outdated: pool.draining, held: p.holds > 0, live: p.live,
				blocks: sizes(blocks), holes: sizes(p.holes),
			})
		}
	}
	return snap
}

// A heapMove is a block that has two spans for the moment. Its handle still resolves to from.
type heapMove struct{ from, to *heapSpan }

// A relocation goes through these types in turn, and each is made only from the one before, so no
// block can be committed to a place that its bytes have not reached.
type (
	reservedMoves struct{ moves []heapMove }  // the new places are set aside
	landedMoves   struct{ landed []heapMove } // the bytes are in both places, and no work is queued on either
)

func (h *Heap) carryOut(plan relocationPlan, snap heapSnapshot, s device.Stream) (moved int, err error) {
	line, err := h.copyLine(s)
	if err != nil {
		return 0, err
	}
	reserved, err := h.reserve(plan, snap, line)
	if err != nil {
		return 0, err
	}
	landed, err := reserved.copyOn(line)
	if err != nil {
		h.abandon(reserved, line)
		return 0, err
	}
	return h.commit(landed)
}

// copyLine returns the timeline of s or, if s is nil, of the heap's own stream.
func (h *Heap) copyLine(s device.Stream) (*timeline, error) {
	if s == nil && h.ownStream == nil {
		own, err := h.dev.NewStream(device.Normal)
		if err != nil {
			return nil, errors.Wrap(err, "making a stream")
		}
		h.ownStream = own
	}
	return h.lines.of(cmp.Or(s, h.ownStream)), nil
}

func (h *Heap) reserve(plan relocationPlan, snap heapSnapshot, line *timeline) (r reservedMoves, err error) {
	var newHole *heapSpan
	if plan.newPage > 0 {
		p, err := h.addPage(h.current, plan.newPage)
		if err != nil {
			return r, err
		}
		newHole, p.home = p.first, line
	}
	for _, m := range plan.moves {
		from, hole := snap.blocks[m.from.page][m.from.span], newHole
		if m.to != theNewPage {
			hole = snap.holes[m.to.page][m.to.span]
		}
		r.moves = append(r.moves, heapMove{from, h.carve(hole, from.size, from.block)})
	}
	return r, nil
}

// copyOn copies every block, after all the work on its old and its new place, and waits.
func (r reservedMoves) copyOn(line *timeline) (landedMoves, error) {
	for _, m := range r.moves {
		for _, before := range [...]touches{m.from.touches(), m.to.former} {
			if err := line.follow(before); err != nil {
				return landedMoves{}, err
			}
		}
		if err := line.stream.Copy(m.to.ptr(), m.from.ptr(), m.from.block.n); err != nil {
			return landedMoves{}, errors.Wrapf(err, "copying a block of %d bytes", m.from.block.n)
		}
	}
	if err := line.sync(); err != nil {
		return landedMoves{}, errors.Wrap(err, "waiting for the copies")
	}
	return landedMoves{r.moves}, nil
}

// abandon gives up the new places. Some of the copies may yet run, so both ends remember them.
func (h *Heap) abandon(r reservedMoves, line *timeline) {
	copies := touch{line, line.now}
	for _, m := range r.moves {
		if b := m.from.block; len(b.users) > 0 {
			b.users.add(copies)
		} else {
			m.from.former.add(copies)
		}
		m.to.former.add(copies)
		h.vacate(m.to)
	}
}

// commit points the handles at the new places, and releases the pages that they have left.
func (h *Heap) commit(l landedMoves) (moved int, first error) {
	for _, m := range l.landed {
		b, p := m.from.block, m.from.page
		b.span, b.users = m.to, b.users[:0]
		m.from.former, m.to.former = m.from.former[:0], m.to.former[:0]
		moved += b.n
		if h.vacate(m.from); p.live == 0 {
			first = cmp.Or(first, h.releasePage(p))
		}
	}
	h.stats.MovedBytes += moved
	return moved, first
}
