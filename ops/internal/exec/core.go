// Package exec runs layers on a device. It joins memory, streams and kernels, and knows nothing of
// Gorgonia.
//
// A [Core] is the state that goroutines share. Each of them does its work in a [Run], on one stream. A
// [Buffer] holds a value, a [Weight] a dense matrix, and a [Layer] stands for experts that come and go.
//
// A graph's ops describe their work to a [List]. For a prompt that is a [Queue], which launches it a
// stretch at a time. For decoding, [Replay] makes a plan of it once, and replays that at every step.
package exec

import (
	"cmp"
	"context"
	"log/slog"
	"sync"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/internal/kernel/cpu"
	"github.com/sluice/sluice/internal/kernel/cuda"
	"github.com/sluice/sluice/memory"
	"github.com/sluice/sluice/streams"
)

// Config is what a Core is made from. The caller keeps ownership of Streams and its device.
type Config struct {
	Streams      streams.Allocator
	Logger       *slog.Logger
	Experts      Budget // for the arena
	Host         Budget // for the host tier
	MemoryLimit  int    // for everything else on the device; zero for none
	RingSlots    int
	Arena        []memory.ArenaOption
	Recorder     *Recorder // optional
	Exact        bool
	NoRelocation bool
	Sharing      Sharing
	Threads      int // that compute misses on the CPU; zero for most
}

// A Core holds a device's weights, pools and expert cache. It is safe for concurrent use.
type Core struct {
	cfg       Config
	dev       device.Device
	info      device.Info
	backend   kernel.Backend
	ledger    *memory.Ledger
	heap      *memory.Heap
	pinned    *memory.Heap
	experts   experts
	sharer    *sharer // optional
	resources resourcePool

	active    sync.WaitGroup // counts runs; Add is called under mu
	mu        sync.Mutex
	closed    bool
	lanes     map[device.Stream]*memory.WorkspacePool
	parked    device.Stream
	parkedFor streams.Hints
	checkers  map[any]*checker
}

// New returns a Core with nothing loaded.
func New(cfg Config) *Core {
	dev := cfg.Streams.Device()
	c := &Core{
		cfg:      cfg,
		dev:      dev,
		info:     dev.Info(),
		ledger:   memory.NewLedger(cfg.MemoryLimit),
		checkers: map[any]*checker{},
		lanes:    map[device.Stream]*memory.WorkspacePool{},
	}
	if c.info.Kind == device.CUDA {
		c.backend = cuda.New(dev)
	} else {
		c.backend = cpu.New(dev)
	}
	c.heap = memory.NewHeap(dev, memory.HeapConfig{Ledger: c.ledger, NoRelocation: cfg.NoRelocation, Reclaim: c.trim})
	c.pinned = memory.NewHeap(dev, memory.HeapConfig{Pinned: true, NoRelocation: cfg.NoRelocation})
	c.experts.core, c.resources.core = c, c
	c.sharer = newSharer(c)
	return c
}

// Info describes the device.
func (c *Core) Info() device.Info { return c.info }

// Exact reports whether activations stay in float32.
func (c *Core) Exact() bool { return c.cfg.Exact }

// enter counts the caller as work in flight, until it calls c.active.Done.
func (c *Core) enter() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return errors.Wrap(device.ErrClosed, "the runtime is closed")
	}
	c.active.Add(1)
	return nil
}

// Do calls f in a run of its own, and returns once the run's work is done. A panic in f,
// which calls the user's sources, is the run's error.
func (c *Core) Do(ctx context.Context, f func(*Queue)) (err error) {
	run, err := c.Begin(ctx, streams.Hints{})
	if err != nil {
		return err
	}
	r := NewQueue(run)
	defer func() {
		if p := recover(); p != nil {
			r.Fail(errors.Errorf("panic: %v", p))
		}
		err = r.End()
	}()
	f(r)
	return nil
}

// acquire returns a stream for a run, which gives it to park afterwards.
func (c *Core) acquire(hints streams.Hints) (device.Stream, error) {
	c.mu.Lock()
	s := c.parked
	if s != nil && c.parkedFor == hints {
		c.parked = nil
		c.mu.Unlock()
		return s, nil
	}
	c.mu.Unlock()
	c.park(streams.Hints{}, nil)
	return c.cfg.Streams.Acquire(hints)
}

// park keeps the latest run's stream for a next run with the same hints. An allocator goes round
// its streams, and a lone caller would otherwise build up scratch memory on each of them.
func (c *Core) park(hints streams.Hints, s device.Stream) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.parked != nil {
		c.cfg.Streams.Release(c.parked)
	}
	c.parked, c.parkedFor = s, hints
}

// workspace returns the scratch pool that is bound to s.
func (c *Core) workspace(s device.Stream) *memory.WorkspacePool {
	c.mu.Lock()
	defer c.mu.Unlock()
	pool := c.lanes[s]
	if pool == nil {
		pool = memory.NewWorkspacePool(s, memory.WorkspaceLedger(c.ledger), memory.WorkspaceReclaim(c.reclaim))
		c.lanes[s] = pool
	}
	return pool
}

func (c *Core) workspaces() []*memory.WorkspacePool {
	c.mu.Lock()
	defer c.mu.Unlock()
	pools := make([]*memory.WorkspacePool, 0, len(c.lanes))
	for _, pool := range c.lanes {
		pools = append(pools, pool)
	}
	return pools
}

// trim returns idle scratch memory to the device, and that of idle plans.
func (c *Core) trim() error {
	for _, pool := range c.workspaces() {
		if _, err := pool.Trim(); err != nil {
			return err
		}
	}
	return c.resources.each(func(r *resources) error { return r.plans.free() })
}

// reclaim also returns the heap's empty pages, for scratch memory that was refused.
func (c *Core) reclaim() error {
	_, err := c.heap.Trim()
	return cmp.Or(err, c.trim())
}

// Cleanup returns idle memory to the device, and reports how many bytes it moved to do so.
func Cleanup(r *Run) int {
	if !r.ok(cmp.Or(r.plans.free(), r.core.trim())) {
		return 0
	}
	total := 0
	for _, heap := range []*memory.Heap{r.core.heap, r.core.pinned} {
		moved, err := heap.Cleanup(r.stream)
		r.Fail(err)
		total += moved
	}
	if r.err == nil {
		r.Fail(r.core.experts.regrow(r.ctx))
	}
	return total
}

// Close waits for the runs in flight, and then releases all memory.
func (c *Core) Close() error {
	c.mu.Lock()
	was := c.closed
	c.closed = true
	c.mu.Unlock()
	if was {
		return nil
	}
	c.active.Wait()

	c.park(streams.Hints{}, nil)
	err := c.experts.close()
	for _, pool := range c.workspaces() {
		err = cmp.Or(err, pool.Close())
	}
	c.sharer.close()
	err = cmp.Or(err, c.resources.each(func(r *resources) error {
		return cmp.Or(r.plans.free(), r.plans.pinned.close(), r.staging.close(), r.returns.close())
	}))
	return cmp.Or(err, c.heap.Close(), c.pinned.Close(), c.cfg.Recorder.close())
}
