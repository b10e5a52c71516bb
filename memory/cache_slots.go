package memory

import (
	"slices"

	"github.com/sluice/sluice/device"
)

// An expertSlot is room for one expert, in the arena or in the host tier. The cache's lock guards it.
type expertSlot struct {
	addr  device.Ptr
	bytes []byte // nil in device memory
	class *slotClass

	mapped  bool // the table finds it under key
	key     ExpertKey
	version uint64
	pins    int         // leases, and the load that is writing it; a pinned slot is not reused
	load    *expertLoad // while readers are at work on it
	written tick        // of the copies that filled it
	readers []tick      // the last use by each stream, which the next writer must follow

	transit    bool // it is in class.transit
	prefetched bool // it was loaded ahead, and nobody has asked for it yet
}

// A slotClass is the slots of one size, and the policy that shares them among their layers.
type slotClass struct {
	slots  []*expertSlot
	empty  []*expertSlot // neither mapped nor pinned
	policy Policy
	roomy  bool // it has a slot for every expert, so the policy need not hear of steps

	// Prompts take turns on these slots, oldest first, and leave the rest alone. A slot leaves the
	// set as soon as decoding wants it, or its expert.
	transit     []*expertSlot
	transitSize int

	waiters []chan struct{} // requests that found no slot, in order of arrival
}

// A slotTable maps experts to slots. It is the bookkeeping of one tier, and moves no bytes.
type slotTable struct {
	classes []*slotClass
	classOf []*slotClass    // by layer; nil for a layer that has no slots here
	slotOf  [][]*expertSlot // by layer and expert

	// These are made once, to keep closures off the path of a miss.
	unpinned, settled func(ExpertKey) bool
}

// newSlotTable returns a table with the planned classes, to which addSlots gives their memory.
func newSlotTable(plans []classPlan, layers []Layer, newPolicy func() Policy) *slotTable {
	t := &slotTable{classOf: make([]*slotClass, len(layers)), slotOf: make([][]*expertSlot, len(layers))}
	_, allSlots := planTotals(plans)
	for _, p := range plans {
		class := &slotClass{policy: newPolicy(), roomy: p.slots == p.experts}
		experts := make([]int, len(layers))
		for _, i := range p.layers {
			experts[i] = layers[i].Experts
			t.classOf[i], t.slotOf[i] = class, make([]*expertSlot, experts[i])
		}
		// Two layers' experts let one layer travel while another computes.
		class.transitSize = max(min(2*slices.Max(experts), allSlots/6, p.slots/4), min(p.slots/2, 2), 1)
		class.policy.Start(experts)
		t.classes = append(t.classes, class)
	}
	t.unpinned = func(k ExpertKey) bool { s := t.at(k); return s != nil && s.pins == 0 }
	t.settled = func(k ExpertKey) bool { s := t.at(k); return s != nil && s.pins == 0 && !s.transit }
	return t
}

// addSlots cuts n slots of the given size from the memory at addr, which the host sees as bytes,
// if it can.
func (c *slotClass) addSlots(addr device.Ptr, bytes []byte, n, size int) {
	slots := make([]expertSlot, n)
	for i := range slices.Backward(slots) {
		s := &slots[i]
		s.addr, s.class = addr.Add(i*size), c
		if bytes != nil {
			s.bytes = bytes[i*size:][:size]
		}
		c.slots, c.empty = append(c.slots, s), append(c.empty, s)
	}
}

func (t *slotTable) at(k ExpertKey) *expertSlot { return t.slotOf[k.Layer][k.Expert] }

// find returns the slot of this version of an expert, if any. It forgets any other version.
func (t *slotTable) find(k ExpertKey, version uint64) *expertSlot {
	s := t.at(k)
	if s != nil && s.version != version {
		t.drop(s)
		return nil
	}
	return s
}

// spare returns the empty slot that assign may take next, if there is one.
func (c *slotClass) spare() *expertSlot {
	if len(c.empty) == 0 {
		return nil
	}
	return c.empty[len(c.empty)-1]
}

// victim returns the policy's choice among the allowed slots, if there is any.
func (t *slotTable) victim(c *slotClass, allowed func(ExpertKey) bool) *expertSlot {
	k, ok := c.policy.Victim(allowed)
	if ok && k.Layer >= 0 && k.Layer < len(t.classOf) && t.classOf[k.Layer] == c &&
		k.Expert >= 0 && k.Expert < len(t.slotOf[k.Layer]) && allowed(k) {
		return t.at(k)
	}
	// A user's policy that errs must cost hits, not a wrong byte or a request that waits for ever.
	for _, s := range c.slots {
		if s.mapped && allowed(s.key) {
			return s
		}
	}
	return nil
}

// assign gives an unpinned slot, a victim or an empty one, to an expert, and pins it once.
func (t *slotTable) assign(s *expertSlot, k ExpertKey, version uint64) {
	c := s.class
	t.drop(s)
	i := len(c.empty) - 1 // if s was the spare, or has just been dropped
	for c.empty[i] != s {
		i--
	}
	c.empty = slices.Delete(c.empty, i, i+1)
	s.mapped, s.key, s.version, s.pins, s.written = true, k, version, 1, tick{}
	t.slotOf[k.Layer][k.Expert] = s
	c.policy.Add(k)
}

// drop forgets what a slot holds. Those who have pinned it keep it until they let go.
func (t *slotTable) drop(s *expertSlot) {
	if !s.mapped {
		return
	}
	s.mapped, s.prefetched = false, false
	t.slotOf[s.key.Layer][s.key.Expert] = nil
	s.leaveTransit()
	s.class.policy.Remove(s.key)
	if s.pins == 0 {
		s.class.empty = append(s.class.empty, s)
	}
}

func (s *expertSlot) unpin() {
	if s.pins--; s.pins > 0 {
		return
	}
	if !s.mapped {
		s.class.empty = append(s.class.empty, s)
	}
	s.class.wake()
}

func (s *expertSlot) joinTransit() {
	s.transit, s.class.transit = true, append(s.class.transit, s)
}

func (s *expertSlot) leaveTransit() {
	if s.transit {
		i := slices.Index(s.class.transit, s)
		s.transit, s.class.transit = false, slices.Delete(s.class.transit, i, i+1)
	}
}

// readUntil notes that a stream reads the slot until t.
func (s *expertSlot) readUntil(t tick) {
	kept := s.readers[:0]
	for _, r := range s.readers {
		if r.clock != t.clock && !r.known() {
			kept = append(kept, r)
		}
	}
	kept = append(kept, t)
	s.readers = kept
}

// wake lets the request that has waited longest try again.
func (c *slotClass) wake() {
	if len(c.waiters) > 0 {
		select {
		case c.waiters[0] <- struct{}{}:
		default:
		}
	}
}
