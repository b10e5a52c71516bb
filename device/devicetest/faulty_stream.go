package devicetest

import (
	"cmp"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/internal/contract"
)

type faultyStream struct {
	device.Stream
	dev *Faulty
}

// NewStream implements [device.Device].
func (f *Faulty) NewStream(priority device.Priority) (device.Stream, error) {
	call, err := f.call("NewStream")
	if err != nil {
		return nil, err
	}
	inner, err := f.inner.NewStream(priority)
	if err != nil {
		return nil, err
	}
	s := &faultyStream{inner, f}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.streams[s] = call
	return s, nil
}

func (s *faultyStream) Device() device.Device { return s.dev }

func (s *faultyStream) Copy(dst, src device.Ptr, n int) error {
	return s.dev.attempt("Copy", func() error { return s.Stream.Copy(dst, src, n) })
}

func (s *faultyStream) Fill(dst device.Ptr, value byte, n int) error {
	return s.dev.attempt("Fill", func() error { return s.Stream.Fill(dst, value, n) })
}

func (s *faultyStream) Launch(kernels ...device.Kernel) error {
	if _, err := s.dev.call("Launch"); err != nil {
		return cmp.Or(s.launchHalf(kernels, err), err)
	}
	return s.Stream.Launch(kernels...)
}

// launchHalf does what a launch that fails with err has done by then.
func (s *faultyStream) launchHalf(kernels []device.Kernel, err error) error {
	if errors.Is(err, device.ErrContextPoisoned) {
		return nil
	}
	return s.Stream.Launch(kernels[:len(kernels)/2]...)
}

func (s *faultyStream) Record(e device.Event) error { return s.withEvent("Record", e, s.Stream.Record) }
func (s *faultyStream) Wait(e device.Event) error   { return s.withEvent("Wait", e, s.Stream.Wait) }

func (s *faultyStream) withEvent(method string, e device.Event, do func(device.Event) error) error {
	ev, ok := e.(*faultyEvent)
	if !ok || ev.dev != s.dev {
		return contract.ErrForeignEvent
	}
	return s.dev.attempt(method, func() error { return do(ev.inner) })
}

func (s *faultyStream) Sync() error {
	_, err := s.dev.call("Sync")
	return cmp.Or(err, s.Stream.Sync())
}

func (s *faultyStream) Close() error {
	err := s.Stream.Close()
	s.dev.mu.Lock()
	defer s.dev.mu.Unlock()
	delete(s.dev.streams, s)
	return err
}

type faultyEvent struct {
	inner device.Event
	dev   *Faulty
}

// NewEvent implements [device.Device].
func (f *Faulty) NewEvent() (device.Event, error) {
	call, err := f.call("NewEvent")
	if err != nil {
		return nil, err
	}
	inner, err := f.inner.NewEvent()
	if err != nil {
		return nil, err
	}
	e := &faultyEvent{inner, f}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.events[e] = call
	return e, nil
}

func (e *faultyEvent) Done() (bool, error) {
	if _, err := e.dev.call("Event.Done"); err != nil {
		return false, err
	}
	return e.inner.Done()
}

func (e *faultyEvent) Sync() error {
	_, err := e.dev.call("Event.Sync")
	return cmp.Or(err, e.inner.Sync())
}

func (e *faultyEvent) Close() error {
	e.dev.mu.Lock()
	delete(e.dev.events, e)
	e.dev.mu.Unlock()
	return e.inner.Close()
}
