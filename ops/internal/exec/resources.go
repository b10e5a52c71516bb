package exec

import (
	"cmp"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/memory"
)

// resources are what every run needs, and what is too slow to make for each.
type resources struct {
	owner    uint64 // of the last run that had them
	staging  pinnedRoom
	staged   int        // how much of staging is in use, until the stream is next idle
	returns  pinnedRoom // a readback's chunks
	counters device.Ptr // see kernel.Workspace
	plans    planCache
	launches []device.Kernel // kept for their memory

	// These are the present run's.
	held    []memory.Handle
	sources []*checker // of the layers that have run
	loans   []*loan    // of their trainable sources
	routes  []route    // for the recorder
	atEnd   []func(ok bool)
}

// A resourcePool holds as many resources as there have been runs at once.
type resourcePool struct {
	core   *Core
	pinned atomic.Int64 // bytes in pinnedRooms

	mu   sync.Mutex
	idle []*resources
}

// take returns resources for a run on s: those of the owner's last run if it can, which have its plans.
func (p *resourcePool) take(s device.Stream, owner uint64) (*resources, error) {
	p.mu.Lock()
	i := slices.IndexFunc(p.idle, func(r *resources) bool { return r.owner == owner })
	if i < 0 {
		i = len(p.idle) - 1
	}
	if i < 0 {
		p.mu.Unlock()
		return p.create(s, owner)
	}
	defer p.mu.Unlock()
	r := p.idle[i]
	p.idle, r.owner = slices.Delete(p.idle, i, i+1), cmp.Or(owner, r.owner)
	return r, nil
}

func (p *resourcePool) create(s device.Stream, owner uint64) (*resources, error) {
	r := &resources{owner: owner, staging: pinnedRoom{pool: p}, returns: pinnedRoom{pool: p}, plans: planCache{pinned: pinnedRoom{pool: p}}}
	counters, err := dedicated(p.core.heap, kernel.CounterBytes)
	if err == nil {
		err = r.staging.fit(stagingBytes)
	}
	if err == nil {
		err = s.Fill(counters.Ptr, 0, kernel.CounterBytes)
	}
	if err != nil {
		_, _ = r.staging.close(), counters.Free() // the first error is the one to report
		return nil, err
	}
	r.counters = counters.Ptr
	return r, nil
}

// put takes back the resources of a run whose stream is idle.
func (p *resourcePool) put(r *resources) {
	r.staged, r.held = 0, r.held[:0]
	r.sources, r.loans, r.routes, r.atEnd = emptied(r.sources), emptied(r.loans), emptied(r.routes), emptied(r.atEnd)
	p.mu.Lock()
	defer p.mu.Unlock()
	p.idle = append(p.idle, r)
}

// emptied returns s with no elements, and with nothing left in its memory to keep garbage alive.
func emptied[T any](s []T) []T { return slices.Delete(s, 0, len(s)) }

// each calls f for the resources that no run has.
func (p *resourcePool) each(f func(*resources) error) (err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, r := range p.idle {
		err = cmp.Or(err, f(r))
	}
	return err
}

// A pinnedRoom is pinned memory that grows as it is needed.
type pinnedRoom struct {
	device.Pinned
	pool *resourcePool
}

// fit makes it at least n bytes, with undefined contents. No queued work may use it.
func (room *pinnedRoom) fit(n int) error {
	if n <= len(room.Bytes) {
		return nil
	}
	larger, err := room.pool.core.dev.AllocPinned(n)
	if err != nil {
		return errors.Wrapf(err, "pinning %d bytes", n)
	}
	err = room.close()
	room.Pinned = larger
	room.pool.pinned.Add(int64(n))
	return err
}

func (room *pinnedRoom) close() error {
	mem := room.Pinned
	if room.Pinned = (device.Pinned{}); mem.Bytes == nil {
		return nil
	}
	room.pool.pinned.Add(-int64(len(mem.Bytes)))
	return room.pool.core.dev.FreePinned(mem)
}

// cut returns n bytes of mem, from an offset on.
func cut(mem device.Pinned, offset, n int) device.Pinned {
	return device.Pinned{Bytes: mem.Bytes[offset:][:n:n], Ptr: mem.Ptr.Add(offset)}
}
