package exec

import (
	"slices"
	"time"

	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/internal/sys/cores"
	"github.com/sluice/sluice/memory"
	"github.com/sluice/sluice/moe"
)

// polled notes how much longer a round of polling took than it should. The device would have waited that
// long too, had it wanted the CPU.
func (s *sharer) polled(excess time.Duration) {
	const stall = 100 * time.Microsecond // the least that counts as being descheduled
	if s != nil && excess > stall {
		s.rates.step.stalled += excess
	}
}

// hasRoom reports whether each worker would find an idle core, as far as is known. The caller has one.
func (s *sharer) hasRoom() bool {
	idle, known := cores.Idle()
	return !known || idle >= s.threads-1
}

// writeSplit begins a step.
func (s *sharer) writeSplit(split *kernel.Split, share bool) {
	if s == nil {
		*split = kernel.Split{Late: 1}
		return
	}
	if s.steps == 0 {
		s.rates.lookForRoom(s.hasRoom)
	}
	s.began, s.steps = time.Now(), s.steps+1
	// The credit varies from step to step, so that the CPU does not always get the same layers.
	*split = kernel.Split{Credit: int32(s.steps * (kernel.SplitUnit*3/8 + 1) % kernel.SplitUnit), Step: s.steps}
	if !share {
		split.Late = 1
	}
	for m := range split.Gathered {
		gathered := s.rates.gathered(m)
		if s.core.cfg.Sharing == ShareAlways {
			gathered = min(gathered, float64(m)/2)
		}
		split.Gathered[m] = int32(gathered * kernel.SplitUnit)
	}
}

// stepEnded takes in what a step has shown, and after the first measures PCIe.
func (s *sharer) stepEnded(st *step) {
	if s == nil || st.run.err != nil {
		return
	}
	s.rates.stepEnded(time.Since(s.began))
	s.rates.lookForRoom(s.hasRoom) // now, before the step's tokens wake those who wait for them
	if s.rates.link == 0 && slices.ContainsFunc(st.plan.passes, func(p plannedPass) bool { return s.takes(p.layer) }) {
		s.rates.link = min(timeLink(st), timeLink(st))
	}
}

// timeLink returns the seconds in which a byte of expert is copied to the idle device. It copies each
// expert over itself, into the slot that it has, and so needs no memory. A first try is often slow.
func timeLink(st *step) float64 {
	const experts = 4
	var held []memory.ExpertKey
	st.eachExpert(func(k memory.ExpertKey) {
		if len(held) < experts && st.claim.Slot(k) != 0 {
			held = append(held, k)
		}
	})
	r, bytes, start := st.run, 0, time.Now()
	for _, k := range held {
		for part := range int(moe.Down + 1) { // a copy of a bias or of scales would time only the call
			to := st.claim.Slot(k).Add(st.layers[k.Layer].cached.Slot.Offset(part))
			for _, piece := range st.claim.Pinned(k, part) {
				r.Transfer(to, piece.Ptr, len(piece.Bytes))
				to, bytes = to.Add(len(piece.Bytes)), bytes+len(piece.Bytes)
			}
		}
	}
	if r.drain(); bytes == 0 || r.err != nil {
		return 0
	}
	return time.Since(start).Seconds() / float64(bytes)
}
