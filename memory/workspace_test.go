package memory

import (
	"math"
	"slices"
	"sync"
	"testing"

	"github.com/pkg/errors"
	"pgregory.net/rapid"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/devicetest"
)

const workspaceLargest = 4096

type workspaceModelLoan struct {
	Workspace
	size, n, noise int
}

// A workspaceModel is a pool as two numbers a bucket. Each loan is written when it starts and read
// when it ends, by work that stays queued.
type workspaceModel struct {
	*heapProbe
	pool   *WorkspacePool
	budget int
	idle   map[int]int // buffers, by size
	loans  []workspaceModelLoan
}

func newWorkspaceModel(t heapT, dev device.Device, budget int) *workspaceModel {
	m := &workspaceModel{heapProbe: newHeapProbe(t, dev, workspaceLargest), budget: budget, idle: map[int]int{}}
	m.pool = NewWorkspacePool(m.streams[0].Stream, WorkspaceBudget(budget))
	return m
}

func workspaceModelSize(n int) int {
	size := 1
	for size < n {
		size *= 2
	}
	return size
}

func (m *workspaceModel) bytes() (lent, idle int) {
	for _, l := range m.loans {
		lent += l.size
	}
	for size, buffers := range m.idle {
		idle += size * buffers
	}
	return lent, idle
}

func (m *workspaceModel) get(n, noise int) {
	size := workspaceModelSize(n)
	lent, idle := m.bytes()
	if m.idle[size] > 0 {
		m.idle[size]--
	} else if lent+idle+size > m.budget {
		clear(m.idle)
	}
	w, err := m.pool.Get(n)
	if lent+size > m.budget {
		var oom *OutOfMemoryError
		if !errors.As(err, &oom) || *oom != (OutOfMemoryError{Wanted: size, Held: lent, Free: m.budget - lent}) {
			m.t.Fatalf("%d bytes with %d of %d lent: %v", n, lent, m.budget, err)
		}
		return
	}
	heapOK(m.t, err)
	m.write(m.streams[0], w.Ptr(), noise, n)
	m.loans = append(m.loans, workspaceModelLoan{w, size, n, noise})
}

func (m *workspaceModel) put(i int) {
	l := m.loans[i]
	m.expect(m.streams[0], l.Ptr(), l.noise, l.n)
	m.pool.Put(l.Workspace)
	m.pool.Put(l.Workspace)
	m.loans = slices.Delete(m.loans, i, i+1)
	m.idle[l.size]++
}

func (m *workspaceModel) withBucket(n int) {
	size, serves, ran := workspaceModelSize(n), false, false
	exists := m.idle[size] > 0 || slices.ContainsFunc(m.loans, func(l workspaceModelLoan) bool { return l.size == size })
	for other, buffers := range m.idle {
		serves = serves || exists && other >= size && buffers > 0
	}
	got, err := m.pool.WithBucket(n, func(ptr device.Ptr) error {
		ran = true
		return m.streams[0].Fill(ptr, 0xff, n)
	})
	if got != exists || ran != serves || errors.Is(err, ErrWorkspaceBusy) != (exists && !serves) {
		m.t.Fatalf("WithBucket(%d) = %v, %v and ran %v; the model has %v and %v", n, got, err, ran, exists, serves)
	}
}

func TestWorkspacePoolAgreesWithItsModel(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		checkHeapProperty(t, func(t *rapid.T) {
			m := newWorkspaceModel(t, dev, rapid.IntRange(1, 8*workspaceLargest).Draw(t, "budget"))
			sizes := rapid.IntRange(1, workspaceLargest)
			t.Repeat(map[string]func(*rapid.T){
				"get":        func(t *rapid.T) { m.get(sizes.Draw(t, "n"), sizes.Draw(t, "noise")) },
				"withBucket": func(t *rapid.T) { m.withBucket(sizes.Draw(t, "n")) },
				"put": func(t *rapid.T) {
					if len(m.loans) == 0 {
						t.Skip("nothing is on loan")
					}
					m.put(rapid.IntRange(0, len(m.loans)-1).Draw(t, "loan"))
				},
				"trim": func(t *rapid.T) {
					_, idle := m.bytes()
					if freed, err := m.pool.Trim(); freed != idle || err != nil {
						t.Fatalf("Trim = %d, %v; want %d", freed, err, idle)
					}
					clear(m.idle)
				},
				"": func(t *rapid.T) {
					lent, idle := m.bytes()
					if s := m.pool.Stats(); s.LentBytes != lent || s.HeldBytes != lent+idle || s.PeakBytes > m.budget {
						t.Fatalf("%+v; the model has %d lent and %d idle", s, lent, idle)
					}
				},
			})
			for len(m.loans) > 0 {
				m.put(0)
			}
			heapOK(t, m.pool.Close())
			m.close()
		})
	})
}

func TestWorkspacePoolLendsToNestedAndConcurrentBorrowers(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		s := newHeapStream(t, dev)
		pool := NewWorkspacePool(s)
		var wg sync.WaitGroup
		for g := range 8 {
			wg.Go(func() {
				probe := newHeapProbe(heapGoroutineT{t}, dev, 1000, s)
				defer probe.close()
				var nest func(depth int)
				nest = func(depth int) {
					w, err := pool.Get(1000)
					heapOK(probe.t, err)
					defer pool.Put(w)
					if probe.write(s, w.Ptr(), 4*g+depth, 1000); depth > 0 {
						nest(depth - 1)
					}
					probe.expect(s, w.Ptr(), 4*g+depth, 1000)
				}
				for i := range 50 {
					if nest(3); i%10 == g {
						_, err := pool.Trim()
						heapOK(probe.t, err)
					}
				}
			})
		}
		wg.Wait()
		heapOK(t, pool.Close())
	})
}

func TestWorkspacePoolEnsuresBucketsOfPowersOfTwo(t *testing.T) {
	pool := NewWorkspacePool(newHeapStream(t, heapHost(t)))
	for n, want := range map[int]int{0: 0, 1: 1, 1000: 1024, 1024: 1024, 1025: 2048} {
		if got, err := pool.Ensure(n); got != want || err != nil {
			t.Errorf("Ensure(%d) = %d, %v; want %d", n, got, err, want)
		}
		if ok, err := pool.WithBucket(n, func(device.Ptr) error { return errHeapTest }); !ok || !errors.Is(err, errHeapTest) {
			t.Errorf("WithBucket(%d) = %v, %v; want f's error", n, ok, err)
		}
	}
	for _, n := range []int{-1, maxRequest, math.MaxInt} {
		_, err := pool.Ensure(n)
		if ok, _ := pool.WithBucket(n, nil); ok || err == nil {
			t.Errorf("%d bytes were accepted", n)
		}
	}
	heapOK(t, pool.Close())
	if _, err := pool.Get(1); !errors.Is(err, device.ErrClosed) || pool.Stats().DeviceAllocs != 3 {
		t.Errorf("after Close: %v, with %+v", err, pool.Stats())
	}
}

func TestWorkspacePoolSteadyStateCallsNeitherDeviceNorAllocator(t *testing.T) {
	spy := newHeapSpy(t, heapHost(t))
	pool := NewWorkspacePool(spy)
	defer pool.Close()
	allocs := testing.AllocsPerRun(100, func() { _, _ = pool.Ensure(5000) })
	if allocs != 0 || spy.calls() != 0 || pool.Stats().DeviceAllocs != 1 {
		t.Errorf("%v Go allocations a loan, %d stream calls and %+v", allocs, spy.calls(), pool.Stats())
	}
}

func TestWorkspacePoolReclaimsAHeapsEmptyPages(t *testing.T) {
	ledger := NewLedger(heapMiB)
	r := newHostHeapRig(t, HeapConfig{Ledger: ledger})
	r.free(r.touched(100))
	pool := NewWorkspacePool(r.s, WorkspaceLedger(ledger), WorkspaceReclaim(func() error { _, err := r.Trim(); return err }))
	defer pool.Close()
	if _, err := pool.Ensure(1000); err != nil || ledger.Held() != 1024 {
		t.Errorf("%v, with %d bytes held", err, ledger.Held())
	}
}

func TestWorkspacePoolSurvivesTheFailureOfEachDeviceCall(t *testing.T) {
	failEachHeapCall(t, func(t *testing.T, dev device.Device) {
		probe, ledger := newHeapProbe(t, dev, workspaceLargest), NewLedger(workspaceLargest)
		s := probe.streams[0].Stream
		pool := NewWorkspacePool(s, WorkspaceLedger(ledger))
		for i, n := range []int{100, 1000, 100, 4000, 2000} {
			var w Workspace
			probe.retry(func() (err error) { w, err = pool.Get(n); return err })
			probe.write(s, w.Ptr(), i, n)
			probe.expect(s, w.Ptr(), i, n)
			pool.Put(w)
		}
		probe.retry(pool.Close)
		if probe.close(); ledger.Held() != 0 {
			t.Errorf("the ledger still holds %d bytes", ledger.Held())
		}
	})
}
