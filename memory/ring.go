package memory

import (
	"sync"
	"time"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/sys/spin"
)

const (
	maxRingSlots = 256
	// A ring slot is as large as an expert, up to this. Larger experts pass through in turns.
	maxRingSlotBytes = 8 << 20
)

// A Ring is the pinned memory through which experts pass from their source to a discrete device.
//
// Its slots are cut into cells that each hold one range of an expert. Readers take cells in the
// order they were last sent, and rewrite one only after its copy has landed.
type Ring struct {
	dev      device.Device
	mem      device.Pinned
	slots    int
	cellSize int
	cells    chan ringCell
	copies   *streamClock

	spin    time.Duration
	sending sync.Mutex
}

type ringCell struct {
	offset int
	sent   tick
}

// newRing pins a ring for experts of the given size, or as much of one as the device allows.
func newRing(dev device.Device, copies *streamClock, slots, expertSize int, cfg *arenaConfig) (*Ring, error) {
	r := &Ring{dev: dev, copies: copies, spin: cfg.tuning.spin}
	r.slots = padTo(min(max(slots, 2), maxRingSlots), 2)
	r.cellSize = min(expertSize, cfg.tuning.rangeSize)
	perSlot := (min(expertSize, maxRingSlotBytes) + r.cellSize - 1) / r.cellSize
	wanted := r.slots * perSlot * r.cellSize
	for {
		var err error
		if r.mem, err = dev.AllocPinned(r.slots * perSlot * r.cellSize); err == nil {
			break
		}
		switch refused := errors.Is(err, device.ErrOutOfMemory); {
		case refused && r.slots > 2:
			r.slots = padTo(r.slots/2, 2)
		case refused && perSlot > 1:
			perSlot /= 2
		case refused && r.cellSize > device.Alignment:
			r.cellSize = padTo(r.cellSize/2, device.Alignment)
		default:
			return nil, errors.Wrapf(err, "pinning a ring of %d bytes", r.slots*perSlot*r.cellSize)
		}
	}
	if r.Bytes() < wanted {
		cfg.log.Warn("pinning was refused, so the ring is smaller and there is no host tier", "wanted", wanted, "pinned", r.Bytes())
		cfg.hostBytes = 0 // there is no more to be had
	}
	r.cells = make(chan ringCell, r.slots*perSlot)
	for i := range cap(r.cells) {
		r.cells <- ringCell{offset: i * r.cellSize}
	}
	return r, nil
}

// Slots returns how many slots the ring has: an even count, and zero for a nil ring.
func (r *Ring) Slots() int {
	if r == nil {
		return 0
	}
	return r.slots
}

// Bytes returns how much memory the ring pins, which is zero for a nil ring.
func (r *Ring) Bytes() int {
	if r == nil {
		return 0
	}
	return len(r.mem.Bytes)
}

// take returns a cell that may be written. Even after an error, the caller must put it back.
func (r *Ring) take() (ringCell, error) {
	cell := <-r.cells
	return cell, cell.sent.sync()
}

// put returns a cell whose copy, if it has one, has been queued.
func (r *Ring) put(cell ringCell) {
	cell.sent = r.copies.next()
	r.cells <- cell
}

// send queues a reader's copy. Readers take turns here, awake, as the driver would have them take
// turns asleep.
func (r *Ring) send(dst, src device.Ptr, n int) error {
	spin.Lock(r.spin, &r.sending)
	defer r.sending.Unlock()
	return r.copies.stream.Copy(dst, src, n)
}

func (r *Ring) close() error {
	if r == nil {
		return nil
	}
	return r.dev.FreePinned(r.mem)
}
