package team_test

import (
	"fmt"
	"os"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/sys/mmap"
	"github.com/sluice/sluice/internal/sys/team"
)

const threads = 4

// eachTeam runs a test with workers that park at once, and with ones that spin first.
func eachTeam(t *testing.T, test func(*testing.T, *team.Team)) {
	for _, patience := range []time.Duration{0, 50 * time.Microsecond} {
		t.Run(patience.String(), func(t *testing.T) {
			crew := team.New(threads, patience)
			defer crew.Close()
			test(t, crew)
		})
	}
}

// checkLoop runs a loop whose tasks must each run once, on a worker that is running no other.
func checkLoop(t *testing.T, job *team.Job, tasks int) {
	t.Helper()
	var busy [threads]atomic.Bool
	ran := make([]int, tasks)
	job.Parallel(tasks, func(task, worker int) {
		if busy[worker].Swap(true) {
			t.Errorf("worker %d has two tasks at once", worker)
		}
		runtime.Gosched()
		ran[task]++
		busy[worker].Store(false)
	})
	if slices.ContainsFunc(ran, func(n int) bool { return n != 1 }) {
		t.Errorf("the tasks ran %v times", ran)
	}
}

// together calls f on all threads at once, so it hangs if a worker is not woken.
func together(job *team.Job, f func(worker int)) (err error) {
	defer func() {
		if p := recover(); p != nil {
			err = team.PanicError(p)
		}
	}()
	var arrived sync.WaitGroup
	arrived.Add(threads)
	job.Parallel(threads, func(_, worker int) {
		arrived.Done()
		arrived.Wait()
		f(worker)
	})
	return nil
}

func TestEveryTaskRunsOnceWhileJobsComeAndGo(t *testing.T) {
	eachTeam(t, func(t *testing.T, crew *team.Team) {
		var owners sync.WaitGroup
		for owner := range 6 {
			owners.Go(func() {
				for range 10 {
					job := crew.NewJob(owner%2 == 0)
					for tasks := range 20 {
						checkLoop(t, job, tasks)
					}
					job.Close()
				}
			})
		}
		owners.Wait()
	})
}

func TestParkedWorkersAllWake(t *testing.T) {
	eachTeam(t, func(t *testing.T, crew *team.Team) {
		job := crew.NewJob(false)
		for range 500 {
			if err := together(job, func(int) {}); err != nil {
				t.Fatal(err)
			}
		}
	})
}

func TestAPanicOrAFaultOnAnyThreadReachesTheOwnerAndSparesTheJob(t *testing.T) {
	page, err := mmap.Reserve(os.Getpagesize())
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = mmap.Unmap(page) })
	eachTeam(t, func(t *testing.T, crew *team.Team) {
		defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
		job := crew.NewJob(false)
		for want, fail := range map[string]func(){
			"panic: no":                              func() { panic("no") },
			fmt.Sprintf("fault at address %p", page): func() { page[0] = 1 },
			"nested":                                 func() { job.Parallel(2, func(int, int) {}) },
		} {
			for culprit := range threads {
				var ended atomic.Int32
				err := together(job, func(worker int) {
					if worker == culprit {
						fail()
					}
					time.Sleep(time.Millisecond)
					ended.Add(1)
				})
				if err == nil || !strings.Contains(err.Error(), want) || ended.Load() != threads-1 {
					t.Errorf("worker %d: got %v with %d other tasks ended, want %q", culprit, err, ended.Load(), want)
				}
				checkLoop(t, job, 9)
			}
		}
	})
}

func TestCloseEndsTheWorkersAndAJobStillRuns(t *testing.T) {
	before := runtime.NumGoroutine()
	crew := team.New(threads, 0)
	job := crew.NewJob(false)
	checkLoop(t, job, 9)
	crew.Close()
	for deadline := time.Now().Add(time.Minute); runtime.NumGoroutine() > before; time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("%d workers are left", runtime.NumGoroutine()-before)
		}
	}
	checkLoop(t, job, 9)
}
