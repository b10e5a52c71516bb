package host

import (
	"math"
	"sync"
	"sync/atomic"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/internal/contract"
)

// progress counts the ops that a stream has finished. It wakes its waiters only when the earliest
// of them is due, since each needless waking would take a core from the kernel that runs next.
type progress struct {
	done atomic.Uint64
	due  atomic.Uint64 // the least count that anyone waits for; written under mu

	mu    sync.Mutex
	moved sync.Cond
}

func (p *progress) init() {
	p.moved.L = &p.mu
	p.due.Store(math.MaxUint64)
}

func (p *progress) advance() {
	if p.done.Add(1) >= p.due.Load() {
		p.mu.Lock()
		p.due.Store(math.MaxUint64)
		p.mu.Unlock()
		p.moved.Broadcast()
	}
}

// A mark is a point in a stream's work. The zero mark has always been reached.
type mark struct {
	of    *progress
	count uint64
}

func (m mark) reached() bool { return m.of == nil || m.of.done.Load() >= m.count }

func (m mark) wait() {
	if m.reached() {
		return
	}
	p := m.of
	p.mu.Lock()
	defer p.mu.Unlock()
	for !m.reached() {
		p.due.Store(min(p.due.Load(), m.count))
		if !m.reached() { // again, now that advance is sure to see what is due
			p.moved.Wait()
		}
	}
}

// An event holds a mark. Waiters copy the mark, so recording again does not disturb them.
type event struct {
	dev *Device

	mu     sync.Mutex
	mark   mark
	closed bool
}

// NewEvent returns an event that is done until it is first recorded.
func (d *Device) NewEvent() (device.Event, error) {
	if err := d.state.Err(); err != nil {
		return nil, err
	}
	return &event{dev: d}, nil
}

func (d *Device) own(e device.Event) (*event, error) {
	if ev, ok := e.(*event); ok && ev.dev == d {
		return ev, nil
	}
	return nil, contract.ErrForeignEvent
}

func (e *event) get() (mark, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closed {
		return mark{}, contract.ErrEventClosed
	}
	return e.mark, nil
}

func (e *event) set(m mark) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closed {
		return contract.ErrEventClosed
	}
	e.mark = m
	return nil
}

func (e *event) Done() (bool, error) {
	m, err := e.get()
	reached := m.reached() // before the state, so that skipped work never passes for done
	if err := e.dev.admit(err); err != nil {
		return false, err
	}
	return reached, nil
}

func (e *event) Sync() error {
	m, err := e.get()
	m.wait()
	return e.dev.admit(err)
}

func (e *event) Close() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.closed = true
	return nil
}
