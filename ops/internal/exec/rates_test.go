package exec

import (
	"testing"
	"time"
)

const (
	testSlot   = 3 << 20
	testLink   = 60 * time.Microsecond // for an expert
	testLayers = 40
	testMisses = 4 // in each
	testDense  = 2 * time.Millisecond

	unsharedStep = testDense + testLayers*testMisses*testLink
)

// A machine is a model of the CPU beside a link.
type machine struct {
	expert  time.Duration // that the CPU takes for one
	pause   time.Duration // that each pass of the CPU's takes more
	stalled time.Duration // for which the polling thread is descheduled in each step
	crowded bool          // it has no idle cores for the workers
}

// run takes r through some steps, and returns their time as a share of that with no help from the CPU.
func (m machine) run(r *rates, steps int) float64 {
	var total time.Duration
	for range steps {
		r.lookForRoom(func() bool { return !m.crowded })
		took, credit, share := testDense, 0.5, r.gathered(testMisses)
		for range testLayers {
			gathered := int(credit + share)
			credit += share - float64(gathered)
			var cpu time.Duration
			if diverted := testMisses - gathered; diverted > 0 {
				cpu = time.Duration(diverted)*m.expert + m.pause
				r.computed(gathered, diverted, testSlot, cpu)
			}
			took += max(time.Duration(gathered)*testLink, cpu)
		}
		if r.step.stalled = m.stalled; r.step.shared {
			took += m.stalled
		}
		r.stepEnded(took)
		r.link = testLink.Seconds() / testSlot
		total += took
	}
	return total.Seconds() / (time.Duration(steps) * unsharedStep).Seconds()
}

var fast = machine{expert: 40 * time.Microsecond}

func wantAtMost(t *testing.T, what string, got, most float64) {
	t.Helper()
	if !(got <= most) {
		t.Errorf("%s took %.3f of the time without the CPU, want at most %.3f", what, got, most)
	}
}

func TestAFastCPUHasItsShareFromTheSecondStep(t *testing.T) {
	r := newRates()
	fast.run(&r, 1)
	wantAtMost(t, "the second step", fast.run(&r, 1), 0.6)
}

func TestOnePauseDoesNotCostAFastCPUItsShare(t *testing.T) {
	for _, before := range []int{1, 100} {
		r := newRates()
		fast.run(&r, before)
		r.computed(2, 2, testSlot, 30*time.Millisecond)
		r.stepEnded(unsharedStep + 30*time.Millisecond)
		wantAtMost(t, "the step after a pause", fast.run(&r, 1), 0.6)
	}
}

func TestASlowOrBusyCPUCostsNextToNothingAndIsTriedAgain(t *testing.T) {
	for name, m := range map[string]machine{
		"a slow CPU":          {expert: 400 * time.Microsecond},
		"a busy CPU":          {expert: fast.expert, pause: 300 * time.Microsecond, stalled: unsharedStep / 2},
		"a busy polling core": {expert: fast.expert, stalled: unsharedStep / 2},
	} {
		r := newRates()
		wantAtMost(t, name, m.run(&r, 2000), 1.002)
		fast.run(&r, 2*restSteps)
		wantAtMost(t, "a fast CPU after "+name, fast.run(&r, 10), 0.6)
	}
}

func TestACrowdedCPUIsNotTriedUntilItHasRoom(t *testing.T) {
	for _, c := range []struct{ crowded, delay int }{{1, 1}, {1000, 8}} {
		r := newRates()
		wantAtMost(t, "a crowded CPU", machine{expert: fast.expert, pause: time.Second, crowded: true}.run(&r, c.crowded), 1)
		fast.run(&r, c.delay)
		wantAtMost(t, "a step once there is room", fast.run(&r, 1), 0.6)
	}
}

// The rate alone does not show these, since most passes are fast.
func TestACPUWhoseWorkersPauseInEveryStepRests(t *testing.T) {
	const steps, pause = 2000, 8 * time.Millisecond
	r, shared := newRates(), 0
	for range steps {
		if r.gathered(testMisses) < testMisses {
			shared++
			r.computed(2, 2, testSlot, pause)
		}
		fast.run(&r, 1)
	}
	if shared == 0 || shared > steps/50 {
		t.Errorf("the CPU had a share in %d of %d steps, want a few", shared, steps)
	}
}
