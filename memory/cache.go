package memory

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/pkg/errors"
	"golang.org/x/sync/semaphore"

	"github.com/sluice/sluice/device"
)

// An ExpertCache decides which experts the slots of a [DeviceArena] hold, for all layers and all
// goroutines, and loads those that are missing.
//
// A step of a layer calls Acquire, queues kernels on the lease's hits, calls Await, queues kernels
// on its misses, and calls Release. If the lease held only some of the experts, the step goes round
// again for the rest: each round is a wave.
//
// A miss comes from the cheapest place that has it:
//
//  1. The host tier. Acquire queues the copies itself, and no other goroutine is involved.
//  2. The layer's [Source]. Readers fetch ranges of the expert in parallel, into the host tier if
//     it has room and else into the ring, and copy each as soon as it is read.
//  3. On an integrated device, the same readers write the slot itself.
//
// A decoding step whose kernels find and fetch experts themselves takes a [Claim] instead.
//
// A load belongs to the cache, not to the request that began it, so giving up on a request fails no
// other. An expert whose load fails is forgotten.
type ExpertCache struct {
	layers  []Layer
	copies  *streamClock // nil on an integrated device, as is ring
	ring    *Ring
	readers *readerPool
	direct  *directFiles          // nil without O_DIRECT
	busy    sync.WaitGroup        // requests, leases and loads
	stalled atomic.Int64          // nanoseconds
	broken  atomic.Pointer[error] // a policy's panic
	turns   *semaphore.Weighted   // one for each lease, or all for a claim

	// One lock guards the tables and is held while copies are queued, which is brief. It is never
	// held while a source is read or the device is waited for.
	mu       sync.Mutex
	closed   bool
	table    *slotTable
	host     hostTier
	users    map[device.Stream]*streamUser
	expected []bool // by layer: it has been prefetched, and has not run since
	stats    CacheStats
	claim    Claim

	transfers []device.Transfer // scratch
}

// CacheStats counts what an [ExpertCache] has done. Filling the arena counts as none of it.
type CacheStats struct {
	// Each expert of each lease is a hit or a miss. An expert that was loaded ahead is a miss when
	// it is first asked for, however early it arrived.
	Hits        int `json:"hits"`
	Misses      int `json:"misses"`
	Evictions   int `json:"evictions"`
	BytesLoaded int `json:"bytes_loaded"` // into the arena: Host.Bytes + Source.Bytes

	Shared     int `json:"shared"`     // misses that began no load, because one had been begun
	Prefetched int `json:"prefetched"` // loads that Prefetch began
	Diverted   int `json:"diverted"`   // misses that were left to the CPU

	// Host and Source are the tiers below the arena. The source has every expert, so it only hits.
	Host   TierStats `json:"host"`
	Source TierStats `json:"source"`

	// Stalled is how long callers waited for a slot or for readers. It leaves out the time that
	// their streams then waited for copies.
	Stalled     time.Duration `json:"stalled_ns"`
	PinnedBytes int           `json:"pinned_bytes"` // held now by the ring and the host tier
}

// TierStats counts the loads that came to one tier, and the bytes that it supplied.
type TierStats struct {
	Hits      int `json:"hits"`
	Misses    int `json:"misses"`
	Evictions int `json:"evictions"`
	Bytes     int `json:"bytes"`
}

// A Request asks for the experts of one step of a layer.
type Request struct {
	Layer   int
	Experts []int // distinct, and at least one
	// Bulk marks a prompt, which needs much of every layer once. Its misses pass through a bounded
	// set of slots, and the policy does not hear of it, so that what decoding needs stays.
	Bulk bool
	// Wave is 0 for a step's first request, and counts up as it asks for what is left.
	Wave int
}

var errArenaFreed = errors.Wrap(device.ErrClosed, "the arena has been freed")

func newExpertCache(plans []classPlan, layers []Layer, cfg *arenaConfig) *ExpertCache {
	c := &ExpertCache{
		layers:   slices.Clone(layers),
		users:    map[device.Stream]*streamUser{},
		expected: make([]bool, len(layers)),
		turns:    semaphore.NewWeighted(allTurns),
	}
	c.claim = Claim{cache: c, disturbed: true}
	cfg.policy = guardPolicies(cfg.policy, &c.broken)
	c.table = newSlotTable(plans, layers, cfg.policy)
	if cfg.direct {
		c.direct = newDirectFiles(cfg.log)
		cfg.tuning = cfg.tuning.forDisk()
	}
	c.readers = newReaderPool(cfg.tuning, c.readPiece)
	return c
}

// Stats returns the counts so far.
func (c *ExpertCache) Stats() CacheStats {
	c.mu.Lock()
	defer c.mu.Unlock()
	stats := c.stats
	stats.BytesLoaded = stats.Host.Bytes + stats.Source.Bytes
	stats.Stalled = time.Duration(c.stalled.Load())
	stats.PinnedBytes = int(c.host.pinned.Load())
	if c.ring != nil && !c.closed {
		stats.PinnedBytes += c.ring.Bytes()
	}
	return stats
}

// Acquire leases as many of the experts as the arena can serve now, at least one, and starts to
// load those that it lacks. It waits only if it can serve none, and then in order of arrival; so a
// caller must release its lease before it asks for another.
func (c *ExpertCache) Acquire(ctx context.Context, r Request) (*Lease, error) {
	if err := cmp.Or(ctx.Err(), c.check(r)); err != nil {
		return nil, err
	}
	var room [leaseRoom]uint64
	versions, err := c.layers[r.Layer].versions(room[:0], r.Experts)
	if err == nil {
		err = c.pinHostTier(ctx, nil)
	}
	if err != nil {
		return nil, errors.Wrapf(err, "layer %d", r.Layer)
	}

	if err := c.turns.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		c.turns.Release(1)
		return nil, errArenaFreed
	}
	c.busy.Add(1) // until the lease ends, as its turn is
	c.claim.disturbed = true
	l := newLease(c)
	if len(c.table.classOf[r.Layer].waiters) == 0 {
		err = c.serve(l, r, versions)
	}
	if err == nil && len(l.slots) == 0 {
		err = c.serveInTurn(ctx, l, r, versions)
	}
	if err != nil {
		l.end()
		return nil, err
	}
	return l, nil
}

func (c *ExpertCache) check(r Request) error {
	if err := c.broken.Load(); err != nil {
		return *err
	}
	if r.Layer < 0 || r.Layer >= len(c.layers) {
		return errors.Errorf("there is no layer %d among the arena's %d", r.Layer, len(c.layers))
	}
	if len(r.Experts) == 0 {
		return errors.Errorf("a request for layer %d names no expert", r.Layer)
	}
	n := c.layers[r.Layer].Experts
	seen := make([]uint64, 16) // on the stack, for all but the largest layers
	if n > 64*len(seen) {
		seen = make([]uint64, n/64+1)
	}
	for _, e := range r.Experts {
		if e < 0 || e >= n {
			return errors.Errorf("there is no expert %d among the %d of layer %d", e, n, r.Layer)
		}
		if seen[e/64]&(1<<(e%64)) != 0 {
			return errors.Errorf("a request for layer %d names expert %d twice", r.Layer, e)
		}
		seen[e/64] |= 1 << (e % 64)
	}
	return nil
}

// serveInTurn queues for the layer's class. Newcomers queue too, even for a hit: leases that
// overlap could otherwise keep a slot pinned for ever.
func (c *ExpertCache) serveInTurn(ctx context.Context, l *Lease, r Request, versions []uint64) error {
	class, turn, start := c.table.classOf[r.Layer], make(chan struct{}, 1), time.Now()
	class.waiters = append(class.waiters, turn)
	defer func() {
		i := slices.Index(class.waiters, turn)
		class.waiters = slices.Delete(class.waiters, i, i+1)
		class.wake()
		c.stalled.Add(int64(time.Since(start)))
	}()
	for len(l.slots) == 0 {
		c.mu.Unlock()
		select {
		case <-turn:
		case <-ctx.Done():
		}
		c.mu.Lock()
		if c.closed {
			return errArenaFreed
		}
		if err := ctx.Err(); err != nil {
			return err
		}
		if err := c.serve(l, r, versions); err != nil {
			return err
		}
	}
	return nil
}

// close waits for all work on the arena, and releases everything but the slots.
func (c *ExpertCache) close() (err error) {
	c.mu.Lock()
	c.closed = true
	for _, class := range c.table.classes {
		class.wake()
	}
	c.mu.Unlock()
	c.busy.Wait()
	c.readers.close()

	for _, u := range c.users {
		err = cmp.Or(err, insist(u.released.sync), u.clock.close())
	}
	if c.copies != nil {
		if synced := insist(c.copies.stream.Sync); !errors.Is(synced, device.ErrClosed) {
			err = cmp.Or(err, synced)
		}
		err = cmp.Or(err, c.copies.close())
	}
	return cmp.Or(err, c.host.close(), c.ring.close(), c.direct.close())
}
