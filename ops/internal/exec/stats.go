package exec

import (
	"sync"

	"github.com/sluice/sluice/memory"
)

// Stats is ops.Stats, which documents it.
type Stats struct {
	Cache           memory.CacheStats
	Heap            memory.HeapStats
	PinnedHeap      memory.HeapStats
	Workspace       memory.WorkspaceStats
	ArenaBytes      int
	DeviceBytes     int
	PeakDeviceBytes int
	PinnedBytes     int
}

// Stats returns the present figures. It never waits for work.
func (c *Core) Stats() Stats {
	s := Stats{Heap: c.heap.Stats(), PinnedHeap: c.pinned.Stats()}
	s.Cache, s.ArenaBytes = c.experts.gauge.read()
	for _, pool := range c.workspaces() {
		w := pool.Stats()
		s.Workspace.HeldBytes += w.HeldBytes
		s.Workspace.PeakBytes += w.PeakBytes
		s.Workspace.LentBytes += w.LentBytes
		s.Workspace.Buffers += w.Buffers
		s.Workspace.Loans += w.Loans
		s.Workspace.DeviceAllocs += w.DeviceAllocs
	}
	s.DeviceBytes, s.PeakDeviceBytes = s.ArenaBytes+c.ledger.Held(), s.ArenaBytes+c.ledger.Peak()
	s.PinnedBytes = s.Cache.PinnedBytes + s.PinnedHeap.HeldBytes + int(c.resources.pinned.Load())
	return s
}

// A gauge keeps the cache's counts running across arenas, and readable while one is being cut.
type gauge struct {
	mu         sync.Mutex
	past       memory.CacheStats
	cache      *memory.ExpertCache // optional
	arenaBytes int
}

// watch replaces the cache that the gauge reads.
func (g *gauge) watch(cache *memory.ExpertCache, arenaBytes int) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.past = g.total()
	g.past.PinnedBytes = 0
	g.cache, g.arenaBytes = cache, arenaBytes
}

func (g *gauge) read() (s memory.CacheStats, arenaBytes int) {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.total(), g.arenaBytes
}

func (g *gauge) total() memory.CacheStats {
	if g.cache == nil {
		return g.past
	}
	s := g.cache.Stats()
	s.Hits += g.past.Hits
	s.Misses += g.past.Misses
	s.Evictions += g.past.Evictions
	s.BytesLoaded += g.past.BytesLoaded
	s.Shared += g.past.Shared
	s.Prefetched += g.past.Prefetched
	s.Diverted += g.past.Diverted
	s.Stalled += g.past.Stalled
	s.Host, s.Source = addTiers(s.Host, g.past.Host), addTiers(s.Source, g.past.Source)
	return s
}

func addTiers(a, b memory.TierStats) memory.TierStats {
	return memory.TierStats{Hits: a.Hits + b.Hits, Misses: a.Misses + b.Misses, Evictions: a.Evictions + b.Evictions, Bytes: a.Bytes + b.Bytes}
}
