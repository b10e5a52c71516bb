package ops

import (
	"sync"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/ops/internal/exec"
)

// growthStep is how many positions the keys and values grow by at a time.
const growthStep = 256

// A KVCache is what one sequence remembers between runs of one graph: its length, the keys and
// values of each [Attention], and the state of each [DeltaNet].
//
// A run of a [Machine] that succeeds advances it by the run's tokens. One that fails leaves it as
// it was.
type KVCache struct {
	rt *Runtime

	mu       sync.Mutex
	length   int
	snapshot int // the length at which states were saved
	closed   bool
	stores   []*kvStore
	states   []*recurrentState

	run    *exec.Run // that has stores and states to itself, from its first use of them to its end
	tokens int       // that it appends
}

// A kvStore holds one attention op's keys and values.
type kvStore struct {
	keys, values     *exec.Buffer
	capacity, length int // in positions
}

// A recurrentState is the state of one recurrence. A buffer is never rewritten, so that saving or
// abandoning one costs nothing. The nil buffer is the state before any token.
type recurrentState struct {
	current, next, saved *exec.Buffer
}

// NewKVCache returns an empty cache. It takes memory as it grows, until it is closed.
func (rt *Runtime) NewKVCache() *KVCache { return &KVCache{rt: rt} }

// KVBytes returns the device memory that one [Attention] takes for a sequence of that many tokens,
// with keys of the given width: float16 on a GPU, and float32 on the CPU.
func (rt *Runtime) KVBytes(tokens, width int) int {
	return 2 * roundUp(tokens, growthStep) * width * kernel.CacheBytes(rt.Info().Kind)
}

func roundUp(n, step int) int { return (n + step - 1) / step * step }

// Len returns the number of tokens in the cache.
func (c *KVCache) Len() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.length
}

// Snapshot saves the recurrent state, so that the cache can later return to its present length. It
// replaces the previous snapshot. A cache without a [DeltaNet] needs none.
func (c *KVCache) Snapshot() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.checkIdle(); err != nil {
		return err
	}
	c.snapshot = c.length
	for _, s := range c.states {
		replace(&s.saved, s.current.Retain())
	}
	return nil
}

// Rewind forgets all but the first n tokens, and returns how many it kept. Recurrent state cannot
// be unwound, so with a [DeltaNet] that may be fewer: as many as at the snapshot, or none.
func (c *KVCache) Rewind(n int) (kept int, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if n < 0 {
		return c.length, errors.Errorf("cannot rewind to %d tokens", n)
	}
	if err := c.checkIdle(); err != nil || n >= c.length {
		return c.length, err
	}
	if n < c.snapshot {
		c.snapshot = 0
		for _, s := range c.states {
			replace(&s.saved, nil)
		}
	}
	for _, s := range c.states {
		replace(&s.current, s.saved.Retain())
		n = c.snapshot
	}
	for _, s := range c.stores {
		s.length = min(s.length, n)
	}
	c.length = n
	return n, nil
}

// Close releases the cache's memory.
func (c *KVCache) Close() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.run != nil {
		return errInUse
	}
	c.closed = true
	for _, s := range c.stores {
		replace(&s.keys, nil)
		replace(&s.values, nil)
	}
	for _, s := range c.states {
		replace(&s.current, nil)
		replace(&s.saved, nil)
	}
	return nil
}

var errInUse = errors.New("the KV cache is in use by a run")

func (c *KVCache) checkIdle() error {
	if c.closed {
		return errors.Wrap(device.ErrClosed, "the KV cache is closed")
	}
	if c.run != nil {
		return errInUse
	}
	return nil
}

// replace releases *slot, and hands it the caller's reference to b.
func replace(slot **exec.Buffer, b *exec.Buffer) {
	(*slot).Release()
	*slot = b
}

// extend registers an op's memory with the cache, which must have no tokens that the op has missed.
func (c *KVCache) extend(register func()) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.length > 0 {
		return errors.Errorf("the KV cache already holds %d tokens that this op has not seen", c.length)
	}
	if err := c.checkIdle(); err != nil {
		return err
	}
	register()
	return nil
}

// join has the cache take part in r, which appends tokens, and returns their first position.
func (c *KVCache) join(r *exec.Run, tokens int) (past int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.run != r {
		if r.Fail(c.checkIdle()); r.Err() != nil {
			return 0
		}
		c.run, c.tokens = r, tokens
		r.AtEnd(c.leave)
		if c.length == 0 {
			r.StartSequence()
		}
	}
	if tokens != c.tokens {
		r.Fail(errors.Errorf("one op appends %d tokens to the KV cache and another %d", c.tokens, tokens))
	}
	return c.length
}

// leave ends the cache's part in a run.
func (c *KVCache) leave(ok bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, s := range c.states {
		if ok && s.next != nil {
			s.current, s.next = s.next, s.current
		}
		replace(&s.next, nil)
	}
	if ok {
		c.length += c.tokens
	}
	for _, s := range c.stores {
		s.length = min(s.length, c.length)
	}
	c.run = nil
}

// append makes room for tokens more positions of rowBytes each, after the first past.
func (s *kvStore) append(r *exec.Run, past, tokens, rowBytes int) {
	if s.length != past {
		r.Fail(errors.Errorf("the KV cache holds %d tokens but this op has seen %d: a cache serves one graph", past, s.length))
	}
	if need := past + tokens; need > s.capacity && r.Err() == nil {
		capacity := roundUp(need, growthStep)
		for _, slot := range []**exec.Buffer{&s.keys, &s.values} {
			larger := r.Alloc(capacity * rowBytes)
			if past > 0 {
				r.Copy(r.Ptr(larger), r.Ptr(*slot), past*rowBytes)
			}
			if r.Err() != nil {
				larger.Release()
				return
			}
			replace(slot, larger)
		}
		s.capacity = capacity
	}
	if r.Err() == nil {
		s.length = past + tokens
	}
}
