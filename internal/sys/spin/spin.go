// Package spin waits without sleeping, for things that come sooner than a thread could wake.
package spin

import (
	"sync"
	"time"
)

// Until polls for at most limit, and reports whether the condition came to hold.
func Until(limit time.Duration, holds func() bool) bool {
	if held := holds(); held || limit == 0 {
		return held
	}
	for start := time.Now(); time.Since(start) < limit; {
		for range 32 {
			if pause(); holds() {
				return true
			}
		}
	}
	return false
}

// Lock takes a lock that is held briefly, and sleeps for it only after limit.
func Lock(limit time.Duration, mu *sync.Mutex) {
	if !Until(limit, mu.TryLock) {
		mu.Lock()
	}
}
