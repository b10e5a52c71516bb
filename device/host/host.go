// Package host implements [device.Device] on the CPU.
//
// It behaves as a GPU does. Each stream is a goroutine that runs its work while the caller goes
// on, memory lies outside Go's heap, and a kernel that panics or touches unmapped memory poisons
// the device and leaves the process alive.
package host

import (
	"runtime"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/internal/contract"
)

// A Device is the CPU. Its workers are shared by all of its streams.
type Device struct {
	info   device.Info
	state  contract.State
	memory contract.Holdings
	pool   *pool
}

var _ device.Device = (*Device)(nil)

// New returns a device that computes on GOMAXPROCS threads.
func New() *Device {
	threads := runtime.GOMAXPROCS(0)
	return &Device{
		info: device.Info{Name: "CPU", Kind: device.CPU, Integrated: true, Processors: threads},
		pool: newPool(threads),
	}
}

// Info describes the device.
func (d *Device) Info() device.Info { return d.info }

// Load does nothing, as CPU kernels need no compiling.
func (d *Device) Load(*device.Module) error { return d.state.Err() }

// Close stops the device's goroutines and releases any memory that is still allocated.
func (d *Device) Close() error {
	if !d.state.Close() {
		return nil
	}
	for _, s := range d.pool.close() {
		s.stop()
	}
	return d.memory.Close()
}
