package memory

import (
	"cmp"
	"context"
	"math"
	"slices"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
)

// allTurns is more than there can be leases.
const allTurns = math.MaxInt32

// A Claim is a hold on the whole arena, for one decoding step whose kernels look their experts up in a
// copy of the cache's table. They fetch what is missing from the pinned files, into slots that the
// policy has named beforehand. The holder then tells the cache what they did.
//
// Leases and other claims wait meanwhile. That keeps every hit in place without the host knowing of it.
type Claim struct {
	cache *ExpertCache

	// These are guarded by the cache's lock.
	disturbed bool // something other than a claim's kernels may have used or changed the slots
	stale     bool // that was so when this claim began
	ranked    []ExpertKey
}

// A Victim is a slot that a claim's kernels may take.
type Victim struct {
	Addr  device.Ptr
	Owner ExpertKey
	Empty bool // it has no Owner

	slot *expertSlot
}

// Claim waits for its turn, and orders s after all the work on the arena. It returns nil if the kernels
// could not help themselves: if some expert is neither in the arena nor in a pinned file, or may change,
// or is being read. The result is good until its Release.
func (c *ExpertCache) Claim(ctx context.Context, s device.Stream) (*Claim, error) {
	if err := c.broken.Load(); err != nil {
		return nil, *err
	}
	if err := c.pinHostTier(ctx, nil); err != nil || !c.claimable() {
		return nil, err
	}
	if err := c.turns.Acquire(ctx, allTurns); err != nil {
		return nil, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	cl := &c.claim
	ready, err := cl.begin(s)
	if !ready || err != nil {
		c.turns.Release(allTurns)
		return nil, err
	}
	c.busy.Add(1)
	cl.stale, cl.disturbed = cl.disturbed, false
	return cl, nil
}

func (c *ExpertCache) claimable() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.host.whole || c.resident()
}

// resident reports whether every expert has a slot for good. The caller holds the lock.
func (c *ExpertCache) resident() bool {
	return !slices.ContainsFunc(c.table.classes, func(class *slotClass) bool { return !class.roomy || len(class.empty) > 0 }) &&
		!slices.ContainsFunc(c.layers, func(l Layer) bool { return l.Version != nil })
}

func (cl *Claim) begin(s device.Stream) (ready bool, err error) {
	c := cl.cache
	if c.closed {
		return false, errArenaFreed
	}
	if !cl.disturbed {
		return true, nil
	}
	for _, class := range c.table.classes {
		if slices.ContainsFunc(class.slots, func(s *expertSlot) bool { return s.pins > 0 }) { // by readers
			return false, nil
		}
	}
	if c.copies != nil {
		err = c.copies.next().holdBack(s)
	}
	for _, u := range c.users {
		e, pendingErr := u.released.pending()
		if err = cmp.Or(err, pendingErr); e != nil && err == nil {
			err = errors.Wrap(s.Wait(e), "ordering a step after the kernels that read the arena")
		}
	}
	return c.host.whole || c.resident(), err
}

// Stale reports whether the slots may hold other experts than the last claim left in them.
func (cl *Claim) Stale() bool { return cl.stale }

// Resident reports whether every expert has a slot, which it then keeps until the arena is freed. Later
// steps need no claim, and report their hits with [ExpertCache.CountHits].
func (cl *Claim) Resident() bool {
	cl.cache.mu.Lock()
	defer cl.cache.mu.Unlock()
	return cl.cache.resident()
}

// CountHits counts uses of an arena that a claim has found [Claim.Resident].
func (c *ExpertCache) CountHits(n int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.stats.Hits += n
}

// Slot returns the address of an expert's slot, or zero if it has none.
func (cl *Claim) Slot(k ExpertKey) device.Ptr {
	if s := cl.cache.table.at(k); s != nil {
		return s.addr
	}
	return 0
}

// Class returns the number, from zero, of the class of slot that a layer's experts take, and how many
// slots that has.
func (cl *Claim) Class(layer int) (class, slots int) {
	t := cl.cache.table
	return slices.Index(t.classes, t.classOf[layer]), len(t.classOf[layer].slots)
}

// Pinned returns the pieces of the host tier that make up a part of an expert, unless the arena is
// resident. The host may read them only under [runtime/debug.SetPanicOnFault].
func (cl *Claim) Pinned(k ExpertKey, part int) []device.Pinned {
	return cl.cache.host.files.runs(k, part, len(cl.cache.layers[k.Layer].Slot.parts))
}

// Victims appends n slots of a class to dst, or all if it has fewer: the empty ones, and then those that
// the policy would give up first.
func (cl *Claim) Victims(dst []Victim, class, n int) []Victim {
	c, first := cl.cache, len(dst)
	c.mu.Lock()
	defer c.mu.Unlock()
	slots := c.table.classes[class]
	offer := func(s *expertSlot) {
		s.pins++ // which keeps it from being offered twice
		dst, n = append(dst, Victim{s.addr, s.key, !s.mapped, s}), n-1
	}
	for _, s := range slots.empty[:min(n, len(slots.empty))] {
		offer(s)
	}
	cl.ranked = slots.policy.(ranker).rank(cl.ranked[:0], n)
	for _, k := range cl.ranked {
		offer(c.table.at(k))
	}
	for n > 0 {
		s := c.table.victim(slots, c.table.unpinned)
		if s == nil {
			break
		}
		offer(s)
	}
	for _, v := range dst[first:] {
		v.slot.pins--
	}
	return dst
}

// Use records that a layer ran with these distinct experts, of which the CPU computed so many. Call
// [Claim.Admit] afterwards for each that the kernels fetched.
func (cl *Claim) Use(layer int, experts []int, diverted int) {
	c := cl.cache
	c.mu.Lock()
	defer c.mu.Unlock()
	c.expected[layer] = false
	c.table.classOf[layer].policy.Step(layer, experts)
	for _, e := range experts {
		s := c.table.at(ExpertKey{layer, e})
		if s == nil {
			c.stats.Misses++
			continue
		}
		if s.prefetched {
			c.stats.Misses++
			c.stats.Shared++
		} else {
			c.stats.Hits++
		}
		s.prefetched = false
		s.leaveTransit()
	}
	c.stats.Diverted += diverted
}

// Admit records that an expert was fetched into a victim's slot.
func (cl *Claim) Admit(k ExpertKey, v Victim) {
	c := cl.cache
	c.mu.Lock()
	defer c.mu.Unlock()
	if v.slot.mapped {
		c.stats.Evictions++
	}
	c.table.assign(v.slot, k, 0)
	v.slot.unpin()
	c.stats.Host.Hits++
	c.stats.Host.Bytes += c.layers[k.Layer].Slot.bytes
}

// Forget empties slots that a step which failed may have half written.
func (cl *Claim) Forget(victims []Victim) {
	cl.cache.mu.Lock()
	defer cl.cache.mu.Unlock()
	for _, v := range victims {
		cl.cache.table.drop(v.slot)
	}
}

// Release ends the claim, and must be called once, after its kernels have run. Unless they ran whole,
// the next claim is stale.
func (cl *Claim) Release(whole bool) {
	c := cl.cache
	c.mu.Lock()
	defer c.mu.Unlock()
	cl.disturbed = !whole
	c.turns.Release(allTurns)
	c.busy.Done()
}
