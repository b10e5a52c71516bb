package memory

import (
	"math"
	"slices"
)

// LongestWait returns the default policy, which evicts the expert whose next use is expected to be
// furthest off.
//
// With L layers, an expert whose layer runs in d steps, and that a token uses with probability p,
// waits d + L(1-p)/p steps. The probability is a blend of a fast and a slow moving average, which
// are remembered after eviction.
func LongestWait() Policy { return new(waitPolicy) }

const (
	leastRate = 1e-6 // keeps waits finite, and averages out of the slow subnormal range
	fastShare = 0.25
)

var (
	fastDecay = float32(math.Exp2(-1.0 / 2))
	slowDecay = float32(math.Exp2(-1.0 / 32))
)

// Rates change only when their layer runs, so each layer remembers its own worst expert, and a
// victim costs one look at each layer instead of one at each slot.
type waitPolicy struct {
	layers []waitLayer // only those with experts
	place  []int       // a layer's index in layers
	at     int         // the index of the last to run
	steps  int
}

type waitLayer struct {
	layer      int
	ran        int // the value of steps when it last did
	fast, slow []float32
	held       []int
	worst      int     // the held expert of lowest rate, or -1 if that has to be found again
	tokens     float32 // how many it is expected to sit out
}

func (p *waitPolicy) Start(experts []int) {
	p.place = make([]int, len(experts))
	for layer, n := range experts {
		if n > 0 {
			p.place[layer] = len(p.layers)
			p.layers = append(p.layers, waitLayer{layer: layer, fast: make([]float32, n), slow: make([]float32, n), worst: -1})
		}
	}
}

func (p *waitPolicy) Step(layer int, experts []int) {
	p.steps++
	p.at = p.place[layer]
	l := &p.layers[p.at]
	l.ran, l.worst = p.steps, -1
	for e := range l.fast {
		l.fast[e] = l.fast[e]*fastDecay + leastRate*1e-3
		l.slow[e] = l.slow[e]*slowDecay + leastRate*1e-3
	}
	for _, e := range experts {
		l.fast[e] += 1 - fastDecay
		l.slow[e] += 1 - slowDecay
	}
}

func (p *waitPolicy) Add(k ExpertKey) {
	l := &p.layers[p.place[k.Layer]]
	l.held, l.worst = append(l.held, k.Expert), -1
}

func (p *waitPolicy) Remove(k ExpertKey) {
	l := &p.layers[p.place[k.Layer]]
	i := slices.Index(l.held, k.Expert)
	l.held, l.worst = slices.Delete(l.held, i, i+1), -1
}

func (p *waitPolicy) Victim(allowed func(ExpertKey) bool) (ExpertKey, bool) {
	var victim ExpertKey
	longest := float32(-1)
	n := len(p.layers)
	for i := range p.layers {
		l := &p.layers[i]
		if len(l.held) == 0 {
			continue
		}
		if l.worst < 0 {
			l.worst, l.tokens = l.rarest(nil)
		}
		due := i - p.at
		if due <= 0 {
			due += n
		}
		due = max(due, p.steps-l.ran-n)
		expert, tokens := l.worst, l.tokens
		if float32(due)+float32(n)*tokens > longest && !allowed(ExpertKey{l.layer, expert}) {
			expert, tokens = l.rarest(allowed)
		}
		if wait := float32(due) + float32(n)*tokens; expert >= 0 && wait > longest {
			victim, longest = ExpertKey{l.layer, expert}, wait
		}
	}
	return victim, longest >= 0
}

func (l *waitLayer) rarest(allowed func(ExpertKey) bool) (expert int, tokens float32) {
	expert, least := -1, float32(math.MaxFloat32)
	for _, e := range l.held {
		rate := fastShare*l.fast[e] + (1-fastShare)*l.slow[e]
		if rate < least && (allowed == nil || allowed(ExpertKey{l.layer, e})) {
			expert, least = e, rate
		}
	}
	return expert, max(0, 1/max(least, leastRate)-1)
}
