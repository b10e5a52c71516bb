package devicetest

import (
	"math"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/internal/contract"
)

type budget struct{ limit, used, count int }

func (b *budget) set(limit int) {
	b.limit = limit
	if limit < 0 {
		b.limit = math.MaxInt
	}
}

type holding struct {
	class      contract.Class
	size, call int
}

// LimitMemory refuses allocations that would take device memory past a total, which Memory then
// reports as the device's size. A negative total lifts the limit.
func (f *Faulty) LimitMemory(bytes int) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.device.set(bytes)
}

// LimitPinned refuses to pin or register past a total. A negative total lifts the limit.
func (f *Faulty) LimitPinned(bytes int) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.pinned.set(bytes)
}

// Memory implements [device.Device].
func (f *Faulty) Memory() (free, total int, err error) {
	if _, err := f.call("Memory"); err != nil {
		return 0, 0, err
	}
	free, total, err = f.inner.Memory()
	f.mu.Lock()
	defer f.mu.Unlock()
	return max(min(free, f.device.limit-f.device.used), 0), min(total, f.device.limit), err
}

// Alloc implements [device.Device].
func (f *Faulty) Alloc(n int) (device.Ptr, error) {
	mem, err := f.obtain("Alloc", contract.Allocated, n, func() (device.Pinned, error) {
		p, err := f.inner.Alloc(n)
		return device.Pinned{Ptr: p}, err
	})
	return mem.Ptr, err
}

// AllocPinned implements [device.Device].
func (f *Faulty) AllocPinned(n int) (device.Pinned, error) {
	return f.obtain("AllocPinned", contract.Pinned, n, func() (device.Pinned, error) { return f.inner.AllocPinned(n) })
}

// Register implements [device.Device].
func (f *Faulty) Register(mapping []byte) (device.Pinned, error) {
	return f.obtain("Register", contract.Registered, len(mapping), func() (device.Pinned, error) { return f.inner.Register(mapping) })
}

// Free implements [device.Device].
func (f *Faulty) Free(p device.Ptr) error {
	return f.release(p, func() error { return f.inner.Free(p) })
}

// FreePinned implements [device.Device].
func (f *Faulty) FreePinned(mem device.Pinned) error {
	return f.release(mem.Ptr, func() error { return f.inner.FreePinned(mem) })
}

// Unregister implements [device.Device].
func (f *Faulty) Unregister(mem device.Pinned) error {
	return f.release(mem.Ptr, func() error { return f.inner.Unregister(mem) })
}

func (f *Faulty) budgetOf(class contract.Class) *budget {
	if class == contract.Allocated {
		return &f.device
	}
	return &f.pinned
}

// obtain and release hold the lock over the inner call, so that the books agree with the inner
// device even when it hands a freed address straight to another goroutine.
func (f *Faulty) obtain(method string, class contract.Class, n int, get func() (device.Pinned, error)) (device.Pinned, error) {
	call, err := f.call(method)
	if err != nil {
		return device.Pinned{}, err
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	b := f.budgetOf(class)
	if n > b.limit-b.used {
		return device.Pinned{}, errors.Wrapf(device.ErrOutOfMemory, "%s of %d bytes, with %d of %d in use", class, n, b.used, b.limit)
	}
	mem, err := get()
	if err == nil {
		f.memory[mem.Ptr] = holding{class, n, call}
		b.used += n
		b.count++
	}
	return mem, err
}

func (f *Faulty) release(p device.Ptr, put func() error) error {
	f.quiesce()
	f.mu.Lock()
	defer f.mu.Unlock()
	if err := put(); err != nil {
		return err
	}
	if h, ok := f.memory[p]; ok {
		delete(f.memory, p)
		b := f.budgetOf(h.class)
		b.used -= h.size
		b.count--
	}
	return nil
}
