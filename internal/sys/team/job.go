package team

import (
	"slices"
	"sync/atomic"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/sys/spin"
)

// ownerParked is added to job.unfinished by an owner that waits on job.finished.
const ownerParked = 1 << 62

// A Job runs the loops of one goroutine, its owner.
//
// A worker reads f and tasks only while it holds a task that it has not reported, and the owner
// changes them only when all are reported. A worker that comes late therefore finds either nothing
// or a task of the next call.
type Job struct {
	team     *Team
	f        func(task, worker int)
	tasks    int
	failure  atomic.Pointer[error]
	finished chan struct{}

	_          cacheLine
	unclaimed  atomic.Int64 // negative once workers have asked for more than there was
	unfinished atomic.Int64
	_          cacheLine
}

// Parallel calls f for every task. A task's panic resumes here.
func (j *Job) Parallel(tasks int, f func(task, worker int)) {
	switch {
	case tasks == 1:
		f(0, 0)
	case tasks > 1:
		if err := j.run(tasks, f); err != nil {
			panic(err)
		}
	}
}

// run returns when no task is running any more, with the first panic of any of them.
func (j *Job) run(tasks int, f func(task, worker int)) error {
	if j.f != nil {
		panic("nested call of Parallel")
	}
	j.f, j.tasks = f, tasks
	j.unfinished.Store(int64(tasks))
	j.unclaimed.Store(int64(tasks))
	j.team.wake(tasks - 1)
	j.help(0)
	j.await()
	j.f = nil
	if err := j.failure.Swap(nil); err != nil {
		return *err
	}
	return nil
}

// help runs tasks until none is unclaimed.
func (j *Job) help(worker int) {
	var claimed int64
	defer func() {
		if r := recover(); r != nil {
			err := PanicError(r)
			j.failure.CompareAndSwap(nil, &err)
			claimed += max(j.unclaimed.Swap(0), 0) // the rest need not run
		}
		if claimed > 0 && j.unfinished.Add(-claimed) == ownerParked {
			j.finished <- struct{}{}
		}
	}()
	for left := j.unclaimed.Add(-1); left >= 0; left = j.unclaimed.Add(-1) {
		claimed++
		j.f(j.tasks-1-int(left), worker)
	}
}

// await waits for the tasks that workers are still running.
func (j *Job) await() {
	if spin.Until(j.team.spin, func() bool { return j.unfinished.Load() == 0 }) {
		return
	}
	if j.unfinished.Add(ownerParked) != ownerParked {
		<-j.finished
	}
}

// Close has the workers stop watching the job.
func (j *Job) Close() {
	j.team.change(func(jobs []*Job) []*Job { return slices.DeleteFunc(jobs, func(k *Job) bool { return k == j }) })
}

// PanicError describes a recovered value. Called while the panic unwinds, it keeps the stack of
// the code that failed, which %+v prints.
func PanicError(r any) error {
	switch r := r.(type) {
	case interface{ Addr() uintptr }:
		return errors.Errorf("memory fault at address %#x", r.Addr())
	case error:
		return errors.WithStack(r)
	default:
		return errors.Errorf("panic: %v", r)
	}
}
