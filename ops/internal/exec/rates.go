package exec

import "time"

const (
	// handOver is about what it costs to give the CPU its input and take back its results.
	handOver = 8e-6
	// worthwhile is how much faster a layer must be expected to get before the CPU takes one miss more,
	// since an expert that it computes stays out of the cache.
	worthwhile = 1.1

	// The CPU's rate is first that of the fastest of probePasses, and it gets probeShare of an expert in
	// each pass until then. After restSteps without work it is measured anew.
	probePasses = 8
	probeShare  = 1.0 / 4
	restSteps   = 256

	// busyShare is how much of its time the polling thread may be descheduled for, if the CPU is to take any.
	busyShare = 1.0 / 8

	// Sharing goes on while the time that it has saved, counted in steps, is not negative. No step takes
	// more than worstLoss from that, and the first may, so one pause is not held against a CPU that is
	// otherwise fast. A debt is forgiven within restSteps.
	worstLoss   = 0.5
	mostSavings = 3
)

// rates are what the split between PCIe and the CPU comes from. The rates themselves say how a pass is
// best divided if nothing holds the CPU up. Whether that happens too often is a separate account.
type rates struct {
	link, cpu float64 // seconds for a byte of expert; zero until measured
	slotBytes int     // of the last expert that the CPU computed
	measured  int     // passes that cpu comes from
	rested    int     // steps since the last

	busy    float64 // the share of recent steps for which the polling thread was descheduled
	steps   int     // that busy is the mean of
	savings float64
	crowded bool // there were too few idle cores for the workers, when they last slept

	step struct {
		shared         bool
		saved, stalled time.Duration
	}
}

func newRates() rates { return rates{savings: worstLoss} }

func (r *rates) resting() bool { return r.crowded || r.busy > busyShare || r.savings < 0 }
func (r *rates) probing() bool { return r.measured < probePasses && !r.resting() }

// gathered returns how many of a pass's misses should cross PCIe. At least a third do, since nothing
// else refills the cache.
func (r *rates) gathered(misses int) float64 {
	switch {
	case r.probing():
		return max(float64(misses)-probeShare, 0)
	case r.resting() || r.link == 0:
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

// computed notes how long the CPU took for the experts that a pass diverted, while others were gathered.
func (r *rates) computed(gathered, diverted, slotBytes int, took time.Duration) {
	const weight, outlier = 1.0 / 16, 1.5
	switch seen := took.Seconds() / float64(diverted*slotBytes); {
	case r.measured == 0 || r.measured < probePasses && seen < r.cpu:
		r.cpu = seen
	case r.measured >= probePasses:
		r.cpu += weight * (min(seen, outlier*r.cpu) - r.cpu)
	}
	r.slotBytes, r.measured, r.step.shared = slotBytes, r.measured+1, true

	if link := time.Duration(float64(slotBytes) * r.link * float64(time.Second)); link > 0 {
		r.step.saved += time.Duration(gathered+diverted)*link - max(time.Duration(gathered)*link, took)
	}
}

// lookForRoom asks whether the workers have room, if they are asleep and so not counted themselves. One step
// with a worker that has no core can cost as much as several, which is too dear a way to find out.
func (r *rates) lookForRoom(hasRoom func() bool) {
	const interval = 8 // steps; before that, what filled the cores may have been the end of loading
	if r.steps == 0 || r.crowded && r.rested < interval || r.rested%interval == interval-1 {
		r.crowded = !hasRoom()
	}
}

func (r *rates) stepEnded(took time.Duration) {
	const remembered = 8
	r.steps = min(r.steps+1, remembered)
	r.busy += (r.step.stalled.Seconds()/max(took, 1).Seconds() - r.busy) / float64(r.steps)

	if r.rested++; r.step.shared {
		gain := r.step.saved - r.step.stalled
		unshared := max(took+gain, 1)
		r.rested, r.savings = 0, min(r.savings+max(gain.Seconds()/unshared.Seconds(), -worstLoss), mostSavings)
	} else if r.savings < 0 {
		r.savings += worstLoss / restSteps
	} else if r.rested > restSteps {
		r.measured = 0
	}
	r.step.shared, r.step.saved, r.step.stalled = false, 0, 0
}
