// Package team spreads short loops over the CPU's cores, with less delay than goroutines take to wake.
package team

import (
	"runtime/debug"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/internal/sys/spin"
)

// cacheLine pads apart what different threads write.
type cacheLine [64]byte

// A Team is the workers that help goroutines with their loops. Each goroutine owns one [Job], which
// it reuses, and idle workers watch all jobs. So starting a loop takes a few stores, with no lock,
// allocation or system call.
type Team struct {
	workers []worker // numbered from 1, because a job's owner is worker 0
	spin    time.Duration
	closed  atomic.Bool

	mu   sync.Mutex             // serialises changes to jobs
	jobs atomic.Pointer[[]*Job] // copied on write; the urgent ones first
}

type worker struct {
	parked atomic.Bool // whoever clears it for the worker owes it one send on wake
	wake   chan struct{}
	_      cacheLine
}

// New returns a team of so many threads, a job's owner among them. One that has nothing to do keeps
// looking for as long as patience before it parks.
func New(threads int, patience time.Duration) *Team {
	t := &Team{workers: make([]worker, threads-1), spin: patience}
	t.jobs.Store(new([]*Job))
	for i := range t.workers {
		t.workers[i].wake = make(chan struct{}, 1)
		go t.work(&t.workers[i], i+1)
	}
	return t
}

// NewJob returns a job that the workers watch until it is closed. They help urgent ones first.
func (t *Team) NewJob(urgent bool) *Job {
	j := &Job{team: t, finished: make(chan struct{}, 1)}
	t.change(func(jobs []*Job) []*Job {
		if urgent {
			return slices.Insert(jobs, 0, j)
		}
		return append(jobs, j)
	})
	return j
}

func (t *Team) change(edit func([]*Job) []*Job) {
	t.mu.Lock()
	defer t.mu.Unlock()
	jobs := edit(slices.Clone(*t.jobs.Load()))
	t.jobs.Store(&jobs)
}

// Close ends the workers. A job still runs afterwards, on its owner alone.
func (t *Team) Close() {
	t.closed.Store(true)
	t.wake(len(t.workers))
}

// wake makes sure that the first n workers are not parked.
func (t *Team) wake(n int) {
	for i := range min(n, len(t.workers)) {
		if w := &t.workers[i]; w.parked.Load() && w.parked.CompareAndSwap(true, false) {
			w.wake <- struct{}{}
		}
	}
}

func (t *Team) work(w *worker, id int) {
	debug.SetPanicOnFault(true)
	for !t.closed.Load() {
		var j *Job
		if spin.Until(t.spin, func() bool { j = t.find(); return j != nil }) {
			j.help(id)
		} else {
			t.park(w)
		}
	}
}

// park announces itself before it looks for the last time, so that no job slips between the two.
func (t *Team) park(w *worker) {
	w.parked.Store(true)
	if (t.find() != nil || t.closed.Load()) && w.parked.CompareAndSwap(true, false) {
		return
	}
	<-w.wake
}

// find returns the most urgent job with unclaimed tasks, or nil.
func (t *Team) find() *Job {
	for _, j := range *t.jobs.Load() {
		if j.unclaimed.Load() > 0 {
			return j
		}
	}
	return nil
}
