package memory

import "math"

// serve gives a lease what it can have now, which may be nothing. The caller holds the lock, and
// ends the lease if this fails.
func (c *ExpertCache) serve(l *Lease, r Request, versions []uint64) error {
	if err := c.leaseHeld(l, r, versions); err != nil {
		return err
	}
	held := len(l.slots)
	class := c.table.classOf[r.Layer]
	if held == 0 && !c.hasRoom(class, r.Bulk) {
		return nil
	}
	if r.Wave == 0 {
		c.expected[r.Layer] = false
		if !r.Bulk {
			class.policy.Step(r.Layer, r.Experts)
			c.host.step(r, c.table)
		}
	}
	if held < len(r.Experts) {
		if err := c.leaseMissing(l, r, versions); err != nil {
			return err
		}
	}
	for _, s := range l.slots[:held] {
		s.prefetched = false
	}
	c.stats.Hits += len(l.hits) - l.early
	c.stats.Misses += len(l.misses) + l.early
	c.stats.Shared += held - len(l.hits) + l.early
	return nil
}

// leaseHeld pins the experts that have a slot, before any victim is chosen.
func (c *ExpertCache) leaseHeld(l *Lease, r Request, versions []uint64) error {
	travelling := uint64(math.MaxUint64) // the earliest tick found not to have passed
	for i, e := range r.Experts {
		s := c.table.find(ExpertKey{r.Layer, e}, versions[i])
		if s == nil {
			continue
		}
		landed := s.load == nil && s.written.n < travelling
		if landed && !s.written.known() {
			var err error
			if landed, err = s.written.poll(); err != nil {
				return err
			}
			if !landed {
				travelling = s.written.n
			}
		}
		s.pins++
		if !r.Bulk {
			s.leaveTransit()
		}
		if landed {
			l.addHit(s)
		} else {
			l.addMiss(s)
		}
	}
	return nil
}

// leaseMissing starts to load the experts that have no slot, while there are slots to take.
func (c *ExpertCache) leaseMissing(l *Lease, r Request, versions []uint64) error {
	class := c.table.classOf[r.Layer]
	b := loadBatch{cache: c, stats: &c.stats, bulk: r.Bulk, experts: len(r.Experts) - len(l.slots)}
	turns := class.waveSize()
	desperate := len(l.slots) == 0
	for i, e := range r.Experts {
		k := ExpertKey{r.Layer, e}
		if c.table.at(k) != nil {
			continue
		}
		s := class.spare()
		switch {
		case s != nil:
		case !r.Bulk:
			s = c.table.victim(class, c.table.unpinned)
		case turns > 0:
			turns--
			if s = c.transitVictim(class, c.table.settled); s == nil && desperate {
				s = class.oldestInTransit(nil) // a prefetch is lost
			}
		}
		if s == nil {
			break
		}
		if err := b.load(s, k, versions[i]); err != nil {
			return err
		}
		l.addMiss(s)
		desperate = false
	}
	return b.commit()
}

// hasRoom reports whether leaseMissing would find a slot for a request that has none yet.
func (c *ExpertCache) hasRoom(class *slotClass, bulk bool) bool {
	slots := class.slots
	if bulk && len(class.empty) == 0 && len(class.transit) >= class.transitSize {
		slots = class.transit
	}
	for _, s := range slots {
		if s.pins == 0 {
			return true
		}
	}
	return false
}

// waveSize is how many experts a wave of a prompt may displace. With half the transit set, its
// copies wait for the kernels of the wave before last, and so run beside those of the last.
func (c *slotClass) waveSize() int { return max(c.transitSize/2, 1) }

// transitVictim returns the slot that a prompt should take: the policy's choice among the allowed
// while the transit set may grow, and then the oldest in the set whose layer is not yet to come.
func (c *ExpertCache) transitVictim(class *slotClass, allowed func(ExpertKey) bool) *expertSlot {
	if len(class.transit) < class.transitSize {
		if s := c.table.victim(class, allowed); s != nil {
			return s
		}
	}
	return class.oldestInTransit(c.expected)
}

// oldestInTransit returns the oldest unpinned slot of the transit set, outside the layers to spare.
func (c *slotClass) oldestInTransit(spared []bool) *expertSlot {
	for _, s := range c.transit {
		if s.pins == 0 && (spared == nil || !spared[s.key.Layer]) {
			return s
		}
	}
	return nil
}

// Prefetch starts to load a layer's absent experts, for a prompt that is about to need nearly all
// of them. Call it for the next layer once this one's last wave is acquired.
//
// It is advice. It takes no more than half the slots that prompts use, never waits, and leaves any
// failure for Acquire to meet again.
func (c *ExpertCache) Prefetch(layer int) {
	if layer < 0 || layer >= len(c.layers) || c.layers[layer].Experts == 0 {
		return
	}
	versions, err := c.layers[layer].versions(nil, firstExperts(c.layers[layer].Experts))
	c.mu.Lock()
	defer c.mu.Unlock()
	class := c.table.classOf[layer]
	if err != nil || c.closed || len(class.waiters) > 0 {
		return
	}
	c.expected[layer] = true
	allowed := func(k ExpertKey) bool { return !c.expected[k.Layer] && c.table.settled(k) }
	b := loadBatch{cache: c, stats: &c.stats, bulk: true, experts: len(versions)}
	turns := class.transitSize / 2
	for e, version := range versions {
		k := ExpertKey{layer, e}
		if c.table.find(k, version) != nil {
			continue
		}
		s := class.spare()
		if s == nil && turns > 0 {
			turns--
			s = c.transitVictim(class, allowed)
		}
		if s == nil || b.load(s, k, version) != nil {
			break
		}
		s.prefetched = true
		s.unpin()
		c.stats.Prefetched++
	}
	_ = b.commit() // the tick is recorded by whoever needs it
}

func firstExperts(n int) []int {
	experts := make([]int, n)
	for e := range experts {
		experts[e] = e
	}
	return experts
}
