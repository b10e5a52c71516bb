package devicetest

import (
	stderrors "errors"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/internal/contract"
)

const (
	// Work that nobody waits for starts after one to four times this long.
	lateness = 250 * time.Microsecond
	// patience is how long one stream's work may take before another's starts beside it. Waiting
	// for ever would hang a program whose kernel waits for the host or for another stream.
	patience = 2 * time.Millisecond
)

// Delay makes d as unhelpful as the contract allows, so that a missing Wait or Sync gives a wrong
// result nearly every time, where a real device would give one once in a long while.
//
// Work is held back until someone waits for it, or for up to about a millisecond. Then the stream
// that was given work last usually goes first, preceded only by what its events demand. So a reader
// overtakes the writer before it, a writer overtakes the reader, and the host overtakes both. The
// seed decides the exceptions.
//
// If d refuses work when it finally gets it, the device is poisoned. To test the failure of single
// calls, put [Faulty] on the outside.
func Delay(d device.Device, seed uint64) device.Device {
	return &delayed{Device: d, kind: d.Info().Kind, rand: rand.New(rand.NewPCG(seed, 0))}
}

// delayed only chooses when work reaches the inner device. Every stream and every record has an
// inner one of its own, so the order that the program asked for never rests on that choice.
type delayed struct {
	device.Device
	kind  device.Kind
	state contract.State

	mu      sync.Mutex // guards the streams and events too
	rand    *rand.Rand
	streams []*delayedStream
	clock   uint64         // counts steps, to tell which came last
	running *delayedStream // the last to pass on a copy or a kernel
	timer   *time.Timer    // set while held work has its start scheduled
}

// A heldCall is one call on a stream, held back.
type heldCall struct {
	at    uint64                    // on the device's clock
	work  func(device.Stream) error // a copy, a fill or a launch
	mark  *mark                     // otherwise what to record or wait for
	waits bool
}

// hold needs mu, as do the methods below it up to observe.
func (d *delayed) hold(s *delayedStream, c heldCall) {
	d.clock++
	c.at = d.clock
	s.held = append(s.held, c)
	if d.timer != nil {
		return
	}
	var timer *time.Timer
	timer = time.AfterFunc(lateness+time.Duration(d.rand.Int64N(int64(3*lateness))), func() {
		d.mu.Lock()
		defer d.mu.Unlock()
		if d.timer == timer {
			d.passAll()
		}
	})
	d.timer = timer
}

// pick returns the stream to go next, or nil if none holds work.
func (d *delayed) pick() *delayedStream {
	var choice *delayedStream
	atRandom, seen := d.rand.IntN(8) == 0, 0
	for _, s := range d.streams {
		if len(s.held) == 0 {
			continue
		}
		seen++
		if choice == nil || atRandom && d.rand.IntN(seen) == 0 || !atRandom && s.last() > choice.last() {
			choice = s
		}
	}
	return choice
}

func (d *delayed) passAll() {
	for s := d.pick(); s != nil; s = d.pick() {
		d.pass(s, s.last())
	}
	d.rest()
}

// demand passes on the steps of s up to a time, after those of any streams that overtake it.
func (d *delayed) demand(s *delayedStream, until uint64) {
	for s.holds(until) {
		if next := d.pick(); next != s {
			d.pass(next, next.last())
		} else {
			d.pass(s, until)
		}
	}
	d.rest()
}

// rest stops the timer if nothing is held, so that the next work gets its full delay.
func (d *delayed) rest() {
	if d.timer != nil && !slices.ContainsFunc(d.streams, func(s *delayedStream) bool { return len(s.held) > 0 }) {
		d.timer.Stop()
		d.timer = nil
	}
}

// pass hands the steps of s up to a time to the inner device. A wait is always later than its
// record, so the recursion ends.
func (d *delayed) pass(s *delayedStream, until uint64) {
	for s.holds(until) {
		c := s.held[0]
		if c.waits {
			d.pass(c.mark.stream, c.mark.at)
		}
		s.held[0] = heldCall{}
		s.held = s.held[1:]
		if d.state.Err() == nil {
			if err := d.forward(s, c); err != nil {
				_ = d.state.Poison(errors.Wrap(err, "delayed work")) // reported by whoever waits
			}
		}
		c.mark.release()
	}
}

func (d *delayed) forward(s *delayedStream, c heldCall) error {
	switch {
	case c.waits:
		return s.Stream.Wait(c.mark.inner)
	case c.mark != nil:
		return s.Stream.Record(c.mark.inner)
	}
	if d.running != nil && d.running != s {
		d.running.settle()
	}
	d.running = s
	return c.work(s.Stream)
}

// observe returns the outcome of waiting on the inner device. It remembers a poisoning, so that
// calls which only hold work fail from then on as well.
func (d *delayed) observe(err error) error {
	if errors.Is(err, device.ErrContextPoisoned) {
		return d.state.Poison(err)
	}
	if err != nil {
		return err
	}
	return d.state.Err()
}

func (d *delayed) NewStream(priority device.Priority) (device.Stream, error) {
	if err := d.state.Err(); err != nil {
		return nil, err
	}
	inner, err := d.Device.NewStream(priority)
	if err != nil {
		return nil, err
	}
	s := &delayedStream{Stream: inner, dev: d}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.streams = append(d.streams, s)
	return s, nil
}

func (d *delayed) NewEvent() (device.Event, error) {
	if err := d.state.Err(); err != nil {
		return nil, err
	}
	return &delayedEvent{dev: d}, nil
}

func (d *delayed) Close() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	var err error
	if slices.ContainsFunc(d.streams, (*delayedStream).holdsWork) && d.state.Err() == nil {
		err = errors.New("the device was closed with work still queued")
	}
	d.state.Close()
	d.passAll() // which now only drops them
	return stderrors.Join(err, d.Device.Close())
}
