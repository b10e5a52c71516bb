package memory

import (
	"cmp"
	"context"
	"slices"

	"github.com/pkg/errors"
)

// fillBatch is about how many bytes Fill asks for at a time. It keeps two such batches under way.
const fillBatch = 64 << 20

// Fill pins the host tier, loads experts into every empty slot, the same share of each layer, and
// waits for them. Without it, the first request pins the tier and the arena fills as it misses.
//
// If progress is not nil, Fill calls it with the bytes done and their total. After an error the
// cache keeps what has landed, and Fill may be called again.
func (c *ExpertCache) Fill(ctx context.Context, progress func(done, total int)) error {
	if err := c.enter(); err != nil {
		return err
	}
	defer c.busy.Done()
	if progress == nil {
		progress = func(int, int) {}
	}
	batches, toLoad := c.planFill()
	toPin := 0
	err := c.pinHostTier(ctx, func(done, total int) {
		toPin = total
		progress(done, toPin+toLoad)
	})
	if err != nil {
		return err
	}

	done := toPin
	var ahead *Lease
	for i := range len(batches) + 1 {
		last := ahead
		if ahead, err = nil, ctx.Err(); err == nil && i < len(batches) {
			ahead, err = c.startFill(ctx, batches[i])
		}
		if err = cmp.Or(err, last.land(ctx)); err != nil {
			last.outlast(ctx)
			ahead.outlast(ctx)
			return errors.Wrap(err, "filling the arena")
		}
		if i > 0 {
			done += len(batches[i-1].Experts) * c.layers[batches[i-1].Layer].Slot.bytes
		}
		progress(done, toPin+toLoad)
	}
	return nil
}

// enter keeps the arena from being freed until c.busy.Done.
func (c *ExpertCache) enter() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return errArenaFreed
	}
	c.busy.Add(1)
	return nil
}

// planFill chooses an expert for every empty slot, and returns them in the order of their layers,
// which is the order of a file.
func (c *ExpertCache) planFill() (batches []Request, bytes int) {
	type candidate struct {
		key   ExpertKey
		share float64 // of its layer that would be held with it
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	var candidates []candidate
	for layer, slots := range c.table.slotOf {
		rank := len(slots)
		for e, s := range slices.Backward(slots) {
			if s == nil {
				candidates = append(candidates, candidate{ExpertKey{layer, e}, float64(rank) / float64(len(slots))})
				rank--
			}
		}
	}
	slices.SortStableFunc(candidates, func(a, b candidate) int { return cmp.Compare(a.share, b.share) })

	chosen, taken := make([][]int, len(c.layers)), map[*slotClass]int{}
	for _, cand := range candidates {
		if class := c.table.classOf[cand.key.Layer]; taken[class] < len(class.empty) {
			taken[class]++
			chosen[cand.key.Layer] = append(chosen[cand.key.Layer], cand.key.Expert)
		}
	}
	for layer, experts := range chosen {
		size := c.layers[layer].Slot.bytes
		bytes += len(experts) * size
		for batch := range slices.Chunk(experts, fillBatch/max(size, 1)+1) {
			batches = append(batches, Request{Layer: layer, Experts: batch})
		}
	}
	return batches, bytes
}

// startFill starts to load those experts that are still absent, while slots are still empty. The
// lease that it returns pins nothing, and is good only for land.
func (c *ExpertCache) startFill(ctx context.Context, r Request) (*Lease, error) {
	versions, err := c.layers[r.Layer].versions(nil, r.Experts)
	if err == nil {
		err = c.turns.Acquire(ctx, 1)
	}
	if err != nil {
		return nil, err
	}
	defer c.turns.Release(1)
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return nil, errArenaFreed
	}
	c.claim.disturbed = true
	l := newLease(c)
	b := loadBatch{cache: c, stats: new(CacheStats), filling: true, experts: len(r.Experts)}
	for i, e := range r.Experts {
		k, s := ExpertKey{r.Layer, e}, c.table.classOf[r.Layer].spare()
		if s == nil || c.table.at(k) != nil {
			continue
		}
		if err := b.load(s, k, versions[i]); err != nil {
			return nil, err
		}
		l.addMiss(s)
		s.unpin()
	}
	return l, b.commit()
}

// land returns once the misses are in their slots.
func (l *Lease) land(ctx context.Context) error {
	if l == nil {
		return nil
	}
	last, err := l.awaitReaders(ctx)
	if err != nil {
		return err
	}
	return last.sync()
}

// outlast waits for the readers however they fare, so that another Fill does not take an expert
// whose load is about to fail for one that is held.
func (l *Lease) outlast(ctx context.Context) {
	if l == nil {
		return
	}
	for _, j := range l.arrivals {
		if j.load != nil {
			_ = j.load.wait(ctx, 0) // the first failure is the one to report
		}
	}
}
