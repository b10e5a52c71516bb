package exec

import (
	"sync/atomic"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/memory"
	"github.com/sluice/sluice/moe"
)

// mostVictims bounds the list of a class. A step that misses more often goes round it again.
const mostVictims = 2 * kernel.MaxCachedPairs

// A directory is the tables through which kernels find the experts of one arena: where each lies in
// the arena and in the pinned files, and which slots the misses may take. Whoever has the cache's
// claim has the directory too.
type directory struct {
	core     *Core
	cache    *memory.ExpertCache
	layers   []*Layer
	first    []int       // of each layer, its first expert among all; and then their total
	resident atomic.Bool // the table is complete and will never change, so steps need no claim

	tables  Block // the slots, the sources, the uses and the lists; zero until the first claim
	sources device.Ptr
	pieces  int        // sources of each expert
	used    device.Ptr // the step that last chose each expert
	lists   device.Ptr // the split, and then the victims of each class
	classes []victimList
	classOf []int // by layer

	step step
}

// A victimList is the victims of one class of slot.
type victimList struct {
	offset, slots int             // in the directory's lists; in the class
	least, most   int             // that the present step can use
	taken, usual  int             // by this step, and at most by recent ones
	victims, next []memory.Victim // for this step, and for the next if nothing comes between
}

func (l *victimList) need() int { return min(l.least+2*l.usual, l.most) }

func newDirectory(c *Core, cache *memory.ExpertCache, layers []*Layer) *directory {
	d := &directory{core: c, cache: cache, layers: layers, first: []int{0}}
	for i, l := range layers {
		d.first = append(d.first, d.first[i]+l.Routing.Experts)
	}
	return d
}

func (d *directory) entry(k memory.ExpertKey) device.Ptr {
	return d.tables.Ptr.Add((d.first[k.Layer] + k.Expert) * SizeOf[device.Ptr]())
}

func (d *directory) slotsOf(l *Layer) device.Ptr { return d.entry(memory.ExpertKey{Layer: l.index}) }
func (d *directory) usedOf(l *Layer) device.Ptr  { return d.used.Add(4 * d.first[l.index]) }
func (d *directory) split() device.Ptr           { return d.lists }
func (d *directory) shares(l *Layer) bool        { return d.core.sharer.takes(l) }

func (d *directory) misses(p *pass) kernel.Misses {
	l := p.layer.index
	return kernel.Misses{
		Sources: d.sources.Add(d.first[l] * d.pieces * SizeOf[kernel.Source]()), Pieces: d.pieces,
		Victims: d.lists.Add(d.classes[d.classOf[l]].offset), Log: p.ids.Ptr,
	}
}

func (d *directory) eachExpert(f func(memory.ExpertKey)) {
	for layer, l := range d.layers {
		for e := range l.Routing.Experts {
			f(memory.ExpertKey{Layer: layer, Expert: e})
		}
	}
}

// replay replays p whole and reports whether it could, or else has failed the run.
func (d *directory) replay(r *Run, p *plan) bool {
	if !d.resident.Load() {
		claim, err := d.cache.Claim(r.ctx, r.stream)
		if !r.ok(err) || claim == nil {
			return r.err != nil
		}
		defer func() { claim.Release(r.err == nil) }()
		if d.update(r, claim); r.err != nil {
			r.drain()
			return true
		}
		if !d.resident.Load() {
			return d.step.replay(r, d, claim, p)
		}
	}
	if !p.launchWhole(r, d) {
		return false
	}
	hits := 0
	for _, routed := range p.passes {
		hits += routed.pairCount()
	}
	d.cache.CountHits(hits)
	return true
}

// update brings the device's tables up to date.
func (d *directory) update(r *Run, claim *memory.Claim) {
	if !claim.Stale() || d.resident.Load() {
		return
	}
	resident := claim.Resident()
	if d.tables.Ptr == 0 {
		d.create(r, claim, resident)
	}
	slots := make([]device.Ptr, 0, d.first[len(d.layers)])
	d.eachExpert(func(k memory.ExpertKey) { slots = append(slots, claim.Slot(k)) })
	r.Upload(d.tables.Ptr, Bytes(slots))
	for i := range d.classes {
		d.classes[i].next = d.classes[i].next[:0]
	}
	r.sync() // the next step may be on another stream
	d.resident.Store(resident && r.err == nil)
}

func (d *directory) create(r *Run, claim *memory.Claim, resident bool) {
	experts := d.first[len(d.layers)]
	var sources, used []byte
	slotBytes, listBytes := aligned(experts*SizeOf[device.Ptr]()), 0
	if !resident {
		sources, used, listBytes = Bytes(d.listSources(claim)), make([]byte, aligned(4*experts)), d.layOutLists(claim)
	}
	tables, err := dedicated(d.core.heap, slotBytes+aligned(len(sources))+len(used)+listBytes)
	if !r.ok(err) {
		return
	}
	d.sources = tables.Ptr.Add(slotBytes)
	d.used = d.sources.Add(aligned(len(sources)))
	d.lists = d.used.Add(len(used))
	r.Upload(d.sources, sources)
	r.Upload(d.used, used)
	if r.drain(); r.err != nil {
		_ = tables.Free() // the first error is the one to report
		return
	}
	d.tables, d.step.lists = tables, make([]byte, listBytes)
}

// listSources returns the pieces of every expert, padded to the most that any has.
func (d *directory) listSources(claim *memory.Claim) []kernel.Source {
	piecesOf := func(dst []kernel.Source, k memory.ExpertKey) []kernel.Source {
		for part := range int(moe.Parts) {
			offset := d.layers[k.Layer].cached.Slot.Offset(part)
			for _, piece := range claim.Pinned(k, part) {
				dst = append(dst, kernel.Source{From: piece.Ptr, Offset: uint32(offset), Bytes: uint32(len(piece.Bytes))})
				offset += len(piece.Bytes)
			}
		}
		return dst
	}
	var one []kernel.Source
	d.eachExpert(func(k memory.ExpertKey) {
		one = piecesOf(one[:0], k)
		d.pieces = max(d.pieces, len(one))
	})
	all := make([]kernel.Source, d.first[len(d.layers)]*d.pieces)
	d.eachExpert(func(k memory.ExpertKey) { piecesOf(all[(d.first[k.Layer]+k.Expert)*d.pieces:][:0], k) })
	return all
}

// layOutLists returns the bytes that the lists take.
func (d *directory) layOutLists(claim *memory.Claim) int {
	d.classOf, d.classes = d.classOf[:0], d.classes[:0]
	for layer := range d.layers {
		class, slots := claim.Class(layer)
		for len(d.classes) <= class {
			d.classes = append(d.classes, victimList{usual: mostVictims / 16})
		}
		d.classOf, d.classes[class].slots = append(d.classOf, class), slots
	}
	bytes := aligned(SizeOf[kernel.Split]())
	for i := range d.classes {
		d.classes[i].offset = bytes
		bytes += aligned(SizeOf[kernel.VictimList]() + min(d.classes[i].slots, mostVictims)*SizeOf[kernel.Victim]())
	}
	return bytes
}
