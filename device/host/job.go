package host

import (
	"sync/atomic"
	"time"
)

// ownerParked is added to job.unfinished by an owner that waits on job.finished.
const ownerParked = 1 << 62

// A job is a stream's current Parallel call. A worker reads f and tasks only while it holds a task
// that it has not reported, and the owner changes them only when all are reported. A worker that
// comes late therefore finds either nothing or a task of the next call.
type job struct {
	f        func(task, worker int)
	tasks    int
	failure  atomic.Pointer[error]
	finished chan struct{}

	_          cacheLine
	unclaimed  atomic.Int64 // negative once workers have asked for more than there was
	unfinished atomic.Int64
	_          cacheLine
}

// run returns when no task is running any more, with the first panic of any of them.
func (j *job) run(p *pool, tasks int, f func(task, worker int)) error {
	if j.f != nil {
		panic("nested call of Parallel")
	}
	j.f, j.tasks = f, tasks
	j.unfinished.Store(int64(tasks))
	j.unclaimed.Store(int64(tasks))
	p.wake(tasks - 1)
	j.help(0)
	j.await()
	j.f = nil
	if err := j.failure.Load(); err != nil {
		return *err
	}
	return nil
}

// help runs tasks until none is unclaimed.
func (j *job) help(worker int) {
	var claimed int64
	defer func() {
		if r := recover(); r != nil {
			err := panicError(r)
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
func (j *job) await() {
	if j.unfinished.Load() == 0 {
		return
	}
	for start := time.Now(); time.Since(start) < spinTime; {
		if j.unfinished.Load() == 0 {
			return
		}
	}
	if j.unfinished.Add(ownerParked) != ownerParked {
		<-j.finished
	}
}
