package exec

import (
	"math"
	"runtime"
	"slices"
	"time"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/memory"
)

// A step is one replay of a plan whole, in which experts may miss. The host names victims beforehand
// and launches once. The device never waits for it afterwards, unless it has left it some experts to
// compute. Meanwhile the host follows the log, and tells the cache what it says.
type step struct {
	*directory
	run   *Run
	claim *memory.Claim
	plan  *plan

	// These are kept from one step to the next, for their memory.
	lists          []byte // the host's twin of the directory's
	experts, taken []int  // of the present layer: the distinct ones, and the place of each
	diverted       []int  // those left to the CPU
	gathered       int    // how many took a victim
}

// replay reports whether the plan could be replayed whole, or else has failed the run.
func (s *step) replay(r *Run, d *directory, claim *memory.Claim, p *plan) bool {
	s.directory, s.run, s.claim, s.plan = d, r, claim, p
	defer func() { s.run, s.plan = nil, nil }()
	if !s.countVictims() || !p.capture(r, d) {
		return r.err != nil
	}
	if s.attempt(true); r.err == nil && p.mailbox.late() {
		s.attempt(false) // it has written nothing that it reads, so it can simply run again
	}
	return true
}

// countVictims settles how many victims each class is to name, and reports whether it has them. A layer
// needs as many as it may use experts. More spare what the step has just fetched, up to half the class:
// going round all of a small one would leave nothing to hit. Ranking them takes time, so there are not
// many more than recent steps have taken.
func (s *step) countVictims() bool {
	for i := range s.classes {
		class, least, total := &s.classes[i], 0, 0
		for _, p := range s.plan.passes {
			if s.classOf[p.layer.index] == i {
				n := min(p.pairCount(), p.layer.Routing.Experts)
				least, total = max(least, n), total+n
			}
			if p.layer.cached.Slot.Size() > math.MaxUint32 {
				return false
			}
		}
		if least > class.slots {
			return false
		}
		class.least, class.most = least, max(least, min(total, class.slots/2, mostVictims))
	}
	return true
}

func (s *step) attempt(share bool) {
	r, p := s.run, s.plan
	s.writeLists(share)
	for _, routed := range p.passes {
		routed.clearIDs()
	}
	p.mailbox.clear()
	r.Upload(s.directory.lists, s.lists)
	if r.err != nil {
		r.drain()
		return
	}
	r.Fail(p.whole.Launch(r.stream))
	p.fetchOutputs(r)
	r.Fail(r.stream.Record(p.launched))
	for i := 0; i < len(p.passes) && r.err == nil; i++ {
		s.follow(i)
	}
	p.mailbox.releaseAll()

	// The device still has the last experts and the output head ahead of it, which hides this.
	for i := range s.classes {
		if class := &s.classes[i]; r.err == nil {
			class.usual, class.taken = max(class.taken, class.usual-class.usual/8), 0
			class.next = s.claim.Victims(class.next[:0], i, class.need())
		}
	}
	r.drain()
	r.staged = 0
	for _, class := range s.classes {
		if r.err != nil {
			s.claim.Forget(class.victims)
		}
	}
	s.core.sharer.stepEnded(s)
}

func (s *step) writeLists(share bool) {
	s.core.sharer.writeSplit(&Values[kernel.Split](s.lists)[0], share)
	for i := range s.classes {
		class := &s.classes[i]
		need := class.need()
		if len(class.next) < need {
			class.next = s.claim.Victims(class.next[:0], i, need)
		}
		class.victims, class.next = class.next[:need], class.victims[:0]

		list := s.lists[class.offset:]
		Values[kernel.VictimList](list)[0] = kernel.VictimList{Count: int32(need)}
		entries := Values[kernel.Victim](list[SizeOf[kernel.VictimList]():])
		for j, v := range class.victims {
			if entries[j] = (kernel.Victim{Slot: v.Addr}); !v.Empty {
				entries[j].Owner = s.entry(v.Owner)
			}
		}
	}
}

// follow waits for the log of pass i, and acts on it.
func (s *step) follow(i int) {
	p := s.plan.passes[i]
	if s.awaitLog(p.pass); s.run.err != nil {
		return
	}
	s.experts, s.taken, s.diverted, s.gathered = s.experts[:0], s.taken[:0], s.diverted[:0], 0
	for _, e := range Values[kernel.Entry](p.ids.Bytes) {
		if slices.Contains(s.experts, e.Expert()) {
			continue
		}
		s.experts, s.taken = append(s.experts, e.Expert()), append(s.taken, e.Place())
		if e.Place() == kernel.OnHost {
			s.diverted = append(s.diverted, e.Expert())
		} else if e.Place() != kernel.Hit {
			s.gathered++
		}
	}
	if len(s.diverted) > 0 {
		s.run.Fail(s.core.sharer.compute(s, p.pass))
		s.plan.mailbox.release(i)
	}
	layer := p.layer.index
	s.claim.Use(layer, s.experts, len(s.diverted))
	for j, place := range s.taken {
		if place >= 0 {
			class := &s.classes[s.classOf[layer]]
			s.claim.Admit(memory.ExpertKey{Layer: layer, Expert: s.experts[j]}, class.victims[place])
			class.taken++
		}
	}
}

// awaitLog spins, and now and then asks the device whether it has failed.
func (s *step) awaitLog(p *pass) {
	const round = 20 * time.Microsecond
	for asked := time.Now(); s.run.err == nil; {
		start := time.Now()
		posted := p.posted(round)
		if s.core.sharer.polled(time.Since(start) - round); posted {
			return
		}
		if time.Since(asked) < pollTime {
			continue
		}
		done, err := s.plan.launched.Done()
		if s.run.ok(err) && done && !p.posted(0) {
			s.run.Fail(errors.Errorf("the device has ended a step without logging the experts of layer %d", p.layer.index))
		}
		runtime.Gosched()
		asked = time.Now()
	}
}
