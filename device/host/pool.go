package host

import (
	"runtime/debug"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// spinTime is how long a thread with nothing to do keeps looking before it parks. It bridges the
// gaps between the kernels of one token, and is about what parking and waking again would cost.
const spinTime = 80 * time.Microsecond

// cacheLine pads apart what different threads write.
type cacheLine [64]byte

// A pool is the workers that help streams with their Parallel calls. Each stream owns one job,
// which it reuses, and idle workers watch the jobs of all streams. So starting a job takes a few
// stores, with no lock, allocation or system call.
type pool struct {
	workers []worker // numbered from 1, because the stream itself is worker 0

	mu      sync.Mutex                // serialises changes to streams and closed
	streams atomic.Pointer[[]*stream] // copied on write; high priority first
	closed  atomic.Bool
}

type worker struct {
	parked atomic.Bool // whoever clears it for the worker owes it one send on wake
	wake   chan struct{}
	_      cacheLine
}

func newPool(threads int) *pool {
	p := &pool{workers: make([]worker, threads-1)}
	p.streams.Store(new([]*stream))
	for i := range p.workers {
		p.workers[i].wake = make(chan struct{}, 1)
		go p.work(&p.workers[i], i+1)
	}
	return p
}

// add has the workers watch s, and reports false if the pool is closed.
func (p *pool) add(s *stream) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed.Load() {
		return false
	}
	streams := append(slices.Clone(*p.streams.Load()), s)
	slices.SortStableFunc(streams, func(a, b *stream) int { return int(b.priority - a.priority) })
	p.streams.Store(&streams)
	return true
}

func (p *pool) remove(s *stream) {
	p.mu.Lock()
	defer p.mu.Unlock()
	streams := slices.DeleteFunc(slices.Clone(*p.streams.Load()), func(t *stream) bool { return t == s })
	p.streams.Store(&streams)
}

// close ends the workers and returns the streams that are still open.
func (p *pool) close() []*stream {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.closed.Store(true)
	p.wake(len(p.workers))
	return *p.streams.Load()
}

// wake makes sure that the first n workers are not parked.
func (p *pool) wake(n int) {
	for i := range min(n, len(p.workers)) {
		if w := &p.workers[i]; w.parked.Load() && w.parked.CompareAndSwap(true, false) {
			w.wake <- struct{}{}
		}
	}
}

func (p *pool) work(w *worker, id int) {
	debug.SetPanicOnFault(true)
	for idleSince := time.Now(); !p.closed.Load(); {
		if j := p.find(); j != nil {
			j.help(id)
		} else if time.Since(idleSince) < spinTime {
			continue
		} else {
			p.park(w)
		}
		idleSince = time.Now()
	}
}

// park announces itself before it looks for the last time, so that no job slips between the two.
func (p *pool) park(w *worker) {
	w.parked.Store(true)
	if (p.find() != nil || p.closed.Load()) && w.parked.CompareAndSwap(true, false) {
		return
	}
	<-w.wake
}

// find returns the most urgent job with unclaimed tasks, or nil.
func (p *pool) find() *job {
	for _, s := range *p.streams.Load() {
		if s.job.unclaimed.Load() > 0 {
			return &s.job
		}
	}
	return nil
}
