package memory

import (
	"bytes"
	"math/rand/v2"
	"runtime"
	"testing"

	"github.com/sluice/sluice/device"
)

// heapT is what testing.T and rapid.T have in common.
type heapT interface {
	Helper()
	Fatalf(format string, args ...any)
}

// heapGoroutineT fails a test from a goroutine that is not the test's.
type heapGoroutineT struct{ *testing.T }

func (t heapGoroutineT) Fatalf(format string, args ...any) {
	t.Errorf(format, args...)
	runtime.Goexit()
}

func heapOK(t heapT, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("%v", err)
	}
}

// A heapProbe writes known bytes to device memory and reads them back, on any device, by copies
// alone. It compares only when it has to, so that much work stays queued.
type heapProbe struct {
	t       heapT
	dev     device.Device
	streams []*heapProbeStream
	event   device.Event

	noise    *PinnedBuffer // the source of all writes
	readback *PinnedBuffer
	filled   int
	pending  []heapProbeRead
	reads    int
}

type heapProbeStream struct {
	device.Stream
	borrowed bool
	open     int // uses of the heap that name it
}

type heapProbeRead struct{ at, noise, n int }

// newHeapProbe returns a probe for up to largest bytes at a time, with three streams.
func newHeapProbe(t heapT, dev device.Device, largest int, borrowed ...device.Stream) *heapProbe {
	p := &heapProbe{t: t, dev: dev}
	p.retry(func() (err error) { p.noise, err = NewPinnedBuffer(dev, 2*largest); return err })
	p.retry(func() (err error) { p.readback, err = NewPinnedBuffer(dev, largest+256<<10); return err })
	p.retry(func() (err error) { p.event, err = dev.NewEvent(); return err })
	_, _ = rand.NewChaCha8([32]byte{}).Read(p.noise.Bytes())
	for _, s := range borrowed {
		p.streams = append(p.streams, &heapProbeStream{Stream: s, borrowed: true})
	}
	for len(p.streams) < 3 {
		p.streams = append(p.streams, &heapProbeStream{Stream: p.newStream()})
	}
	return p
}

// retry calls f, and again if it met the one fault that a test may inject.
func (p *heapProbe) retry(f func() error) {
	p.t.Helper()
	err := f()
	if p.injected(err) {
		err = f()
	}
	heapOK(p.t, err)
}

func (p *heapProbe) newStream() (s device.Stream) {
	p.retry(func() (err error) { s, err = p.dev.NewStream(device.Normal); return err })
	return s
}

// replaceStream closes a stream without telling anyone.
func (p *heapProbe) replaceStream(s *heapProbeStream) {
	if !s.borrowed && s.open == 0 {
		p.retry(s.Close)
		s.Stream = p.newStream()
	}
}

// order makes later work on s wait for what is queued on first.
func (p *heapProbe) order(s, first *heapProbeStream) {
	if s != first {
		p.retry(func() error { return first.Record(p.event) })
		p.retry(func() error { return s.Wait(p.event) })
	}
}

// write queues a copy of n bytes from that offset of the noise to dst.
func (p *heapProbe) write(s device.Stream, dst device.Ptr, noise, n int) {
	p.retry(func() error { return s.Copy(dst, p.noise.DevicePtr().Add(noise), n) })
}

// expect queues a read of src, which a later check compares with that offset of the noise.
func (p *heapProbe) expect(s device.Stream, src device.Ptr, noise, n int) {
	if p.filled+n > len(p.readback.Bytes()) {
		p.check()
	}
	p.retry(func() error { return s.Copy(p.readback.DevicePtr().Add(p.filled), src, n) })
	p.pending = append(p.pending, heapProbeRead{p.filled, noise, n})
	p.filled += n
	p.reads++
}

func (p *heapProbe) check() {
	for _, s := range p.streams {
		p.retry(s.Sync)
	}
	for _, r := range p.pending {
		if !bytes.Equal(p.readback.Bytes()[r.at:][:r.n], p.noise.Bytes()[r.noise:][:r.n]) {
			p.t.Fatalf("%d bytes came back changed", r.n)
		}
	}
	p.pending, p.filled = p.pending[:0], 0
}

func (p *heapProbe) close() {
	p.check()
	for _, s := range p.streams {
		if !s.borrowed {
			p.retry(s.Close)
		}
	}
	p.retry(p.event.Close)
	p.retry(p.noise.Close)
	p.retry(p.readback.Close)
}

// A heapSpy counts the calls that order or wait, and can refuse copies.
type heapSpy struct {
	device.Stream
	records, waits, syncs int
	copies                int
	failCopy              int // the number of the copy to refuse, from 1
}

func (s *heapSpy) Record(e device.Event) error { s.records++; return s.Stream.Record(e) }
func (s *heapSpy) Wait(e device.Event) error   { s.waits++; return s.Stream.Wait(e) }
func (s *heapSpy) Sync() error                 { s.syncs++; return s.Stream.Sync() }
func (s *heapSpy) calls() int                  { return s.records + s.waits + s.syncs + s.copies }

func (s *heapSpy) Copy(dst, src device.Ptr, n int) error {
	if s.copies++; s.copies == s.failCopy {
		return errHeapTest
	}
	return s.Stream.Copy(dst, src, n)
}

func newHeapStream(t testing.TB, dev device.Device) device.Stream {
	s, err := dev.NewStream(device.Normal)
	heapOK(t, err)
	t.Cleanup(func() { _ = s.Close() })
	return s
}

func newHeapSpy(t *testing.T, dev device.Device) *heapSpy {
	return &heapSpy{Stream: newHeapStream(t, dev)}
}
