package streams_test

import (
	"errors"
	"slices"
	"sync"
	"testing"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/device/host"
	"github.com/sluice/sluice/streams"
)

var (
	short    = streams.Hints{Workload: streams.Short}
	long     = streams.Hints{Workload: streams.Long}
	transfer = streams.Hints{Workload: streams.Transfer}
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// served returns the distinct streams that a gives out for h while none is released.
func served(a streams.Allocator, h streams.Hints) (got []device.Stream) {
	for range 20 {
		if s := must(a.Acquire(h)); !slices.Contains(got, s) {
			got = append(got, s)
		}
	}
	return got
}

func overlap(a, b []device.Stream) bool {
	return slices.ContainsFunc(a, func(s device.Stream) bool { return slices.Contains(b, s) })
}

func checkClasses(t *testing.T, pool *streams.PooledAllocator, mixed bool) {
	t.Helper()
	n, urgent, bulk, copies := pool.Size(), served(pool, short), served(pool, long), served(pool, transfer)
	if n >= 2 && (overlap(copies, urgent) || overlap(copies, bulk)) {
		t.Errorf("of %d streams, transfers share one with kernels", n)
	}
	if n < 3 {
		return
	}
	if overlap(urgent, bulk) || len(urgent)+len(bulk)+len(copies) != n {
		t.Errorf("%d streams are split into %d, %d and %d", n, len(urgent), len(bulk), len(copies))
	}
	if s := must(pool.Acquire(streams.Hints{Workload: streams.Long, Priority: device.High})); !slices.Contains(urgent, s) {
		t.Errorf("of %d streams, long work of high priority did not get an urgent one", n)
	}
	if mixed && (urgent[0].Priority() != device.High || bulk[0].Priority() != device.Normal) {
		t.Errorf("of %d streams, short work has priority %d and long work %d", n, urgent[0].Priority(), bulk[0].Priority())
	}
}

func TestAPoolOfAnySizeKeepsItsClassesApart(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		for n := 1; n <= 10; n++ {
			pool := must(streams.WithSize(dev, n))
			checkClasses(t, pool, true)
			if err := pool.Close(); err != nil || pool.Size() != n || pool.Device() != dev {
				t.Errorf("a pool of %d has size %d and closed with %v", n, pool.Size(), err)
			}
		}
	})
}

func TestACallersStreamsAreClassedWhateverTheirPrioritiesAndStayOpen(t *testing.T) {
	dev := devicetest.Watch(t, host.New())
	for n := 1; n <= 5; n++ {
		for highs := range 1 << n {
			var own []device.Stream
			for i := range n {
				own = append(own, must(dev.NewStream(device.Priority(highs>>i&1))))
			}
			pool := must(streams.New(own))
			checkClasses(t, pool, highs != 0 && highs != 1<<n-1)
			err := pool.Close()
			for _, s := range own {
				err = errors.Join(err, s.Sync(), s.Close())
			}
			if err != nil {
				t.Fatal(err)
			}
		}
	}
}

func TestTheLeastLoadedStreamIsNextAndEqualsTakeTurns(t *testing.T) {
	pool := must(streams.WithSize(devicetest.Watch(t, host.New()), 5))
	defer pool.Close()
	var turns []device.Stream
	for i := range 6 {
		turns = append(turns, must(pool.Acquire(long)))
		pool.Release(turns[i])
		pool.Release(turns[i]) // one too many must not make it look less loaded
	}
	if !slices.Equal(turns[:3], turns[3:]) || turns[0] == turns[1] || turns[1] == turns[2] || turns[0] == turns[2] {
		t.Error("three idle streams did not take turns")
	}
	for range 3 {
		must(pool.Acquire(long))
	}
	pool.Release(turns[1])
	if must(pool.Acquire(long)) != turns[1] {
		t.Error("a busy stream was chosen over the idle one")
	}
}

func TestBadPoolsAreRefused(t *testing.T) {
	a, b := host.New(), host.New()
	defer a.Close()
	defer b.Close()
	s, foreign := must(a.NewStream(device.Normal)), must(b.NewStream(device.Normal))
	for name, list := range map[string][]device.Stream{"none": nil, "nil": {nil}, "twice": {s, s}, "two devices": {s, foreign}} {
		if _, err := streams.New(list); err == nil {
			t.Errorf("%s: no error", name)
		}
	}
	if _, err := streams.WithSize(a, 0); err == nil {
		t.Error("size 0: no error")
	}
}

func TestAFailedCreationUndoesItself(t *testing.T) {
	for n := range 4 {
		dev := devicetest.Watch(t, host.New())
		dev.FailAt(n)
		if _, err := streams.WithSize(dev, 4); !errors.Is(err, devicetest.ErrInjected) || errors.Is(err, device.ErrContextPoisoned) {
			t.Errorf("failing call %d gave %v", n, err)
		}
		dev.PoisonAt(n)
		if _, err := streams.WithSize(dev, 4); !errors.Is(err, device.ErrContextPoisoned) {
			t.Errorf("poisoning call %d gave %v", n, err)
		}
		if _, err := streams.NewPerOwner(dev).Acquire(short); !errors.Is(err, device.ErrContextPoisoned) {
			t.Errorf("an owner's first stream gave %v", err)
		}
	}
}

func TestAnOwnerKeepsItsOwnStreams(t *testing.T) {
	a := streams.NewPerOwner(devicetest.Watch(t, host.New()))
	defer a.Close()
	first := must(a.Acquire(short))
	a.Release(first)
	urgent := must(a.Acquire(streams.Hints{Priority: device.High}))
	if others := []device.Stream{must(a.Acquire(streams.Hints{Owner: 1})), must(a.Acquire(transfer)), urgent}; slices.Contains(others, first) {
		t.Error("another owner, a transfer or another priority got the same stream")
	}
	if must(a.Acquire(long)) != first || urgent.Priority() != device.High {
		t.Error("the owner's stream changed, or its priority was ignored")
	}
}

func TestPassingOwnersReuseOnlyIdleStreams(t *testing.T) {
	dev := devicetest.Watch(t, host.New())
	a := streams.NewPerOwner(dev)
	defer a.Close()
	held := must(a.Acquire(short))
	for owner := range uint64(1000) {
		s := must(a.Acquire(streams.Hints{Owner: 1 + owner}))
		if s == held {
			t.Fatalf("owner %d got a stream that is held", 1+owner)
		}
		a.Release(s)
	}
	if n := dev.Live().Streams; n != 32 {
		t.Errorf("there are %d streams", n)
	}
}

func TestEveryStrategyServesManyGoroutinesUntilClosed(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		for name, a := range map[string]streams.Allocator{
			"pooled": must(streams.WithSize(dev, 3)), "single": must(streams.NewSingle(dev)), "per owner": streams.NewPerOwner(dev),
		} {
			var all sync.WaitGroup
			for owner := range uint64(8) {
				all.Go(func() {
					for i := range 60 {
						s := must(a.Acquire(streams.Hints{Workload: streams.Workload(i % 3), Owner: owner}))
						if err := s.Sync(); err != nil || s.Device() != a.Device() {
							t.Errorf("%s: a stream of %T, with error %v", name, s.Device(), err)
						}
						a.Release(s)
					}
				})
			}
			all.Wait()
			if _, err := a.Acquire(streams.Hints{Workload: 9}); err == nil {
				t.Errorf("%s: an unknown workload was served", name)
			}
			closing := errors.Join(a.Close(), a.Close())
			if _, err := a.Acquire(short); closing != nil || !errors.Is(err, device.ErrClosed) {
				t.Errorf("%s: Close gave %v, and then Acquire %v", name, closing, err)
			}
		}
	})
}
