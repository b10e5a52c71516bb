package devicetest

import (
	"cmp"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/device"
)

// grace is time enough for work to run that wrongly is not being held back.
const grace = 10 * time.Millisecond

func streamKeepsItsOrder(r *rig) {
	const n = 1000
	s, p, back := r.stream(), r.alloc(4*n), r.pinned(4*n)
	r.ok(s.Fill(p, 0, 4*n))
	var want uint32
	for i := range uint32(50) {
		r.ok(s.Launch(probe{Dst: p, Src: p, N: n, Add: i}.kernel(), probe{Dst: back.Ptr, Src: p, N: n, Add: 1}.kernel()))
		r.ok(s.Copy(p, back.Ptr, 4*n))
		want = 3*(3*want+i) + 1
	}
	r.ok(s.Sync())
	for i, got := range words(back.Bytes) {
		if got != want {
			r.Fatalf("word %d is %d, want %d", i, got, want)
		}
	}
}

func launchKeepsNoArguments(r *rig) {
	s, c, gate := r.stream(), r.cell(), r.cell()
	list := []device.Kernel{c.stepAfter(gate, 1), c.step(2)}
	r.ok(s.Launch(list...))
	copy(list[1].Params, c.step(99).Params)
	list[1] = c.step(77)
	gate.set(1)
	r.ok(s.Sync())
	r.expect(c, 5)
}

func streamsRunConcurrently(r *rig) {
	a, b, e, x, y, gate := r.stream(), r.stream(), r.event(), r.cell(), r.cell(), r.cell()
	r.ok(a.Launch(x.stepAfter(gate, 1)), a.Record(e))
	time.Sleep(grace)
	r.ok(b.Launch(y.step(2)), b.Sync())
	r.expect(y, 2)
	if r.done(e) || x.get() != 0 {
		r.Error("a held kernel has ended")
	}
	r.ok(b.Launch(gate.step(1)), e.Sync())
	r.expect(x, 1)
	if !r.done(e) {
		r.Error("an event is not done after its Sync")
	}
}

func workProceedsUnattended(r *rig) {
	s, e, c := r.stream(), r.event(), r.cell()
	r.ok(s.Launch(c.step(1)))
	r.eventually("a kernel's result shows in pinned memory", func() bool { return c.get() == 1 })
	r.ok(s.Launch(c.step(1)), s.Record(e))
	r.eventually("an event is done", func() bool { return r.done(e) })
	r.expect(c, 4)
}

func unrecordedEventIsDone(r *rig) {
	s, e := r.stream(), r.event()
	r.ok(e.Sync(), s.Wait(e), s.Sync())
	if !r.done(e) {
		r.Error("it is not done")
	}
}

func eventLeavesOutLaterWork(r *rig) {
	a, b, e, x, y, gate := r.stream(), r.stream(), r.event(), r.cell(), r.cell(), r.cell()
	r.ok(a.Launch(x.step(1)), a.Record(e), a.Launch(y.stepAfter(gate, 1)))
	r.ok(b.Wait(e), b.Launch(x.step(2)), b.Sync(), e.Sync())
	r.expect(x, 5)
	r.expect(y, 0)
	gate.set(1)
}

func waitOutlivesItsEvent(r *rig) {
	a, b, idle, e, c, gate := r.stream(), r.stream(), r.stream(), r.event(), r.cell(), r.cell()
	r.ok(a.Launch(c.stepAfter(gate, 1)), a.Record(e), b.Wait(e), b.Launch(c.step(2)))
	r.ok(idle.Record(e), e.Sync(), e.Close())
	time.Sleep(grace)
	r.expect(c, 0)
	gate.set(1)
	r.ok(b.Sync())
	r.expect(c, 5)
}

func closeWaitsForWork(r *rig) {
	s, e, c, gate := r.stream(), r.event(), r.cell(), r.cell()
	r.ok(s.Launch(c.stepAfter(gate, 1)), s.Record(e))
	var opener sync.WaitGroup
	defer opener.Wait()
	opener.Go(func() {
		time.Sleep(grace)
		gate.set(1)
	})
	r.ok(s.Close())
	r.expect(c, 1)
	if !r.done(e) {
		r.Error("an event of a closed stream is not done")
	}
}

// goroutinesHandBuffersOver is the expert cache in small: a shared stream fills slots, and each
// goroutine's own stream reads one, with events in both directions.
func goroutinesHandBuffersOver(r *rig) {
	const rounds = 100
	loader := r.stream()
	var users []func()
	for range 4 {
		s, loaded, read, slot, out := r.stream(), r.event(), r.event(), r.alloc(4), r.pinned(4*rounds)
		users = append(users, func() {
			var err error
			for i := range rounds {
				err = cmp.Or(err, loader.Wait(read), loader.Fill(slot, byte(i), 4), loader.Record(loaded),
					s.Wait(loaded), s.Launch(probe{Dst: out.Ptr.Add(4 * i), Src: slot, N: 1}.kernel()), s.Record(read))
			}
			err = cmp.Or(err, s.Sync())
			for i, got := range words(out.Bytes) {
				if want := 3 * 0x01010101 * uint32(i); err != nil || got != want {
					r.Errorf("round %d gave %#x, want %#x (error %v)", i, got, want, err)
					return
				}
			}
		})
	}
	var all sync.WaitGroup
	for _, user := range users {
		all.Go(user)
	}
	all.Wait()
}

func parallelRunsEachTaskOnce(r *rig) {
	kernel := device.Kernel{Name: "count", Run: func(h device.Host) {
		busy := make([]atomic.Bool, r.dev.Info().Processors)
		for tasks := range 200 {
			runs := make([]int, tasks)
			h.Parallel(tasks, func(task, worker int) {
				if busy[worker].Swap(true) {
					panic("two tasks have the same worker")
				}
				runs[task]++
				busy[worker].Store(false)
			})
			for _, n := range runs {
				if n != 1 {
					panic("a task did not run exactly once")
				}
			}
		}
	}}
	a, b, c := r.stream(), r.stream(), r.stream()
	r.ok(a.Launch(kernel), b.Launch(kernel), c.Launch(kernel), a.Sync(), b.Sync(), c.Sync())
}

func panicPoisons(r *rig) {
	a, b, e, c := r.stream(), r.stream(), r.event(), r.cell()
	bad := device.Kernel{Name: "doomed", Run: func(h device.Host) {
		h.Parallel(64, func(int, int) { panic("boom") })
	}}
	r.ok(a.Record(e), a.Launch(bad, c.step(1)))
	err := a.Sync()
	r.fails(device.ErrContextPoisoned, err, b.Sync(), e.Sync(), errorOf(e.Done()))
	r.fails(device.ErrContextPoisoned, b.Launch(c.step(1)), b.Fill(c.Ptr, 1, 4), b.Record(e), b.Wait(e), errorOf(r.dev.NewStream(device.Normal)))
	if err != nil && (!strings.Contains(err.Error(), "doomed") || !strings.Contains(err.Error(), "boom")) {
		r.Errorf("%q does not name the kernel and the cause", err)
	}
	r.expect(c, 0)
}
