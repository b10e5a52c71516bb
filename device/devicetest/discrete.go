package devicetest

import (
	stderrors "errors"
	"fmt"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/internal/contract"
)

// garbage fills fresh memory. It is a NaN in every float format, and -1 as an integer.
const garbage = 0xff

// Discrete makes a CPU device pose as a GPU with memory of its own. It is not Integrated, its
// device addresses fault when the host touches them, and fresh memory holds NaNs. Pinned memory
// stays within the host's reach.
//
// Work is checked when it runs: an address that has been freed by then, or a range that leaves its
// allocation, poisons the device. Only a kernel may reach past the end, to the next multiple of 16
// bytes. Discrete panics if d is not of kind CPU.
func Discrete(d device.Device) device.Device {
	if info := d.Info(); info.Kind != device.CPU {
		panic(fmt.Sprintf("devicetest: Discrete needs a CPU device, not %s", info.Name))
	}
	return &discrete{Device: d}
}

type discrete struct {
	device.Device
	space addressSpace
}

func (d *discrete) Info() device.Info {
	info := d.Device.Info()
	info.Name, info.Integrated = "discrete "+info.Name, false
	return info
}

func (d *discrete) Alloc(n int) (device.Ptr, error) {
	backing, err := d.Device.Alloc(n)
	if err != nil {
		return 0, err
	}
	var p device.Ptr
	if err = d.spoil(backing, n); err == nil {
		p, err = d.space.hide(region{class: contract.Allocated, backing: backing, size: n})
	}
	if err != nil {
		return 0, stderrors.Join(err, d.Device.Free(backing))
	}
	return p, nil
}

func (d *discrete) spoil(backing device.Ptr, n int) error {
	s, err := d.Device.NewStream(device.Normal)
	if err != nil {
		return err
	}
	return stderrors.Join(s.Fill(backing, garbage, n), s.Close())
}

func (d *discrete) Free(p device.Ptr) error {
	return d.space.remove(contract.Allocated, p, d.Device.Free)
}

// AllocPinned keeps the inner address, as a GPU with unified addressing does.
func (d *discrete) AllocPinned(n int) (device.Pinned, error) {
	mem, err := d.Device.AllocPinned(n)
	if err != nil {
		return device.Pinned{}, err
	}
	fill(mem.Bytes, garbage)
	d.space.expose(region{class: contract.Pinned, start: mem.Ptr, backing: mem.Ptr, size: n})
	return mem, nil
}

func (d *discrete) FreePinned(mem device.Pinned) error {
	return d.space.remove(contract.Pinned, mem.Ptr, func(device.Ptr) error { return d.Device.FreePinned(mem) })
}

// Register gives the mapping a new address, as some GPUs do.
func (d *discrete) Register(mapping []byte) (device.Pinned, error) {
	mem, err := d.Device.Register(mapping)
	if err != nil {
		return device.Pinned{}, err
	}
	p, err := d.space.hide(region{class: contract.Registered, backing: mem.Ptr, size: len(mapping)})
	if err != nil {
		return device.Pinned{}, stderrors.Join(err, d.Device.Unregister(mem))
	}
	return device.Pinned{Bytes: mem.Bytes, Ptr: p}, nil
}

func (d *discrete) Unregister(mem device.Pinned) error {
	return d.space.remove(contract.Registered, mem.Ptr, func(backing device.Ptr) error {
		return d.Device.Unregister(device.Pinned{Bytes: mem.Bytes, Ptr: backing})
	})
}

func (d *discrete) NewStream(priority device.Priority) (device.Stream, error) {
	s, err := d.Device.NewStream(priority)
	if err != nil {
		return nil, err
	}
	return &discreteStream{s, d}, nil
}

// A discreteStream turns copies and fills into kernels, so that their addresses too are looked up
// when they run and not when they are queued.
type discreteStream struct {
	device.Stream
	dev *discrete
}

func (s *discreteStream) Device() device.Device { return s.dev }

func (s *discreteStream) Copy(dst, src device.Ptr, n int) error {
	if err := contract.Copy(dst, src, n); err != nil {
		return err
	}
	return s.Stream.Launch(device.Kernel{Name: "copy", Run: func(h device.Host) {
		v := view{h, &s.dev.space}
		copy(v.bytes(dst, n, copyTo), v.bytes(src, n, copyFrom))
	}})
}

func (s *discreteStream) Fill(dst device.Ptr, value byte, n int) error {
	if err := contract.Fill(dst, n); err != nil {
		return err
	}
	return s.Stream.Launch(device.Kernel{Name: "fill", Run: func(h device.Host) {
		fill(view{h, &s.dev.space}.bytes(dst, n, copyTo), value)
	}})
}

func (s *discreteStream) Launch(kernels ...device.Kernel) error {
	if err := contract.Kernels(device.CPU, kernels); err != nil {
		return err
	}
	translated := make([]device.Kernel, len(kernels))
	for i := range kernels {
		run := kernels[i].Run
		translated[i] = device.Kernel{Name: kernels[i].Name, Run: func(h device.Host) { run(view{h, &s.dev.space}) }}
	}
	return s.Stream.Launch(translated...)
}

// A view is the CPU as a kernel on a discrete device sees it.
type view struct {
	device.Host
	space *addressSpace
}

func (v view) Bytes(p device.Ptr, n int) []byte { return v.bytes(p, n, inKernel) }

func (v view) bytes(p device.Ptr, n int, how access) []byte {
	if n == 0 {
		return nil
	}
	backing, err := v.space.translate(p, n, how)
	if err != nil {
		panic(err) // which is how a kernel poisons its device
	}
	return v.Host.Bytes(backing, n)
}

func fill(b []byte, value byte) {
	for n := copy(b, []byte{value}); n < len(b); n *= 2 {
		copy(b[n:], b[:n])
	}
}
