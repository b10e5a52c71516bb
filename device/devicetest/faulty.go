package devicetest

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"sync"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/internal/contract"
)

// ErrInjected is matched by the errors that [Faulty.FailAt] and [Faulty.PoisonAt] bring about.
var ErrInjected = errors.New("injected fault")

// Faulty is a device that fails on request and keeps count of what it has handed out.
//
// It counts the calls that can fail, on itself and on its streams, events and graphs. Releases (Free,
// FreePinned, Unregister and Close) are not among them, and always release. A failed Launch has
// queued the first half of its kernels, and a failed Sync has waited.
type Faulty struct {
	inner device.Device
	state contract.State

	mu       sync.Mutex
	calls    int
	byMethod map[string]int
	failAt   int // a value of calls, or -1
	poisons  bool
	fired    bool
	device   budget
	pinned   budget
	memory   map[device.Ptr]holding
	streams  map[*faultyStream]int // to the call that made it
	events   map[*faultyEvent]int
	graphs   map[*faultyGraph]int
}

var _ device.Device = (*Faulty)(nil)

// NewFaulty wraps d. Until it is told otherwise, nothing fails.
func NewFaulty(d device.Device) *Faulty {
	return &Faulty{
		inner: d, failAt: -1, byMethod: make(map[string]int),
		device: budget{limit: math.MaxInt}, pinned: budget{limit: math.MaxInt},
		memory:  make(map[device.Ptr]holding),
		streams: make(map[*faultyStream]int), events: make(map[*faultyEvent]int), graphs: make(map[*faultyGraph]int),
	}
}

// FailAt fails one call, the nth from now: 0 is the next. A negative n calls off the fault.
func (f *Faulty) FailAt(n int) { f.arm(n, false) }

// PoisonAt is like FailAt, but the device stays poisoned from that call on.
func (f *Faulty) PoisonAt(n int) { f.arm(n, true) }

func (f *Faulty) arm(n int, poisons bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.failAt, f.poisons, f.fired = -1, poisons, false
	if n >= 0 {
		f.failAt = f.calls + n
	}
}

// Fired reports whether the call named by the last FailAt or PoisonAt has been reached.
func (f *Faulty) Fired() bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.fired
}

// Calls returns how often the named methods, such as "Alloc", "Copy" or "Event.Sync", have been
// called. With no names it counts them all.
func (f *Faulty) Calls(methods ...string) int {
	f.mu.Lock()
	defer f.mu.Unlock()
	if len(methods) == 0 {
		return f.calls
	}
	n := 0
	for _, method := range methods {
		n += f.byMethod[method]
	}
	return n
}

// call counts a call, and returns its number and the error it must fail with.
func (f *Faulty) call(method string) (int, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	n := f.calls
	f.calls++
	f.byMethod[method]++
	if n != f.failAt {
		return n, f.state.Err()
	}
	f.fired = true
	err := errors.Wrapf(ErrInjected, "call %d, %s", n, method)
	if f.poisons {
		return n, f.state.Poison(err)
	}
	return n, err
}

// attempt runs a call unless it must fail.
func (f *Faulty) attempt(method string, do func() error) error {
	if _, err := f.call(method); err != nil {
		return err
	}
	return do()
}

// Usage is what a [Faulty] has handed out and not had back.
type Usage struct {
	Allocations, DeviceBytes int
	Pins, PinnedBytes        int // registered mappings included
	Streams, Events, Graphs  int
}

// Live returns what is in use now.
func (f *Faulty) Live() Usage {
	f.mu.Lock()
	defer f.mu.Unlock()
	return Usage{f.device.count, f.device.used, f.pinned.count, f.pinned.used, len(f.streams), len(f.events), len(f.graphs)}
}

// Leaks describes everything that is in use now, each with the number of the call that made it.
func (f *Faulty) Leaks() []string {
	f.mu.Lock()
	defer f.mu.Unlock()
	what := make(map[int]string)
	for _, h := range f.memory {
		what[h.call] = fmt.Sprintf("%s of %d bytes", h.class, h.size)
	}
	for _, call := range f.streams {
		what[call] = "stream"
	}
	for _, call := range f.events {
		what[call] = "event"
	}
	for _, call := range f.graphs {
		what[call] = "graph"
	}
	var leaks []string
	for _, call := range slices.Sorted(maps.Keys(what)) {
		leaks = append(leaks, fmt.Sprintf("%s (call %d)", what[call], call))
	}
	return leaks
}

// Info describes the inner device.
func (f *Faulty) Info() device.Info { return f.inner.Info() }

// Load implements [device.Device].
func (f *Faulty) Load(m *device.Module) error {
	return f.attempt("Load", func() error { return f.inner.Load(m) })
}

// Close closes the inner device. Live and Leaks go on reporting what was never released.
func (f *Faulty) Close() error {
	f.quiesce()
	return f.inner.Close()
}

// quiesce precedes a release. A device that is really lost runs nothing more, so its users release
// memory without waiting. When the loss is only pretended, the inner device has to finish first.
func (f *Faulty) quiesce() {
	if f.state.Err() == nil {
		return
	}
	f.mu.Lock()
	streams := slices.Collect(maps.Keys(f.streams))
	f.mu.Unlock()
	for _, s := range streams {
		_ = s.Stream.Sync() // the caller has its error already
	}
}
