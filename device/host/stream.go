package host

import (
	"runtime/debug"
	"sync"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/internal/contract"
)

// A stream is a queue and the goroutine that empties it. Neither that goroutine nor a caller in
// Sync spins: one mostly wakes the other just before it parks, so they hand a single thread back
// and forth and the other cores stay with the workers.
type stream struct {
	dev      *Device
	priority device.Priority
	job      cores
	progress progress
	stopped  chan struct{}

	mu      sync.Mutex
	arrived sync.Cond
	queue   []op
	queued  uint64 // ops ever queued
	closed  bool
}

// NewStream starts a stream. Workers help those of high priority first.
func (d *Device) NewStream(priority device.Priority) (device.Stream, error) {
	if err := d.admit(contract.Priority(priority)); err != nil {
		return nil, err
	}
	s := &stream{dev: d, priority: priority, stopped: make(chan struct{})}
	s.arrived.L = &s.mu
	s.progress.init()
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.streams == nil {
		return nil, d.state.Err()
	}
	d.streams[s], s.job = true, cores{d.team.NewJob(priority == device.High)}
	go s.serve()
	return s, nil
}

func (s *stream) serve() {
	defer close(s.stopped)
	debug.SetPanicOnFault(true)
	for batch := s.take(nil); len(batch) > 0; batch = s.take(batch[:0]) {
		for i := range batch {
			s.execute(&batch[i])
			batch[i] = op{} // lets go of the kernel's closure
			s.progress.advance()
		}
	}
}

// take swaps the queue for an empty one. It returns nothing only when the stream has ended.
func (s *stream) take(empty []op) []op {
	s.mu.Lock()
	defer s.mu.Unlock()
	for len(s.queue) == 0 && !s.closed {
		s.arrived.Wait()
	}
	batch := s.queue
	s.queue = empty
	return batch
}

func (s *stream) Device() device.Device     { return s.dev }
func (s *stream) Priority() device.Priority { return s.priority }

func (s *stream) Copy(dst, src device.Ptr, n int) error {
	if err := contract.Copy(dst, src, n); err != nil {
		return err
	}
	return s.enqueue(op{kind: opCopy, dst: dst, src: src, n: n})
}

func (s *stream) Fill(dst device.Ptr, value byte, n int) error {
	if err := contract.Fill(dst, n); err != nil {
		return err
	}
	return s.enqueue(op{kind: opFill, dst: dst, value: value, n: n})
}

func (s *stream) Launch(kernels ...device.Kernel) error {
	if err := contract.Kernels(device.CPU, kernels); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.usable(); err != nil {
		return err
	}
	for i := range kernels {
		s.push(op{kind: opKernel, name: kernels[i].Name, run: kernels[i].Run})
	}
	return nil
}

func (s *stream) Record(e device.Event) error {
	ev, err := s.dev.own(e)
	if err != nil {
		return err
	}
	end, err := s.end()
	if err != nil {
		return err
	}
	return ev.set(end)
}

func (s *stream) Wait(e device.Event) error {
	ev, err := s.dev.own(e)
	if err != nil {
		return err
	}
	after, err := ev.get()
	if err != nil {
		return err
	}
	if after.reached() {
		_, err := s.end()
		return err
	}
	return s.enqueue(op{kind: opWait, after: after})
}

func (s *stream) Sync() error {
	end, err := s.end()
	end.wait() // even on a lost device, whose memory the caller is about to release
	if err != nil {
		return err
	}
	return s.dev.state.Err()
}

func (s *stream) Close() error {
	if !s.stop() {
		return nil
	}
	return s.dev.state.Err()
}

// stop lets the queue drain and the goroutine end, and reports whether the stream was open.
func (s *stream) stop() bool {
	s.mu.Lock()
	open := !s.closed
	s.closed = true
	s.arrived.Signal()
	s.mu.Unlock()
	<-s.stopped
	s.job.Close()
	s.dev.mu.Lock()
	defer s.dev.mu.Unlock()
	delete(s.dev.streams, s)
	return open
}

// end returns the point after all that is queued, and why nothing more can be.
func (s *stream) end() (mark, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return mark{&s.progress, s.queued}, s.usable()
}

func (s *stream) enqueue(o op) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.usable(); err != nil {
		return err
	}
	s.push(o)
	return nil
}

// push needs mu.
func (s *stream) push(o op) {
	s.queue = append(s.queue, o)
	s.queued++
	s.arrived.Signal()
}

// usable needs mu.
func (s *stream) usable() error {
	if s.closed {
		return contract.ErrStreamClosed
	}
	return s.dev.state.Err()
}
