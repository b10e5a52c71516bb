package memory

// A prompt needs most experts of every layer, once. Let through the policy, it would flush the arena
// and gain nothing, since each expert would be gone before the next chunk came back for it. So its
// misses take turns on a transit set of slots in each class, and the rest of the arena stands still.

// waveSize is how many more experts a wave that has these slots may displace. With half the transit
// set, its copies wait for the kernels of the wave before last, and so run beside those of the last.
func (c *slotClass) waveSize(leased []*expertSlot) int {
	size := max(c.transitSize/2, 1)
	for _, s := range leased {
		if s.transit {
			size--
		}
	}
	return size
}

// transitVictim returns the slot that a prompt should take for a layer: the oldest of the transit
// set, or the policy's choice among the allowed if the set may grow. Growing costs an expert that
// would have stayed, so it happens only to keep the copy from waiting.
func (c *ExpertCache) transitVictim(layer int, allowed func(ExpertKey) bool) *expertSlot {
	class := c.table.classOf[layer]
	oldest := class.oldestInTransit(c.expected)
	if len(class.transit) >= class.transitSize || oldest != nil && oldest.key.Layer != layer && oldest.unread() {
		return oldest
	}
	if s := c.table.victim(class, allowed); s != nil {
		return s
	}
	return oldest
}

// unread reports whether the kernels that read a slot are seen to have run.
func (s *expertSlot) unread() bool {
	for _, t := range s.readers {
		if done, err := t.poll(); err != nil || !done {
			return false
		}
	}
	return true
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
	if layer < 0 || layer >= len(c.layers) || c.layers[layer].Experts == 0 || !c.turns.TryAcquire(1) {
		return
	}
	defer c.turns.Release(1)
	versions, err := c.layers[layer].versions(nil, firstExperts(c.layers[layer].Experts))
	c.mu.Lock()
	defer c.mu.Unlock()
	class := c.table.classOf[layer]
	if err != nil || c.closed || len(class.waiters) > 0 {
		return
	}
	c.expected[layer], c.claim.disturbed = true, true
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
			s = c.transitVictim(layer, allowed)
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
