// Package contract holds the rules that every device enforces in the same way.
package contract

import (
	"os"
	"unsafe"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
)

// Errors for a stream or an event that cannot be used.
var (
	ErrStreamClosed = errors.WithMessage(device.ErrClosed, "stream")
	ErrEventClosed  = errors.WithMessage(device.ErrClosed, "event")
	ErrForeignEvent = errors.New("the event belongs to another device")
)

// Address returns the host address of b's first byte.
func Address(b []byte) device.Ptr {
	return device.Ptr(uintptr(unsafe.Pointer(unsafe.SliceData(b))))
}

// Size checks the size of an allocation.
func Size(n int) error {
	if n <= 0 {
		return errors.Errorf("an allocation needs a positive size, not %d bytes", n)
	}
	return nil
}

// Mapping checks the argument of Register.
func Mapping(b []byte) error {
	if len(b) == 0 || Address(b)%device.Ptr(os.Getpagesize()) != 0 {
		return errors.Errorf("cannot register %d bytes at %#x: a mapping is not empty and starts at a page boundary", len(b), Address(b))
	}
	return nil
}

// Priority checks the argument of NewStream.
func Priority(p device.Priority) error {
	if p != device.Normal && p != device.High {
		return errors.Errorf("unknown stream priority %d", p)
	}
	return nil
}

// Copy checks the arguments of a copy. One of no bytes may have any addresses.
func Copy(dst, src device.Ptr, n int) error {
	switch {
	case n < 0 || n > 0 && (dst == 0 || src == 0):
		return errors.Errorf("cannot copy %d bytes from %#x to %#x", n, src, dst)
	case dst < src.Add(n) && src < dst.Add(n):
		return errors.Errorf("cannot copy %d bytes from %#x to %#x: the ranges overlap", n, src, dst)
	}
	return nil
}

// Fill checks the arguments of a fill. One of no bytes may have any address.
func Fill(dst device.Ptr, n int) error {
	if n < 0 || n > 0 && dst == 0 {
		return errors.Errorf("cannot fill %d bytes at %#x", n, dst)
	}
	return nil
}

// Kernels checks that each kernel has the form that a kind of device runs.
func Kernels(kind device.Kind, kernels []device.Kernel) error {
	for i := range kernels {
		switch k := &kernels[i]; {
		case kind == device.CPU && k.Run == nil:
			return errors.Errorf("kernel %q has no Run function, which a CPU needs", k.Name)
		case kind == device.CUDA && k.Module == nil:
			return errors.Errorf("kernel %q has no Module, which a GPU needs", k.Name)
		}
	}
	return nil
}
