package kv

import (
	"slices"
	"sync"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
)

// A Cache is what one sequence remembers. The zero Cache is empty. Its methods are those of
// ops.KVCache, which documents them.
type Cache struct {
	mu       sync.Mutex
	now      prefix
	snapshot prefix
	busy     bool // a step has now to itself, but for its length
	closed   bool
}

var errInUse = errors.New("the KV cache is in use by a run")

func (c *Cache) checkIdle() error {
	if c.closed {
		return errors.Wrap(device.ErrClosed, "the KV cache is closed")
	}
	if c.busy {
		return errInUse
	}
	return nil
}

// Len returns the number of tokens.
func (c *Cache) Len() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.now.length
}

// Snapshot keeps the present length within reach of Rewind.
func (c *Cache) Snapshot() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.checkIdle(); err != nil {
		return err
	}
	if c.snapshot.truncate(0); c.now.length > 0 && c.now.layout.forgets() {
		c.snapshot = c.now.share()
	}
	return nil
}

// Rewind keeps as many of the first n tokens as it can, and returns how many that is.
func (c *Cache) Rewind(n int) (kept int, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if n < 0 {
		return c.now.length, errors.Errorf("cannot rewind to %d tokens", n)
	}
	if err := c.checkIdle(); err != nil || n >= c.now.length {
		return c.now.length, err
	}
	if !c.now.reaches(n) {
		c.now.truncate(0)
		c.now = c.snapshot.share()
		if n = min(n, c.now.length); !c.now.reaches(n) {
			n = 0
		}
	}
	if c.now.truncate(n); n < c.snapshot.length {
		c.snapshot.truncate(0)
	}
	return n, nil
}

// Fork returns a cache that shares this one's memory.
func (c *Cache) Fork() (*Cache, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.checkIdle(); err != nil {
		return nil, err
	}
	return &Cache{now: c.now.share(), snapshot: c.snapshot.share()}, nil
}

// Close releases the memory.
func (c *Cache) Close() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.busy {
		return errInUse
	}
	c.now.truncate(0)
	c.snapshot.truncate(0)
	c.closed = true
	return nil
}

// claim gives the cache to a step of a graph with that layout.
func (c *Cache) claim(l *Layout) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.checkIdle(); err != nil {
		return err
	}
	if c.now.length > 0 && c.now.layout != l && !slices.Equal(c.now.layout.stores, l.stores) {
		return errors.Errorf("the KV cache holds %d tokens that other ops have read: a cache serves one model", c.now.length)
	}
	c.now.layout, c.busy = l, true
	for len(c.now.tables) < len(l.groups) {
		c.now.tables = append(c.now.tables, nil)
	}
	return nil
}
