package kerneltest

import (
	"bytes"
	"cmp"
	"slices"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
)

// A cache is the memory that the CachedExperts of some layers share, with a model of what they do to
// it. Experts are numbered through all the layers.
type cache struct {
	r       *Rig
	ffn     *kernel.FFN
	experts [][]byte     // the bytes of each
	copies  []device.Ptr // of each, where no operation writes

	// What the device should hold, once the operations that were modelled have run.
	slots   []device.Ptr
	list    kernel.VictimList
	victims []kernel.Victim
	split   kernel.Split
	used    []uint32

	slotsAt, listAt, splitAt, usedAt, sourcesAt device.Ptr
}

// pieceStarts cuts an expert into pieces of every alignment, and one of no bytes. Two start in its later
// matrices. It also cuts at both ends of each table of scales.
func (c *cache) pieceStarts() []int {
	size := len(c.experts[0])
	starts := []int{0, 64, 64, 84, 91, 112, max(size*4/7, 112), max(size*7/8&^15, size*4/7, 112)}
	for _, t := range tablesOf(c.ffn) {
		starts = append(starts, t.start, t.end)
	}
	slices.Sort(starts)
	return starts
}

// newCache returns a cache in which every fourth expert has a slot for good. Every other victim starts
// with an expert, and the one that is next, at the end of the list, has expert 1.
func newCache(r *Rig, e ExpertShape, experts, victims int) *cache {
	c := &cache{r: r, slots: make([]device.Ptr, experts), list: kernel.VictimList{Count: int32(victims), Next: int32(victims - 1)}}
	c.ffn, c.experts = r.expertBytes(e, experts)
	c.slotsAt = r.alloc(experts*sizeOf[device.Ptr](), 0).ptr
	for i, data := range c.experts {
		if c.copies = append(c.copies, r.Bytes(data)); i%4 == 0 {
			c.slots[i] = c.copies[i]
		}
	}
	c.victims = generate(victims, func(int) kernel.Victim { return kernel.Victim{Slot: r.alloc(len(c.experts[0]), 0).ptr} })
	for expert := 1; expert <= victims && expert < experts; expert += 2 {
		c.give(victims-expert, expert)
		r.write(c.slots[expert], c.experts[expert])
	}
	r.write(c.slotsAt, cast[byte](c.slots))
	c.listAt = r.variable(slices.Concat(cast[byte]([]kernel.VictimList{c.list}), cast[byte](c.victims)))
	c.sourcesAt = r.Bytes(cast[byte](c.pinExperts()))
	return c
}

// pinExperts copies each piece to a place of its own in pinned memory, aligned as it is in a slot.
// Only tables of scales are not, since a file may keep them anywhere.
func (c *cache) pinExperts() (sources []kernel.Source) {
	starts, tables := c.pieceStarts(), tablesOf(c.ffn)
	for expert, data := range c.experts {
		ends := append(slices.Clone(starts[1:]), len(data))
		for i, start := range starts {
			var s kernel.Source
			if piece, skew := data[start:ends[i]], start%16; len(piece) > 0 {
				if slices.ContainsFunc(tables, func(t extent) bool { return t.start == start }) {
					skew = []int{4, 1, 8, 14, 12, 7}[(expert+i)%6]
				}
				home := c.r.pinned(skew + len(piece))
				copy(home.Bytes[skew:], piece)
				s = kernel.Source{From: home.Ptr.Add(skew), Offset: uint32(start), Bytes: uint32(len(piece))}
			}
			sources = append(sources, s)
		}
	}
	return sources
}

// share leaves misses to the host, all but so many SplitUnits of each.
func (c *cache) share(gathered int) {
	c.split.Credit = kernel.SplitUnit / 8
	for m := range c.split.Gathered {
		c.split.Gathered[m] = int32(m * gathered)
	}
	const steps = 3 // few enough for ties
	c.split.Step, c.used = steps, generate(len(c.experts), func(int) uint32 { return c.r.rng.Uint32N(steps) })
	c.splitAt, c.usedAt = c.r.variable(cast[byte]([]kernel.Split{c.split})), c.r.variable(cast[byte](c.used))
}

// entry returns the address of an expert's entry in the table of slots.
func (c *cache) entry(expert int) device.Ptr { return c.slotsAt.Add(expert * sizeOf[device.Ptr]()) }

// owner returns the expert that a victim holds, or -1.
func (c *cache) owner(v kernel.Victim) int {
	if v.Owner == 0 {
		return -1
	}
	return int(v.Owner-c.slotsAt) / sizeOf[device.Ptr]()
}

func (c *cache) give(victim, expert int) {
	v := &c.victims[victim]
	if evicted := c.owner(*v); evicted >= 0 {
		c.slots[evicted] = 0
	}
	v.Owner, c.slots[expert] = c.entry(expert), v.Slot
}

// model returns the log of an operation on the layer whose experts start at the given one.
func (c *cache) model(first int, ids []int32) []kernel.Entry {
	places := map[int]int{}
	var misses []int
	for _, id := range ids {
		expert := first + int(id)
		if places[expert] = kernel.Hit; c.slots[expert] == 0 && !slices.Contains(misses, expert) {
			misses = append(misses, expert)
		}
	}
	if c.splitAt != 0 {
		slices.SortStableFunc(misses, func(a, b int) int { return cmp.Compare(c.used[b], c.used[a]) })
		for expert := range places {
			c.used[expert] = c.split.Step
		}
	}
	gathered := c.divide(len(misses))
	for _, expert := range misses[gathered:] {
		places[expert] = kernel.OnHost
	}
	for misses = misses[:gathered]; len(misses) > 0; c.list.Next = (c.list.Next + 1) % c.list.Count {
		next := int(c.list.Next)
		if _, chosen := places[c.owner(c.victims[next])]; !chosen {
			c.give(next, misses[0])
			places[misses[0]], misses = next, misses[1:]
		}
	}
	return generate(len(ids), func(p int) kernel.Entry { return kernel.NewEntry(int(ids[p]), places[first+int(ids[p])]) })
}

// divide returns how many of the misses are gathered.
func (c *cache) divide(misses int) int {
	if c.splitAt == 0 || c.split.Late != 0 {
		return misses
	}
	// The shares are in proportion throughout.
	credit := int(c.split.Credit) + misses*int(c.split.Gathered[1])
	c.split.Credit = int32(credit % kernel.SplitUnit)
	return credit / kernel.SplitUnit
}

// verify compares the device's memory with the model.
func (c *cache) verify() {
	r := c.r
	expectAt(r, "the slot of expert", c.slotsAt, c.slots...)
	expectAt(r, "the head of victim list", c.listAt, c.list)
	expectAt(r, "victim", c.listAt.Add(sizeOf[kernel.VictimList]()), c.victims...)
	if c.splitAt != 0 {
		expectAt(r, "split", c.splitAt, c.split)
		expectAt(r, "the last use of expert", c.usedAt, c.used...)
	}
	for i, v := range c.victims {
		want := bytes.Repeat([]byte{garbage}, len(c.experts[0]))
		if expert := c.owner(v); expert >= 0 {
			want = c.experts[expert]
		}
		if !expectAt(r, "in a victim's slot, byte", v.Slot, want...) {
			r.tb.Errorf("that is victim %d, which should hold expert %d in pieces from %v on", i, c.owner(v), c.pieceStarts())
			return
		}
	}
}

// expectAt fails at the first element of the array at p that is not as wanted, and reports whether all are.
func expectAt[T comparable](r *Rig, what string, p device.Ptr, want ...T) bool {
	r.tb.Helper()
	for i, got := range download[T](r, p, len(want)) {
		if got != want[i] {
			r.tb.Errorf("%s %d is %+v, want %+v", what, i, got, want[i])
			return false
		}
	}
	return true
}
