package kerneltest

import (
	"math/bits"
	"sync"
	"testing"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/host"
)

// CPU returns the host for the length of a test. It hands out again the memory that it is given back, because
// in a virtual machine the suite would otherwise spend most of its time on page faults.
func CPU(tb testing.TB) device.Device {
	d := &recycler{Device: host.New(), lent: map[device.Ptr]device.Pinned{}, spare: map[int][]device.Pinned{}}
	tb.Cleanup(func() { _ = d.Close() })
	return d
}

// A recycler's memory is all pinned, which on the host is the same as any other. Close unmaps it.
type recycler struct {
	device.Device
	mu    sync.Mutex
	lent  map[device.Ptr]device.Pinned
	spare map[int][]device.Pinned // by size, a power of two
}

func (d *recycler) AllocPinned(n int) (mem device.Pinned, err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	size := 1 << bits.Len(uint(n-1))
	if spare := d.spare[size]; len(spare) > 0 {
		mem, d.spare[size] = spare[len(spare)-1], spare[:len(spare)-1]
	} else if mem, err = d.Device.AllocPinned(size); err != nil {
		return mem, err
	}
	d.lent[mem.Ptr] = mem
	return device.Pinned{Bytes: mem.Bytes[:n:n], Ptr: mem.Ptr}, nil
}

func (d *recycler) Alloc(n int) (device.Ptr, error) {
	mem, err := d.AllocPinned(n)
	return mem.Ptr, err
}

func (d *recycler) FreePinned(mem device.Pinned) error { return d.Free(mem.Ptr) }

func (d *recycler) Free(p device.Ptr) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	mem, ok := d.lent[p]
	if !ok {
		return d.Device.Free(p) // which says why not
	}
	delete(d.lent, p)
	d.spare[len(mem.Bytes)] = append(d.spare[len(mem.Bytes)], mem)
	return nil
}
