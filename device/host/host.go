// Package host implements [device.Device] on the CPU.
//
// It behaves as a GPU does. Each stream is a goroutine that runs its work while the caller goes
// on, memory lies outside Go's heap, and a kernel that panics or touches unmapped memory poisons
// the device and leaves the process alive.
package host

import (
	"runtime"
	"sync"
	"time"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/internal/contract"
	"github.com/sluice/sluice/internal/sys/team"
)

// A Device is the CPU. Its workers are shared by all of its streams.
type Device struct {
	info   device.Info
	state  contract.State
	memory contract.Holdings
	team   *team.Team

	mu      sync.Mutex
	streams map[*stream]bool // those that are open; nil once the device is closed
}

// spinTime is how long a thread with nothing to do keeps looking before it parks. It bridges the
// gaps between the kernels of one token, and is about what parking and waking again would cost.
const spinTime = 80 * time.Microsecond

var _ device.Device = (*Device)(nil)

// New returns a device that computes on GOMAXPROCS threads.
func New() *Device {
	threads := runtime.GOMAXPROCS(0)
	return &Device{
		info:    device.Info{Name: "CPU", Kind: device.CPU, Integrated: true, Processors: threads},
		team:    team.New(threads, spinTime),
		streams: map[*stream]bool{},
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
	d.team.Close()
	d.mu.Lock()
	streams := d.streams
	d.streams = nil
	d.mu.Unlock()
	for s := range streams {
		s.stop()
	}
	return d.memory.Close()
}
