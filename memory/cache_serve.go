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
		if !r.Bulk && !class.roomy {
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
	turns := class.waveSize(l.slots)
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
			if s = c.transitVictim(r.Layer, c.table.settled); s == nil && desperate {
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
