package cpu

import (
	"cmp"
	"runtime"
	"slices"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
)

// The CPU reads an expert straight into its slot, so only a CPU that poses as a GPU ever misses here.
// It follows the same protocol as one, which lets that be tested anywhere.

// A choice is an expert that some pairs chose.
type choice struct {
	kernel.Group
	expert, place int
}

type cachedSpace struct {
	expertSpace
	pairs   index
	choices []choice
	groups  []kernel.Group
}

func expertsOf(op *kernel.CachedExperts) kernel.Experts {
	return kernel.Experts{FFN: op.FFN, X: op.X, Out: op.Out, Tokens: op.Tokens, TopK: op.TopK, Exact: op.Exact}
}

func (b *backend) cachedSpace(s *scratch, op *kernel.CachedExperts) cachedSpace {
	experts, pairs := expertsOf(op), op.Tokens*op.TopK
	return cachedSpace{b.expertSpace(s, &experts), take[int32](s, pairs), take[choice](s, pairs), take[kernel.Group](s, pairs)}
}

// at returns element i of the array at p.
func at[T any](l launch, p device.Ptr, i int) *T { return &view[T](l.host, p.Add(i*sizeOf[T]()), 1)[0] }

func (l launch) cachedExperts(op *kernel.CachedExperts, space cachedSpace) {
	ids := l.index(op.IDs, op.Tokens*op.TopK)
	choices := l.choose(op, ids, space)
	if op.Misses.Log != 0 {
		l.placeMisses(op, ids, choices)
		l.post(op, space.pairs, choices)
	}
	experts := expertsOf(op)
	experts.Groups = space.groups[:0]
	for _, c := range choices {
		if c.place >= 0 {
			l.gatherExpert(&op.Misses, c)
		}
		if c.place != kernel.OnHost {
			experts.Groups = append(experts.Groups, c.Group)
		}
	}
	l.experts(&experts, space.pairs, space.expertSpace)
	if len(experts.Groups) < len(choices) {
		l.collect(op, space.pairs, choices)
	}
}

// choose groups the pairs by expert, in the order in which they first choose them.
func (l launch) choose(op *kernel.CachedExperts, ids index, space cachedSpace) []choice {
	choices, pairs := space.choices[:0], space.pairs[:0]
	for p, e := range ids {
		if slices.Contains(ids[:p], e) {
			continue
		}
		first := len(pairs)
		for q := p; q < len(ids); q++ {
			if ids[q] == e {
				pairs = append(pairs, int32(q))
			}
		}
		group := kernel.Group{Slot: *at[device.Ptr](l, op.Slots, int(e)), First: first, Count: len(pairs) - first}
		choices = append(choices, choice{group, int(e), kernel.Hit})
	}
	return choices
}

func (l launch) placeMisses(op *kernel.CachedExperts, ids index, choices []choice) {
	misses := 0
	for _, c := range choices {
		if c.Slot == 0 {
			misses++
		}
	}
	toGather := misses
	if h := op.Misses.Host; h.Split != 0 {
		split, used := at[kernel.Split](l, h.Split, 0), func(c choice) *uint32 { return at[uint32](l, h.Used, c.expert) }
		slices.SortStableFunc(choices, func(a, b choice) int { return cmp.Compare(*used(b), *used(a)) })
		for _, c := range choices {
			*used(c) = split.Step
		}
		toGather = divide(split, misses)
	}
	for i := range choices {
		switch c := &choices[i]; {
		case c.Slot != 0:
		case toGather == 0:
			c.place = kernel.OnHost
		default:
			toGather--
			c.place, c.Slot = l.takeVictim(op, ids, c.expert)
		}
	}
}

// divide returns how many of the misses are to be gathered.
func divide(s *kernel.Split, misses int) int {
	if misses == 0 || s.Late != 0 {
		return misses
	}
	m := min(misses, kernel.SplitMisses)
	credit := int(s.Credit) + int(s.Gathered[m])*misses/m
	s.Credit = int32(credit % kernel.SplitUnit)
	return credit / kernel.SplitUnit
}

func (l launch) takeVictim(op *kernel.CachedExperts, ids index, expert int) (place int, slot device.Ptr) {
	list, entry := at[kernel.VictimList](l, op.Misses.Victims, 0), func(e int) device.Ptr { return op.Slots.Add(e * sizeOf[device.Ptr]()) }
	for range list.Count {
		place, list.Next = int(list.Next), (list.Next+1)%list.Count
		v := at[kernel.Victim](l, op.Misses.Victims.Add(sizeOf[kernel.VictimList]()), place)
		if slices.ContainsFunc(ids, func(e int32) bool { return v.Owner == entry(int(e)) }) {
			continue
		}
		if v.Owner != 0 {
			*at[device.Ptr](l, v.Owner, 0) = 0
		}
		v.Owner = entry(expert)
		*at[device.Ptr](l, v.Owner, 0) = v.Slot
		return place, v.Slot
	}
	panic("the list of victims is too short")
}

// post tells the host what became of each pair, after it has the tokens that are left to it.
func (l launch) post(op *kernel.CachedExperts, pairs index, choices []choice) {
	x, hostX := l.grid(op.X, op.Tokens, op.FFN.Up.Cols), l.grid(op.Misses.Host.X, op.Tokens, op.FFN.Up.Cols)
	if slices.ContainsFunc(choices, func(c choice) bool { return c.place == kernel.OnHost }) {
		copy(hostX.data, x.data)
	}
	log := l.index(op.Misses.Log, len(pairs))
	for _, c := range choices {
		for _, p := range pairs[c.First:][:c.Count] {
			atomic.StoreInt32(&log[p], int32(kernel.NewEntry(c.expert, c.place)))
		}
	}
}

func (l launch) gatherExpert(m *kernel.Misses, c choice) {
	for i := range m.Pieces {
		if s := at[kernel.Source](l, m.Sources, c.expert*m.Pieces+i); s.Bytes > 0 {
			copy(l.host.Bytes(c.Slot.Add(int(s.Offset)), int(s.Bytes)), l.host.Bytes(s.From, int(s.Bytes)))
		}
	}
}

// collect waits for the results of the pairs that were left to the host.
func (l launch) collect(op *kernel.CachedExperts, pairs index, choices []choice) {
	h := op.Misses.Host
	for done, start := at[int32](l, h.Done, 0), time.Now(); atomic.LoadInt32(done) == 0; runtime.Gosched() {
		if time.Since(start) > kernel.HostDeadline {
			at[kernel.Split](l, h.Split, 0).Late = 1
			atomic.StoreInt32(at[int32](l, h.Late, 0), 1)
			return
		}
	}
	out, results := l.grid(op.Out, len(pairs), op.FFN.Down.Rows), l.grid(h.Out, len(pairs), op.FFN.Down.Rows)
	for _, c := range choices {
		for i := 0; i < c.Count && c.place == kernel.OnHost; i++ {
			p := pairs.at(c.First + i)
			copy(out.row(p), results.row(p))
		}
	}
}
