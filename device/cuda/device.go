//go:build gpu

package cuda

// #cgo CFLAGS: -I/usr/local/cuda/include
// #cgo LDFLAGS: -lcuda
// #include "driver.h"
import "C"

import (
	stderrors "errors"
	"os"
	"runtime"
	"sync"
	"unsafe"

	"github.com/pkg/errors"
	"gorgonia.org/cu"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/internal/contract"
)

const (
	minCapability     = 75
	overlapCapability = 90
)

type gpu struct {
	context      cu.CUContext
	handle       C.handle     // the context again, for driver.c
	release      func() error // gives the context back
	info         device.Info
	highPriority int
	noRegister   error    // why Register refuses every mapping
	batch        C.handle // see sluice_find_batch

	state  contract.State
	memory contract.Holdings
	mapped mappings

	mu      sync.Mutex
	modules map[*device.Module]func() (C.CUmodule, error)
}

func open(ordinal int) (device.Device, error) {
	count, err := cu.NumDevices()
	if err != nil {
		return nil, errors.Wrap(named(err), "counting GPUs")
	}
	if ordinal < 0 || ordinal >= count {
		return nil, errors.Errorf("there is no GPU %d: this machine has %d, counted from 0", ordinal, count)
	}
	card := cu.Device(ordinal)
	context, err := card.RetainPrimaryCtx()
	if err != nil {
		return nil, errors.Wrapf(named(err), "opening GPU %d", ordinal)
	}
	return newGPU(context, card.ReleasePrimaryCtx)
}

// Adopt returns a device that works in a context of the caller's, so that addresses are valid on
// both sides. Closing the device releases what the device made and leaves the context alive.
func Adopt(context cu.CUContext) (device.Device, error) {
	if context == (cu.CUContext{}) {
		return nil, errors.New("cannot adopt a context that was never made or has been destroyed")
	}
	return newGPU(context, func() error { return nil })
}

func newGPU(context cu.CUContext, release func() error) (device.Device, error) {
	g := &gpu{context: context, release: release, modules: make(map[*device.Module]func() (C.CUmodule, error))}
	if err := g.do(g.describe); err != nil {
		return nil, stderrors.Join(errors.Wrap(err, "opening the GPU"), release())
	}
	return g, nil
}

func (g *gpu) describe() error {
	var context C.CUcontext
	if err := status(C.cuCtxGetCurrent(&context)); err != nil { //nolint:gocritic // it sees the code that cgo generates
		return err
	}
	g.handle = C.handle(uintptr(unsafe.Pointer(context)))
	card, err := cu.CurrentDevice()
	if err != nil {
		return err
	}
	name, err := card.Name()
	if err != nil {
		return err
	}
	attribute := func(a cu.DeviceAttribute) (value int) {
		if err == nil {
			value, err = card.Attribute(a)
		}
		return value
	}
	g.info = device.Info{
		Name: name, Kind: device.CUDA,
		Integrated: attribute(cu.Integrated) != 0,
		Processors: attribute(cu.MultiprocessorCount),
		Capability: 10*attribute(cu.ComputeCapabilityMajor) + attribute(cu.ComputeCapabilityMinor),
		MaxShared:  attribute(C.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
	}
	g.batch = C.sluice_find_batch()
	module, _ := os.ReadFile("/proc/driver/nvidia/version") // not every system has it
	g.noRegister = checkRegister(attribute(C.CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED) != 0, cu.Version(), string(module))
	if err != nil {
		return err
	}
	if c := g.info.Capability; c < minCapability {
		return errors.Errorf("%s has compute capability %d.%d, and 7.5 is the least that works", g.info.Name, c/10, c%10)
	}
	_, g.highPriority, err = cu.StreamPriorityRange()
	return err
}

func (g *gpu) Info() device.Info { return g.info }

func (g *gpu) Close() error {
	if !g.state.Close() {
		return nil
	}
	return stderrors.Join(g.memory.Close(), g.unloadModules(), released(named(g.release())))
}

// do runs driver calls on a usable device.
func (g *gpu) do(calls func() error) error {
	if err := g.state.Err(); err != nil {
		return err
	}
	return g.inContext(calls)
}

// inContext runs driver calls on one thread with the context current, and then restores the
// thread's own.
func (g *gpu) inContext(calls func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := cu.PushCurrentCtx(g.context); err != nil {
		return g.observe(named(err))
	}
	err := calls()
	_, _ = cu.PopCurrentCtx() // fails only on a lost context, which the next call reports
	return g.observe(named(err))
}

// undo runs a driver call that releases something, whatever state the device is in.
func (g *gpu) undo(call func() error) error { return released(g.inContext(call)) }

// released counts a release on a lost context as done: nothing more can be done about it.
func released(err error) error {
	if errors.Is(err, device.ErrContextPoisoned) {
		return nil
	}
	return err
}

// observe remembers an error that means that the context is lost.
func (g *gpu) observe(err error) error {
	if errors.Is(err, device.ErrContextPoisoned) {
		return g.state.Poison(err)
	}
	return err
}

// check turns the result of a call to driver.c into an error.
func (g *gpu) check(result C.CUresult) error {
	if result == C.CUDA_SUCCESS {
		return nil
	}
	return g.observe(driverError(result))
}
