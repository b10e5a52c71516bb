package memory

import (
	"context"
	"math/rand/v2"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
)

func TestSixteenGoroutinesShareAFewSlotsAndGiveUpAtRandom(t *testing.T) {
	m := newExpertFile(t, 6, smallExpert, largeExpert)
	m.eachTier(t, func(t *testing.T, dev device.Device, tier ArenaOption) {
		for _, slots := range []int{1, 5} {
			spin := func(c *arenaConfig) { c.tuning.spin = time.Duration(slots-1) * time.Microsecond }
			_, cache := openCache(t, dev, m.slots(slots), m.layers(), tier, spin)
			var users sync.WaitGroup
			for id := range uint64(16) {
				u := newCacheUser(t, dev, m, cache)
				users.Go(func() {
					ctx, cancel := context.WithTimeout(t.Context(), time.Duration(rand.N(5000))*time.Microsecond)
					defer cancel()
					if err := u.wander(ctx, id, 6); err != nil && !errors.Is(err, context.DeadlineExceeded) {
						t.Error(err)
					}
					if err := u.wander(t.Context(), 100+id, 8); err != nil {
						t.Error(err)
					}
				})
			}
			users.Wait()
		}
	})
}

// gate holds every read back until the function that it returns is called.
func (m *expertFile) gate(t *testing.T) (open func()) {
	opened := make(chan struct{})
	m.hook(func(ExpertKey, []byte) error { <-opened; return nil })
	open = sync.OnceFunc(func() { close(opened) })
	t.Cleanup(open)
	return open
}

func TestASharedLoadIsAMissForBothAndOutlivesWhoBeganIt(t *testing.T) {
	m, dev := newExpertFile(t, 4, smallExpert), lateDiscrete(t)
	_, cache := openCache(t, dev, m.slots(2), m.layers())
	u, open := newCacheUser(t, dev, m, cache), m.gate(t)
	ctx, cancel := context.WithCancel(t.Context())
	first, err := cache.Acquire(ctx, Request{Experts: []int{3}})
	succeed(t, err)
	second, err := cache.Acquire(t.Context(), Request{Experts: []int{3}})
	succeed(t, err)

	cancel()
	if err := first.Await(ctx, u.stream); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
	succeed(t, first.Release(u.stream))
	open()
	succeed(t, second.Await(t.Context(), u.stream))
	succeed(t, u.read(0, second.Misses()))
	succeed(t, second.Release(u.stream))
	succeed(t, u.verify())
	if s := cache.Stats(); len(second.Misses()) != 1 || s.Misses != 2 || s.Shared != 1 || s.BytesLoaded != 8041 || s.Stalled <= 0 {
		t.Errorf("%v, %+v", second.Misses(), s)
	}
}

func awaitWaiters(c *ExpertCache, n int) {
	for {
		c.mu.Lock()
		waiting := len(c.table.classes[0].waiters)
		c.mu.Unlock()
		if waiting == n {
			return
		}
		runtime.Gosched()
	}
}

func TestHitsCannotStarveARequestThatWaitsForTheSlot(t *testing.T) {
	m := newExpertFile(t, 4, smallExpert)
	_, cache := openCache(t, lateDiscrete(t), 0, m.layers())
	holder, err := cache.Acquire(t.Context(), Request{Experts: []int{0}})
	succeed(t, err)
	var waiters sync.WaitGroup
	served := make(chan int, 3)
	for i, expert := range []int{1, 0, 2} {
		waiters.Go(func() {
			lease, err := cache.Acquire(t.Context(), Request{Experts: []int{expert}})
			if served <- expert; err != nil || lease.Release(nil) != nil {
				t.Error("a request failed: ", err)
			}
		})
		awaitWaiters(cache, i+1)
	}
	succeed(t, holder.Release(nil))
	waiters.Wait()
	if order := [3]int{<-served, <-served, <-served}; order != [3]int{1, 0, 2} {
		t.Errorf("served in the order %v", order)
	}
}

func TestFreeTurnsWaitersAwayAndWaitsForLeasesAndReads(t *testing.T) {
	m, dev := newExpertFile(t, 4, smallExpert), lateDiscrete(t)
	arena, cache := openCache(t, dev, 0, m.layers())
	u, open := newCacheUser(t, dev, m, cache), m.gate(t)
	lease, err := cache.Acquire(t.Context(), Request{Experts: []int{0}})
	succeed(t, err)
	waiter, freed := make(chan error), make(chan error)
	go func() { waiter <- u.miss(t.Context(), 1) }()
	awaitWaiters(cache, 1)
	var released atomic.Bool
	go func() {
		if err := arena.Free(); err != nil || released.Load() {
			freed <- err
			return
		}
		freed <- errors.New("freed under a lease")
	}()
	if err := <-waiter; !errors.Is(err, device.ErrClosed) {
		t.Errorf("the waiter got %v", err)
	}
	open()
	succeed(t, lease.Await(t.Context(), u.stream))
	succeed(t, u.read(0, lease.Misses()))
	released.Store(true)
	succeed(t, lease.Release(u.stream))
	succeed(t, <-freed)
	succeed(t, u.verify())
}
