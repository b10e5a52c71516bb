package exec

import (
	"fmt"
	"sync/atomic"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/moe"
)

// A checker asks a source whether its bytes have changed. Its first refusal is final, even if the
// file is put back: what was read in between may still be in the cache.
type checker struct {
	source moe.CheckedSource
	failed atomic.Pointer[error]
}

// checkerOf returns a checker of source. The layers of one checkpoint share one, through the
// comparable key that package checkpoint gives them, so that a token costs one system call a file.
func (c *Core) checkerOf(source moe.CheckedSource) *checker {
	keyed, ok := source.(interface{ CheckKey() any })
	if !ok {
		return &checker{source: source}
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	key := keyed.CheckKey()
	if c.checkers[key] == nil {
		c.checkers[key] = &checker{source: source}
	}
	return c.checkers[key]
}

func (c *checker) check() error {
	if c.failed.Load() == nil {
		err := errors.Wrap(c.ask(), "the experts' source")
		if err == nil {
			return nil
		}
		c.failed.CompareAndSwap(nil, &err)
	}
	return *c.failed.Load()
}

// ask turns a panic into an error, since a run that did not end would keep Close waiting for ever.
func (c *checker) ask() (err error) {
	defer func() {
		if p := recover(); p != nil {
			err = errors.Errorf("panic: %v", p)
		}
	}()
	return c.source.Check()
}

// checkSources fails a run whose experts may have changed under it. If the run has failed already,
// the change is put first, as the likely cause.
func (r *Run) checkSources() {
	for _, source := range r.sources {
		if err := source.check(); err != nil {
			if r.err != nil {
				err = fmt.Errorf("%w: %w", err, r.err)
			}
			r.err = err
			return
		}
	}
}
