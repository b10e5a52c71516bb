package memory

import (
	"fmt"
	"sync"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
)

// A Ledger counts the bytes that heaps and workspace pools hold from a device, and can cap their
// sum. The expert arena is not on it. It is safe for concurrent use.
type Ledger struct {
	limit int // 0: none

	mu         sync.Mutex
	held, peak int
}

// NewLedger returns a ledger that refuses to go past limit bytes. A limit of 0 or less is none.
func NewLedger(limit int) *Ledger { return &Ledger{limit: max(limit, 0)} }

// Held returns the bytes held now, whether in use or kept for reuse.
func (l *Ledger) Held() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.held
}

// Peak returns the most that was ever held at once.
func (l *Ledger) Peak() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.peak
}

// charge books n bytes and calls alloc to get them; if that fails the booking is undone. Booking
// comes first so that two holders cannot both take the last bytes.
func (l *Ledger) charge(n int, alloc func() error) error {
	l.mu.Lock()
	if l.limit > 0 && n > l.limit-l.held {
		l.mu.Unlock()
		return device.ErrOutOfMemory
	}
	l.held += n
	l.mu.Unlock()

	if err := alloc(); err != nil {
		l.refund(n)
		return err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.peak = max(l.peak, l.held)
	return nil
}

func (l *Ledger) refund(n int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.held -= n
}

// allows returns how many of free bytes the limit leaves room for.
func (l *Ledger) allows(free int) int {
	if l.limit == 0 {
		return free
	}
	return min(free, l.limit-l.Held())
}

// refusal describes a request for device memory that could not be met.
func (l *Ledger) refusal(dev device.Device, wanted int) *OutOfMemoryError {
	free, _, _ := dev.Memory() // a device that cannot say has nothing to offer
	return &OutOfMemoryError{Wanted: wanted, Held: l.Held(), Free: l.allows(free)}
}

// An OutOfMemoryError reports a request that failed even after everything reclaimable was given
// back. It matches [device.ErrOutOfMemory].
type OutOfMemoryError struct {
	Wanted int // the size of the request
	Held   int // what the ledger held
	Free   int // what could still be had: the least that the device and the limits leave
}

func (e *OutOfMemoryError) Error() string {
	return fmt.Sprintf("%v: wanted %d bytes, with %d held and %d free", device.ErrOutOfMemory, e.Wanted, e.Held, e.Free)
}

// Unwrap returns [device.ErrOutOfMemory].
func (e *OutOfMemoryError) Unwrap() error { return device.ErrOutOfMemory }

// maxRequest is past any machine's memory, and small enough to round and multiply.
const maxRequest = int(^uint(0) >> 6)

// checkRequest refuses sizes that no device could serve.
func (l *Ledger) checkRequest(dev device.Device, n int) error {
	switch {
	case n < 0:
		return errors.Errorf("cannot allocate a negative size, %d bytes", n)
	case n > maxRequest:
		return l.refusal(dev, n)
	}
	return nil
}
