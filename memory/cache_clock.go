package memory

import (
	"cmp"
	"sync"
	"sync/atomic"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
)

// clockEvents is how many of its latest ticks a clock can tell apart. An older one counts as the
// oldest of these, which is later and so is safe.
const clockEvents = 128

// A streamClock numbers points in one stream's work. A stream runs in order, so learning that one
// tick has passed settles all those before it: most questions about a slot cost no device call,
// and thousands of slots share a few events.
type streamClock struct {
	stream device.Stream
	begun  atomic.Uint64 // the last tick whose recording has begun
	passed atomic.Uint64 // the last tick known to have passed

	mu       sync.Mutex
	recorded uint64
	events   [clockEvents]device.Event // tick n's is at n % clockEvents, made on first use
}

// A tick is a point on a clock. The zero tick has passed.
type tick struct {
	clock *streamClock
	n     uint64
}

// next returns a tick that follows all the work queued so far, without a device call. Whoever first
// needs it records it, unless record comes sooner.
func (c *streamClock) next() tick { return tick{c, c.begun.Load() + 1} }

// record records a tick now. The tick is good even if that fails, as one from next.
func (c *streamClock) record() (tick, error) {
	t := c.next()
	c.mu.Lock()
	defer c.mu.Unlock()
	_, err := c.event(t.n)
	return t, err
}

// event returns an event that stands for tick n or a later one. The caller holds mu.
func (c *streamClock) event(n uint64) (device.Event, error) {
	for c.recorded < n {
		e := &c.events[(c.recorded+1)%clockEvents]
		if *e == nil {
			made, err := c.stream.Device().NewEvent()
			if err != nil {
				return nil, errors.Wrap(err, "making an event")
			}
			*e = made
		}
		c.begun.Store(c.recorded + 1)
		if err := c.stream.Record(*e); err != nil {
			return nil, errors.Wrap(err, "recording an event")
		}
		c.recorded++
	}
	if c.recorded-n >= clockEvents {
		n = c.recorded - clockEvents + 1
	}
	return c.events[n%clockEvents], nil
}

func (c *streamClock) pass(n uint64) {
	for old := c.passed.Load(); old < n && !c.passed.CompareAndSwap(old, n); {
		old = c.passed.Load()
	}
}

// known reports whether the tick is known to have passed, without asking the device.
func (t tick) known() bool { return t.clock == nil || t.n <= t.clock.passed.Load() }

// pending returns an event to wait on, or nil if the tick has passed. It asks the device only about
// the newest tick, which settles the most.
func (t tick) pending() (device.Event, error) {
	if t.known() {
		return nil, nil
	}
	c := t.clock
	c.mu.Lock()
	defer c.mu.Unlock()
	if t.known() {
		return nil, nil
	}
	e, err := c.event(t.n)
	if errors.Is(err, device.ErrClosed) { // closing a stream waits for its work
		c.pass(t.n)
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	done, err := c.events[c.recorded%clockEvents].Done()
	if err != nil || !done {
		return e, errors.Wrap(err, "querying an event")
	}
	c.pass(c.recorded)
	return nil, nil
}

// poll reports whether the tick has passed.
func (t tick) poll() (bool, error) {
	e, err := t.pending()
	if e == nil || err != nil {
		return err == nil, err
	}
	done, err := e.Done()
	if done && err == nil {
		t.clock.pass(t.n)
	}
	return done, errors.Wrap(err, "querying an event")
}

// sync returns once the tick has passed.
func (t tick) sync() error {
	e, err := t.pending()
	if e == nil || err != nil {
		return err
	}
	if err := e.Sync(); err != nil && !t.known() { // a clock that has run out may be closed meanwhile
		return errors.Wrap(err, "waiting for an event")
	}
	t.clock.pass(t.n)
	return nil
}

// holdBack makes later work on s wait for the tick.
func (t tick) holdBack(s device.Stream) error {
	if t.known() {
		return nil
	}
	t.clock.mu.Lock()
	defer t.clock.mu.Unlock()
	e, err := t.clock.event(t.n)
	if err != nil {
		return err
	}
	return errors.Wrap(s.Wait(e), "ordering a stream after an event")
}

// close releases the events. Every tick handed out counts as passed from then on.
func (c *streamClock) close() (err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.pass(^uint64(0))
	for i, e := range c.events {
		if e != nil {
			err = cmp.Or(err, e.Close())
			c.events[i] = nil
		}
	}
	return err
}

// insist waits for work whose memory is about to be released, and tries once more if that fails: a
// failed call may have done nothing, and the caller has no later chance.
func insist(call func() error) error {
	if call() == nil {
		return nil
	}
	return call()
}
