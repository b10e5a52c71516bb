package spin_test

import (
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/sluice/sluice/internal/sys/spin"
)

func TestUntilWithNoTimeAsksOnce(t *testing.T) {
	for _, holds := range []bool{false, true} {
		asked := 0
		if got := spin.Until(0, func() bool { asked++; return holds }); got != holds || asked != 1 {
			t.Errorf("got %v after %d polls of a condition that is %v", got, asked, holds)
		}
	}
}

// Lock relies on this, since its condition takes the lock.
func TestUntilStopsAtTheFirstPollThatHolds(t *testing.T) {
	for want := 1; want <= 100; want++ {
		asked := 0
		if !spin.Until(time.Hour, func() bool { asked++; return asked == want }) || asked != want {
			t.Fatalf("%d polls, want %d", asked, want)
		}
	}
}

func TestUntilGivesUpOnlyAfterItsLimit(t *testing.T) {
	const limit = 2 * time.Millisecond
	start := time.Now()
	if held, waited := spin.Until(limit, func() bool { return false }), time.Since(start); held || waited < limit {
		t.Errorf("got %v after %v", held, waited)
	}
}

func TestLockExcludesWhetherItSpinsOrSleeps(t *testing.T) {
	const goroutines, turns = 8, 200
	for _, limit := range []time.Duration{0, time.Microsecond, 100 * time.Microsecond} {
		var mu sync.Mutex
		var wg sync.WaitGroup
		count := 0
		for range goroutines {
			wg.Go(func() {
				for range turns {
					spin.Lock(limit, &mu)
					before := count
					runtime.Gosched()
					count = before + 1
					mu.Unlock()
				}
			})
		}
		if wg.Wait(); count != goroutines*turns {
			t.Errorf("limit %v: counted %d of %d", limit, count, goroutines*turns)
		}
	}
}
