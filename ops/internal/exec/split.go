package exec

import (
	"slices"
	"time"

	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/memory"
	"github.com/sluice/sluice/moe"
)

const (
	// handOver is about what it costs to give the CPU its input and take back its results.
	handOver = 8e-6
	// worthwhile is how much faster a layer must be expected to get before the CPU takes one miss more,
	// since an expert that it computes stays out of the cache.
	worthwhile = 1.1
	// stallTime is the least that the polling thread must be held up for to count as descheduled.
	stallTime = 100 * time.Microsecond
	// restSteps is how long the CPU may go unused before its rate is measured again.
	restSteps = 256
	// probeExperts is how many experts a rate is measured with.
	probeExperts = 4
)

// rates are what the split between PCIe and the CPU comes from, in seconds for a byte of expert.
type rates struct {
	link, cpu float64 // zero until measured
	slotBytes int     // of a typical expert
	credit    int32   // varies from step to step, so that the CPU does not always get the same layers

	// These are of the present step.
	bytes  int
	spent  time.Duration // computing them, and descheduled
	rested int           // steps since the CPU computed any
	probed int           // experts, ever
}

func (r *rates) computed(bytes int, took time.Duration) {
	r.bytes, r.spent = r.bytes+bytes, r.spent+took
}

// polled notes how much longer a round of polling took than it should. On a busy machine the device
// would wait that long too.
func (s *sharer) polled(excess time.Duration) {
	if s != nil && excess > stallTime {
		s.rates.spent += excess
	}
}

// gathered returns how many of a layer's misses should cross PCIe. At least a third do, since nothing
// else refills the cache.
func (r *rates) gathered(misses int) float64 {
	if r.link == 0 || r.cpu == 0 {
		return float64(misses)
	}
	took := func(gathered int) float64 {
		link := float64(gathered*r.slotBytes) * r.link
		if gathered == misses {
			return link
		}
		return max(link, handOver+float64((misses-gathered)*r.slotBytes)*r.cpu)
	}
	best := misses
	for n := misses - 1; n >= 0; n-- {
		if took(n)*worthwhile < took(best) {
			best = n
		}
	}
	return max(float64(best), float64(misses)/3)
}

func (s *sharer) writeSplit(split *kernel.Split, share bool) {
	if s == nil || !share {
		*split = kernel.Split{Late: 1}
		return
	}
	s.rates.credit = (s.rates.credit + kernel.SplitUnit*3/8 + 1) % kernel.SplitUnit
	*split = kernel.Split{Credit: s.rates.credit}
	for m := range split.Gathered {
		gathered := s.rates.gathered(m)
		if s.core.cfg.Sharing == ShareAlways {
			gathered = min(gathered, float64(m)/2)
		}
		split.Gathered[m] = int32(gathered * kernel.SplitUnit)
	}
}

// stepEnded takes in what a step has shown of the CPU's rate, or measures that if it is due.
func (s *sharer) stepEnded(st *step) {
	if s == nil || st.run.err != nil {
		return
	}
	r := &s.rates
	if r.rested++; r.bytes == 0 && (r.probed == 0 || r.rested > restSteps) {
		r.cpu, r.rested = 0, 0
		s.probe(st)
	}
	if r.bytes > 0 {
		const memory = 0.9
		if seen := r.spent.Seconds() / float64(r.bytes); r.cpu == 0 {
			r.cpu = seen
		} else {
			r.cpu = memory*r.cpu + (1-memory)*seen
		}
		r.rested = 0
	}
	r.bytes, r.spent = 0, 0
}

// probe times the CPU, and the first time PCIe too, on experts that neither has seen lately.
func (s *sharer) probe(st *step) {
	i := slices.IndexFunc(st.plan.passes, func(p plannedPass) bool { return s.takes(p.layer) })
	if i < 0 {
		return
	}
	p, r := st.plan.passes[i].pass, &s.rates
	next := func() int {
		r.probed++
		return r.probed % p.layer.Routing.Experts
	}
	if r.slotBytes = p.layer.cached.Slot.Size(); r.link == 0 {
		r.link = min(timeLink(st), timeLink(st), timeLink(st))
	}
	clear(st.plan.mailbox.x.Bytes)
	clear(p.order.Bytes)
	st.run.Fail(s.run(st, p, next(), 1)) // which wakes the workers
	start := time.Now()
	for range probeExperts {
		st.run.Fail(s.run(st, p, next(), 1))
	}
	r.bytes, r.spent = probeExperts*r.slotBytes, time.Since(start)
}

// timeLink returns the seconds in which a byte of expert is copied to the idle device. It copies each
// expert over itself, into the slot that it has, and so needs no memory. A first try is often slow.
func timeLink(st *step) float64 {
	var held []memory.ExpertKey
	st.eachExpert(func(k memory.ExpertKey) {
		if len(held) < 2*probeExperts && st.claim.Slot(k) != 0 {
			held = append(held, k)
		}
	})
	r, bytes, start := st.run, 0, time.Now()
	for _, k := range held {
		for part := range int(moe.DownBias + 1) {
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
