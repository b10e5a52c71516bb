package exec

import (
	"runtime"

	"github.com/pkg/errors"
	"golang.org/x/sync/errgroup"
)

// inParallel calls f for 0 to n-1 on all cores, and returns one of its errors.
func inParallel(n int, f func(i int) error) error {
	if n == 1 {
		return f(0)
	}
	var all errgroup.Group
	all.SetLimit(runtime.GOMAXPROCS(0))
	for i := range n {
		all.Go(func() error { return guarded(func() error { return f(i) }) })
	}
	return all.Wait()
}

// guarded turns a panic into an error. It is for users' sources, on goroutines that nobody else guards.
func guarded(f func() error) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = errors.Errorf("panic: %v", cause)
		}
	}()
	return f()
}
