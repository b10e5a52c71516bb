package exec

import (
	"context"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/memory"
)

// An automatic arena takes all that is not reserved, so it has to give some back when a context
// outgrows its reserve. It is one allocation, and is therefore cut anew, empty.

// MakeRoom shrinks an automatic arena if err says that a run was short of the device's memory, as it has
// been so many times before. It reports whether the run is worth trying again. The caller must have no
// run in progress.
func (c *Core) MakeRoom(ctx context.Context, err error, tries int) bool {
	var refusal *memory.OutOfMemoryError
	if !errors.As(err, &refusal) || c.cfg.Experts.Set || c.enter() != nil {
		return false
	}
	defer c.active.Done()
	if limit := c.cfg.MemoryLimit; limit > 0 && refusal.Held+refusal.Wanted > limit {
		return false
	}
	if c.experts.shrink(refusal.Wanted-refusal.Free, tries) {
		return true
	}
	_ = c.experts.regrow(ctx) // all that it gave was in vain; the run's error is the one to report
	return false
}

// shrink gives up an eighth of the arena at least, so that a growing context does this only a few times,
// and twice the share at each further try.
func (e *experts) shrink(short, tries int) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	held, least := e.shrunkTo, 0
	if e.arena != nil {
		held = e.arena.Bytes()
	}
	layers, _ := e.known()
	for _, l := range layers {
		least = max(least, l.cached.Slot.Size())
	}
	if held-least < max(short, least, 1) {
		return false
	}
	e.shrunkTo = max(held-max(2*short, held/8<<tries), least)
	e.core.cfg.Logger.Warn("a run needed more memory than was reserved, so the expert cache gives up some",
		"arena_bytes", held, "shrunk_to", e.shrunkTo)
	return e.cut(layers) == nil
}

// regrow gives an arena that has shrunk whatever is free again.
func (e *experts) regrow(ctx context.Context) error {
	e.mu.Lock()
	layers, _ := e.known()
	if e.shrunkTo == 0 {
		e.mu.Unlock()
		return nil
	}
	was := e.shrunkTo
	e.shrunkTo = 0
	err := e.cut(layers)
	if err != nil { // there is not even the usual room, so the next run cuts the small one again
		e.shrunkTo = was
	}
	e.mu.Unlock()
	if errors.Is(err, device.ErrOutOfMemory) {
		return nil
	} else if err != nil {
		return err
	}
	return e.prepare(ctx, true, nil)
}

// plan returns the sizes of the next arena and its host tier.
func (e *experts) plan(d demand) (p Plan, err error) {
	if e.shrunkTo == 0 {
		return e.core.plan(d, int(e.reserved.Load()))
	}
	p = Plan{ExpertBytes: d.total, SlotBytes: d.slot, ArenaBytes: e.shrunkTo}
	p.HostBytes, err = e.core.hostBytes(d, p.ArenaBytes)
	return p, err
}
