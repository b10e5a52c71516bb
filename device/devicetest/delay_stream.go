package devicetest

import (
	"bytes"
	"slices"
	"time"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/internal/contract"
)

type delayedStream struct {
	device.Stream
	dev     *delayed
	held    []heldCall
	closed  bool
	settled chan struct{} // closed when the inner Sync that settle last began has returned
}

func (s *delayedStream) last() uint64            { return s.held[len(s.held)-1].at }
func (s *delayedStream) holds(until uint64) bool { return len(s.held) > 0 && s.held[0].at <= until }

func (s *delayedStream) holdsWork() bool {
	return slices.ContainsFunc(s.held, func(c heldCall) bool { return c.work != nil })
}

// settle gives the inner stream time to finish, unless it has outlasted that time already.
func (s *delayedStream) settle() {
	if s.settled != nil {
		select {
		case <-s.settled:
		default:
			return
		}
	}
	settled := make(chan struct{})
	s.settled = settled
	go func() {
		defer close(settled)
		_ = s.dev.observe(s.Stream.Sync()) // reported by whoever waits
	}()
	select {
	case <-settled:
	case <-time.After(patience):
	}
}

func (s *delayedStream) Device() device.Device { return s.dev }

func (s *delayedStream) Copy(dst, src device.Ptr, n int) error {
	if err := contract.Copy(dst, src, n); err != nil {
		return err
	}
	return s.later(func(inner device.Stream) error { return inner.Copy(dst, src, n) })
}

func (s *delayedStream) Fill(dst device.Ptr, value byte, n int) error {
	if err := contract.Fill(dst, n); err != nil {
		return err
	}
	return s.later(func(inner device.Stream) error { return inner.Fill(dst, value, n) })
}

func (s *delayedStream) Launch(kernels ...device.Kernel) error {
	if err := contract.Kernels(s.dev.kind, kernels); err != nil {
		return err
	}
	kept := slices.Clone(kernels)
	for i := range kept {
		kept[i].Params = bytes.Clone(kept[i].Params)
	}
	return s.later(func(inner device.Stream) error { return inner.Launch(kept...) })
}

func (s *delayedStream) later(work func(device.Stream) error) error {
	s.dev.mu.Lock()
	defer s.dev.mu.Unlock()
	if err := s.usable(); err != nil {
		return err
	}
	s.dev.hold(s, heldCall{work: work})
	return nil
}

func (s *delayedStream) Record(e device.Event) error {
	s.dev.mu.Lock()
	defer s.dev.mu.Unlock()
	ev, err := s.accept(e)
	if err != nil {
		return err
	}
	inner, err := s.dev.Device.NewEvent()
	if err != nil {
		return err
	}
	m := &mark{stream: s, inner: inner}
	s.dev.hold(s, heldCall{mark: m.retain()})
	m.at = s.last()
	ev.mark.release()
	ev.mark = m.retain()
	return nil
}

func (s *delayedStream) Wait(e device.Event) error {
	s.dev.mu.Lock()
	defer s.dev.mu.Unlock()
	ev, err := s.accept(e)
	if err == nil && ev.mark != nil {
		s.dev.hold(s, heldCall{mark: ev.mark.retain(), waits: true})
	}
	return err
}

func (s *delayedStream) Sync() error {
	s.dev.mu.Lock()
	s.dev.demand(s, s.dev.clock)
	settled := s.settled
	s.dev.mu.Unlock()
	if settled != nil {
		<-settled // or settle would go on taking the stream for one that is slow
	}
	return s.dev.observe(s.Stream.Sync())
}

func (s *delayedStream) Close() error {
	d := s.dev
	d.mu.Lock()
	wasClosed := s.closed
	s.closed = true
	d.demand(s, d.clock)
	d.streams = slices.DeleteFunc(d.streams, func(t *delayedStream) bool { return t == s })
	if d.running == s {
		d.running = nil
	}
	settled := s.settled
	d.mu.Unlock()
	if wasClosed {
		return nil
	}
	if settled != nil {
		<-settled
	}
	return d.observe(s.Stream.Close())
}

func (s *delayedStream) usable() error {
	if s.closed {
		return contract.ErrStreamClosed
	}
	return s.dev.state.Err()
}

func (s *delayedStream) accept(e device.Event) (*delayedEvent, error) {
	ev, ok := e.(*delayedEvent)
	switch {
	case !ok || ev.dev != s.dev:
		return nil, contract.ErrForeignEvent
	case ev.closed:
		return nil, contract.ErrEventClosed
	}
	return ev, s.usable()
}

// A mark is one recording of an event. It outlives the next recording for as long as held steps
// and waiting callers refer to it.
type mark struct {
	stream *delayedStream
	at     uint64
	inner  device.Event
	users  int
}

func (m *mark) retain() *mark {
	m.users++
	return m
}

func (m *mark) release() {
	if m == nil {
		return
	}
	if m.users--; m.users == 0 {
		_ = m.inner.Close() // nobody is left to tell
	}
}

type delayedEvent struct {
	dev    *delayed
	mark   *mark // nil until recorded
	closed bool
}

func (e *delayedEvent) Done() (bool, error) {
	d := e.dev
	d.mu.Lock()
	defer d.mu.Unlock()
	if e.closed {
		return false, contract.ErrEventClosed
	}
	done, err := true, error(nil)
	if m := e.mark; m != nil && m.stream.holds(m.at) {
		done = false
		if d.rand.IntN(8) == 0 { // spares a caller that polls the wait for the timer
			d.demand(m.stream, m.at)
		}
	} else if m != nil {
		done, err = m.inner.Done()
	}
	err = d.observe(err)
	return done && err == nil, err
}

func (e *delayedEvent) Sync() error {
	d := e.dev
	d.mu.Lock()
	defer d.mu.Unlock()
	if e.closed {
		return contract.ErrEventClosed
	}
	if e.mark == nil {
		return d.state.Err()
	}
	m := e.mark.retain()
	defer m.release()
	d.demand(m.stream, m.at)
	d.mu.Unlock()
	defer d.mu.Lock()
	return d.observe(m.inner.Sync())
}

func (e *delayedEvent) Close() error {
	e.dev.mu.Lock()
	defer e.dev.mu.Unlock()
	e.mark.release()
	e.mark, e.closed = nil, true
	return nil
}
