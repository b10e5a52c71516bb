//go:build gpu

package cuda

// #include "driver.h"
import "C"

import (
	"cmp"
	stderrors "errors"
	"unsafe"

	"github.com/pkg/errors"
	"gorgonia.org/cu"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/internal/contract"
)

// padded rounds a size up to the widest load that a kernel makes, which may straddle the end.
func padded(n int) C.size_t { return (C.size_t(n) + 15) &^ 15 }

func (g *gpu) Memory() (free, total int, err error) {
	err = g.do(func() error {
		f, t, err := cu.MemInfo()
		free, total = int(f), int(t)
		return err
	})
	return free, total, errors.Wrap(err, "asking for the GPU's free memory")
}

func (g *gpu) Alloc(n int) (device.Ptr, error) {
	if err := contract.Size(n); err != nil {
		return 0, err
	}
	var p cu.DevicePtr
	if err := g.do(func() (err error) { p, err = cu.MemAlloc(int64(padded(n))); return err }); err != nil {
		return 0, errors.Wrapf(err, "allocating %d bytes on the GPU", n)
	}
	free := func() error { return g.undo(func() error { return cu.MemFree(p) }) }
	if err := g.memory.Add(contract.Holding{Class: contract.Allocated, Ptr: device.Ptr(p), Release: free}); err != nil {
		return 0, err
	}
	return device.Ptr(p), nil
}

func (g *gpu) Free(p device.Ptr) error { return g.memory.Release(contract.Allocated, p) }

func (g *gpu) AllocPinned(n int) (device.Pinned, error) {
	if err := contract.Size(n); err != nil {
		return device.Pinned{}, err
	}
	var p unsafe.Pointer
	if err := g.do(func() error { return status(C.cuMemHostAlloc(&p, padded(n), C.CU_MEMHOSTALLOC_DEVICEMAP)) }); err != nil { //nolint:gocritic // it sees the code that cgo generates
		return device.Pinned{}, refused(err, n)
	}
	return g.holdPinned(contract.Pinned, unsafe.Slice((*byte)(p), n), func() error { return cu.MemFreeHost(p) })
}

func (g *gpu) FreePinned(mem device.Pinned) error { return g.memory.Release(contract.Pinned, mem.Ptr) }

func (g *gpu) Register(mapping []byte) (device.Pinned, error) {
	if err := cmp.Or(contract.Mapping(mapping), g.state.Err(), g.noRegister); err != nil {
		return device.Pinned{}, err
	}
	p, flags := unsafe.Pointer(&mapping[0]), C.uint(C.CU_MEMHOSTREGISTER_DEVICEMAP|C.CU_MEMHOSTREGISTER_READ_ONLY)
	if err := g.do(func() error { return status(C.cuMemHostRegister(p, C.size_t(len(mapping)), flags)) }); err != nil {
		return device.Pinned{}, refused(err, len(mapping))
	}
	mem, err := g.holdPinned(contract.Registered, mapping, func() error { return status(C.cuMemHostUnregister(p)) })
	if err == nil {
		g.mapped.add(mem)
	}
	return mem, err
}

func (g *gpu) Unregister(mem device.Pinned) error {
	g.mapped.remove(mem.Ptr)
	return g.memory.Release(contract.Registered, mem.Ptr)
}

// holdPinned finds the GPU's address for memory that has just been pinned.
func (g *gpu) holdPinned(class contract.Class, mem []byte, unpin func() error) (device.Pinned, error) {
	release := func() error { return g.undo(unpin) }
	var p C.CUdeviceptr
	if err := g.do(func() error { return status(C.cuMemHostGetDevicePointer(&p, unsafe.Pointer(&mem[0]), 0)) }); err != nil {
		return device.Pinned{}, stderrors.Join(refused(err, len(mem)), release())
	}
	if err := g.memory.Add(contract.Holding{Class: class, Ptr: device.Ptr(p), Bytes: mem, Release: release}); err != nil {
		return device.Pinned{}, err
	}
	return device.Pinned{Bytes: mem, Ptr: device.Ptr(p)}, nil
}

// refused explains a failure to pin. Systems refuse with several codes, depending on the kernel
// and the file system, and a caller treats them all as it would a lack of memory.
func refused(err error, n int) error {
	var code driverError
	if errors.As(err, &code) {
		switch code {
		case C.CUDA_ERROR_INVALID_VALUE, C.CUDA_ERROR_OPERATING_SYSTEM, C.CUDA_ERROR_NOT_PERMITTED, C.CUDA_ERROR_NOT_SUPPORTED:
			err = errors.Wrap(device.ErrOutOfMemory, code.Error())
		}
	}
	return errors.Wrapf(err, "the driver refused to pin %d bytes", n)
}
