package exec

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/memory"
	"github.com/sluice/sluice/streams"
)

// experts owns the arena, and cuts it anew when a layer runs that it was not cut for.
type experts struct {
	core     *Core
	reserved atomic.Int64
	scratch  atomic.Int64

	listMu sync.Mutex
	layers []*Layer
	types  []quant.Type // of every weight loaded

	// mu is read-locked for as long as a lease is held, and write-locked to replace the arena.
	mu        sync.RWMutex
	cutFor    int // how many of layers the arena serves
	copier    device.Stream
	arena     *memory.DeviceArena
	cache     *memory.ExpertCache
	directory *directory
	shrunkTo  int // the size of an automatic arena that has given up room; otherwise zero

	gauge gauge
}

func (e *experts) add(l *Layer) {
	e.listMu.Lock()
	defer e.listMu.Unlock()
	l.index = len(e.layers)
	e.layers = append(e.layers, l)
	e.core.cfg.Recorder.register(l)
}

// expect notes that kernels for weights of type t will be needed.
func (e *experts) expect(t quant.Type) {
	e.listMu.Lock()
	defer e.listMu.Unlock()
	if !slices.Contains(e.types, t) {
		e.types = append(e.types, t)
	}
}

func (e *experts) known() ([]*Layer, []quant.Type) {
	e.listMu.Lock()
	defer e.listMu.Unlock()
	return e.layers, e.types // appending never changes what these see
}

// open returns a cache that serves l. Unless it fails, the caller must call e.mu.RUnlock.
func (e *experts) open(ctx context.Context, l *Layer) (*memory.ExpertCache, error) {
	for {
		e.mu.RLock()
		if l.index < e.cutFor {
			return e.cache, nil
		}
		e.mu.RUnlock()
		if err := e.prepare(ctx, false, nil); err != nil {
			return nil, err
		}
	}
}

// Prepare cuts the arena for the layers loaded so far, unless that has been done, and fills its empty slots.
func Prepare(r *Run, progress func(done, total int)) {
	r.Fail(r.core.experts.prepare(r.ctx, true, progress))
}

// prepare fills only the first arena, unless it is asked to: a program that alternates loading and
// running would otherwise read all it has loaded each time.
func (e *experts) prepare(ctx context.Context, fill bool, progress func(done, total int)) (err error) {
	layers, types := e.known()
	compiled := make(chan error)
	go func() { compiled <- e.core.backend.Prepare(types) }()
	defer func() { err = cmp.Or(err, <-compiled) }()

	if first, err := e.cutOnce(layers); err != nil || !first && !fill {
		return err
	}

	// Filling can take minutes. Other runs go on beside it, where their contexts can reach them.
	e.mu.RLock()
	defer e.mu.RUnlock()
	if e.cache == nil { // there are no layers, or another cut has failed since
		return nil
	}
	return e.cache.Fill(ctx, progress)
}

// cutOnce cuts the arena unless it serves the layers already, and reports whether it cut the first.
func (e *experts) cutOnce(layers []*Layer) (first bool, err error) {
	e.mu.RLock()
	served := e.cutFor >= len(layers)
	e.mu.RUnlock()
	if served {
		return false, nil
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.cutFor >= len(layers) {
		return false, nil
	}
	first = e.cutFor == 0
	return first, e.cut(layers)
}

func (e *experts) cut(layers []*Layer) error {
	if err := e.free(); err != nil {
		return err
	}
	c := e.core
	var d demand
	cached := make([]memory.Layer, len(layers))
	for i, l := range layers {
		cached[i] = l.cached
		d.add(l.cached.Experts, l.cached.Slot.Size(), l.Routing.TopK, l.Hidden)
	}
	plan, err := e.plan(d)
	if err != nil {
		return err
	}
	if e.copier == nil {
		if e.copier, err = c.cfg.Streams.Acquire(streams.Hints{Workload: streams.Transfer}); err != nil {
			return err
		}
	}
	opts := append(slices.Clone(c.cfg.Arena),
		memory.WithHostTier(plan.HostBytes), memory.WithCopyStream(e.copier), memory.WithLogger(c.cfg.Logger))
	if e.arena, e.cache, err = memory.NewDeviceArena(c.dev, plan.ArenaBytes, cached, c.cfg.RingSlots, opts...); err != nil {
		return errors.Wrapf(err, "making an expert arena of %s", size(plan.ArenaBytes))
	}
	e.cutFor, e.directory = len(layers), newDirectory(c, e.cache, layers)
	e.gauge.watch(e.cache, e.arena.Bytes())
	c.cfg.Logger.Info("cut the expert arena", "layers", len(layers), "slots", e.arena.Slots(),
		"arena_bytes", e.arena.Bytes(), "expert_bytes", plan.ExpertBytes, "host_bytes", plan.HostBytes)
	return nil
}

func (e *experts) free() error {
	arena, directory := e.arena, e.directory
	if arena == nil {
		return nil
	}
	e.gauge.watch(nil, 0)
	e.arena, e.cache, e.directory, e.cutFor = nil, nil, nil, 0
	return cmp.Or(arena.Free(), directory.tables.Free())
}

func (e *experts) close() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	err := e.free()
	if e.copier != nil {
		e.core.cfg.Streams.Release(e.copier)
	}
	return err
}
