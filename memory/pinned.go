package memory

import (
	"sync/atomic"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
)

// A PinnedBuffer is page-locked host memory, which copies and kernels reach without staging.
// Goroutines may share one; ordering their accesses to its contents is up to them.
type PinnedBuffer struct {
	dev device.Device
	mem atomic.Pointer[device.Pinned] // nil once closed
}

// NewPinnedBuffer allocates a buffer with undefined contents. If the device refuses to pin that
// much, the error matches [device.ErrOutOfMemory].
func NewPinnedBuffer(dev device.Device, bytes int) (*PinnedBuffer, error) {
	if bytes <= 0 {
		return nil, errors.Errorf("a pinned buffer needs a positive size, not %d bytes", bytes)
	}
	mem, err := dev.AllocPinned(bytes)
	if err != nil {
		return nil, errors.Wrapf(err, "pinning %d bytes", bytes)
	}
	b := &PinnedBuffer{dev: dev}
	b.mem.Store(&mem)
	return b, nil
}

// Bytes returns the memory as the host sees it, or nil after Close.
func (b *PinnedBuffer) Bytes() []byte {
	if mem := b.mem.Load(); mem != nil {
		return mem.Bytes
	}
	return nil
}

// DevicePtr returns the address that kernels and copies use for Bytes()[0], or zero after Close.
func (b *PinnedBuffer) DevicePtr() device.Ptr {
	if mem := b.mem.Load(); mem != nil {
		return mem.Ptr
	}
	return 0
}

// Close releases the memory. The caller first waits for the work that uses it, and drops the
// slices that Bytes returned. Once it has succeeded, closing again does nothing.
func (b *PinnedBuffer) Close() error {
	mem := b.mem.Swap(nil)
	if mem == nil {
		return nil
	}
	if err := b.dev.FreePinned(*mem); err != nil {
		b.mem.Store(mem) // a call that fails has done nothing, so the memory is still ours
		return errors.Wrapf(err, "releasing %d pinned bytes", len(mem.Bytes))
	}
	return nil
}
