package host

import (
	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/internal/contract"
	"github.com/sluice/sluice/internal/sys/mmap"
	"github.com/sluice/sluice/internal/sys/sysmem"
)

// From checkedSize up an allocation is checked against the free RAM. The system grants mappings that
// it cannot back, and kills the process that fills them.
const checkedSize = 64 << 20

// Memory returns the free and the total RAM, within any control group limit or ulimit. The page cache
// counts as free, and so does an allocation until it is first written.
func (d *Device) Memory() (free, total int, err error) {
	if err := d.state.Err(); err != nil {
		return 0, 0, err
	}
	return sysmem.Available()
}

// Alloc maps n bytes.
func (d *Device) Alloc(n int) (device.Ptr, error) {
	mem, err := d.allocate(contract.Allocated, n)
	return mem.Ptr, err
}

// Free unmaps what Alloc returned.
func (d *Device) Free(p device.Ptr) error { return d.memory.Release(contract.Allocated, p) }

// AllocPinned maps n bytes. The CPU reaches any page, so they are not locked.
func (d *Device) AllocPinned(n int) (device.Pinned, error) { return d.allocate(contract.Pinned, n) }

// FreePinned unmaps what AllocPinned returned.
func (d *Device) FreePinned(p device.Pinned) error { return d.memory.Release(contract.Pinned, p.Ptr) }

// Register lets copies and kernels read a mapping, which stays the caller's.
func (d *Device) Register(mapping []byte) (device.Pinned, error) {
	if err := d.admit(contract.Mapping(mapping)); err != nil {
		return device.Pinned{}, err
	}
	return d.hold(contract.Registered, mapping, func() error { return nil })
}

// Unregister undoes Register.
func (d *Device) Unregister(p device.Pinned) error {
	return d.memory.Release(contract.Registered, p.Ptr)
}

// admit returns the verdict on a call's arguments or, if they are sound, on the device's state.
func (d *Device) admit(arguments error) error {
	if arguments != nil {
		return arguments
	}
	return d.state.Err()
}

func (d *Device) allocate(class contract.Class, n int) (device.Pinned, error) {
	if err := d.admit(contract.Size(n)); err != nil {
		return device.Pinned{}, err
	}
	if room := sysmem.Mappable(); n > room {
		return device.Pinned{}, errors.Wrapf(device.ErrOutOfMemory, "allocating %d bytes where ulimit -d or -v leaves %d", n, room)
	}
	if n >= checkedSize {
		if free, _, err := sysmem.Available(); err == nil && n > free {
			return device.Pinned{}, errors.Wrapf(device.ErrOutOfMemory, "allocating %d bytes with %d bytes of RAM free", n, free)
		}
	}
	mem, err := mmap.Anonymous(n)
	if err != nil {
		return device.Pinned{}, errors.Wrapf(device.ErrOutOfMemory, "mapping %d bytes: %v", n, err)
	}
	return d.hold(class, mem, func() error { return mmap.Unmap(mem) })
}

func (d *Device) hold(class contract.Class, mem []byte, release func() error) (device.Pinned, error) {
	p := contract.Address(mem)
	if err := d.memory.Add(contract.Holding{Class: class, Ptr: p, Bytes: mem, Release: release}); err != nil {
		return device.Pinned{}, err
	}
	return device.Pinned{Bytes: mem, Ptr: p}, nil
}
