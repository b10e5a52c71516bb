package contract

import (
	stderrors "errors"
	"sync"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
)

// Class says how memory was obtained, and so which call releases it.
type Class string

// The classes of memory.
const (
	Allocated  Class = "device allocation"
	Pinned     Class = "pinned allocation"
	Registered Class = "registered mapping"
)

// A Holding is a range of memory that a device has handed out.
type Holding struct {
	Class   Class
	Ptr     device.Ptr
	Bytes   []byte // nil if the host cannot reach it
	Release func() error
}

// Holdings is all the memory that a device has handed out. The zero value is empty.
type Holdings struct {
	mu     sync.Mutex
	live   map[device.Ptr]Holding
	closed bool
}

// Add takes charge of h. If it refuses, it has released h.
func (hs *Holdings) Add(h Holding) error {
	hs.mu.Lock()
	defer hs.mu.Unlock()
	if err := hs.admit(h); err != nil {
		return stderrors.Join(err, h.Release())
	}
	if hs.live == nil {
		hs.live = make(map[device.Ptr]Holding)
	}
	hs.live[h.Ptr] = h
	return nil
}

func (hs *Holdings) admit(h Holding) error {
	if hs.closed {
		return errDeviceClosed
	}
	if h.Class != Registered {
		return nil
	}
	for _, other := range hs.live {
		if h.Ptr < other.Ptr.Add(len(other.Bytes)) && other.Ptr < h.Ptr.Add(len(h.Bytes)) {
			return errors.Errorf("cannot register %d bytes at %#x: they overlap the %s at %#x", len(h.Bytes), h.Ptr, other.Class, other.Ptr)
		}
	}
	return nil
}

// Release releases the holding that starts at p.
func (hs *Holdings) Release(class Class, p device.Ptr) error {
	hs.mu.Lock()
	defer hs.mu.Unlock()
	if hs.closed {
		return errDeviceClosed
	}
	h := hs.live[p]
	if h.Class != class {
		return errors.Errorf("cannot release %#x: no live %s starts there", p, class)
	}
	if err := h.Release(); err != nil {
		return errors.Wrapf(err, "releasing the %s at %#x", class, p)
	}
	delete(hs.live, p)
	return nil
}

// Close releases whatever is left.
func (hs *Holdings) Close() (err error) {
	hs.mu.Lock()
	defer hs.mu.Unlock()
	for _, h := range hs.live {
		err = stderrors.Join(err, h.Release())
	}
	hs.live, hs.closed = nil, true
	return err
}
