package memory

import (
	"math"
	"slices"
)

// LongestWait returns the default policy, which evicts the expert whose next use is expected to be
// furthest off.
//
// With L layers, an expert whose layer runs in d steps, and that a token uses with probability p,
// waits d + L(1-p)/p steps. Half of p is how often recent tokens used the expert, which is
// remembered after eviction. The other half is how often it came next after the past tokens that
// were routed most like the present one.
func LongestWait() Policy { return new(waitPolicy) }

const (
	// The rate of use is a blend of two moving averages, with half-lives of 2 and 32 tokens.
	fastDecay, fastShare = 1 / math.Sqrt2, 0.125
	slowDecay, slowShare = 0.978572, 0.375
	voteShare            = 0.5
	// leastRate is added at every step. It keeps waits finite, and rates out of the subnormal
	// range, where arithmetic is slow.
	leastRate = 1e-8
)

// Probabilities change only when their layer runs, so each layer remembers its own rarest expert,
// and a victim costs one look at each layer instead of one at each slot.
type waitPolicy struct {
	layers  []waitLayer // only those with experts
	place   []int       // a layer's index in layers
	at      int         // the index of the last to run
	steps   int
	similar likeness
}

type waitLayer struct {
	layer   int
	ran     int // the value of steps when it last did
	rates   []useRate
	history *routeHistory
	held    []int32
	rarest  int     // the held expert of lowest probability, or -1 if that has to be found again
	tokens  float32 // how many it is expected to sit out
}

// The fields of a useRate are weighted already, so that they sum to a probability.
type useRate struct{ fast, slow, votes float32 }

func (p *waitPolicy) Start(experts []int) {
	p.place = make([]int, len(experts))
	for layer, n := range experts {
		if n > 0 {
			p.place[layer] = len(p.layers)
			history := &routeHistory{usedBy: make([][remembered]byte, n)}
			p.layers = append(p.layers, waitLayer{layer: layer, rates: make([]useRate, n), history: history, rarest: -1})
		}
	}
	p.similar.start(len(p.layers))
}

func (p *waitPolicy) Step(layer int, experts []int) {
	p.steps++
	p.at = p.place[layer]
	l := &p.layers[p.at]
	l.ran, l.rarest = p.steps, -1
	rates := l.rates
	for e, r := range rates {
		rates[e] = useRate{fast: r.fast*fastDecay + leastRate, slow: r.slow*slowDecay + leastRate}
	}
	for _, e := range experts {
		rates[e].fast += fastShare * (1 - fastDecay)
		rates[e].slow += slowShare * (1 - slowDecay)
	}
	l.history.push(experts)
	for _, ago := range p.similar.nearest(l.history) {
		for _, e := range l.history.ago(ago - 1) {
			rates[e].votes += voteShare / voters
		}
	}
}

func (p *waitPolicy) Add(k ExpertKey) {
	l := &p.layers[p.place[k.Layer]]
	l.held, l.rarest = append(l.held, int32(k.Expert)), -1
}

func (p *waitPolicy) Remove(k ExpertKey) {
	l := &p.layers[p.place[k.Layer]]
	i := slices.Index(l.held, int32(k.Expert))
	l.held, l.rarest = slices.Delete(l.held, i, i+1), -1
}

func (p *waitPolicy) Victim(allowed func(ExpertKey) bool) (ExpertKey, bool) {
	var victim ExpertKey
	longest, cycle := float32(-1), float32(len(p.layers))
	for i := range p.layers {
		l := &p.layers[i]
		if len(l.held) == 0 {
			continue
		}
		if l.rarest < 0 {
			l.rarest, l.tokens = l.findRarest(nil)
		}
		due, expert, tokens := float32(p.due(i)), l.rarest, l.tokens
		if due+cycle*tokens > longest && !allowed(ExpertKey{l.layer, expert}) {
			expert, tokens = l.findRarest(allowed)
		}
		if wait := due + cycle*tokens; expert >= 0 && wait > longest {
			victim, longest = ExpertKey{l.layer, expert}, wait
		}
	}
	return victim, longest >= 0
}

// rank implements ranker. The order in which experts were added means nothing here, so it can take
// each victim out of the way and put them all back.
func (p *waitPolicy) rank(dst []ExpertKey, n int) []ExpertKey {
	first := len(dst)
	for range n {
		k, ok := p.Victim(func(ExpertKey) bool { return true })
		if !ok {
			break
		}
		p.Remove(k)
		dst = append(dst, k)
	}
	for _, k := range dst[first:] {
		p.Add(k)
	}
	return dst
}

// due returns in how many steps a layer is expected to run. One that is overdue is expected to stay
// away as long again, so that a model that has fallen idle gives up its slots.
func (p *waitPolicy) due(i int) int {
	due := i - p.at
	if due <= 0 {
		due += len(p.layers)
	}
	return max(due, p.steps-p.layers[i].ran-len(p.layers))
}

// findRarest returns the least likely of the held experts that are allowed, or -1.
func (l *waitLayer) findRarest(allowed func(ExpertKey) bool) (expert int, tokens float32) {
	expert, least := -1, float32(math.MaxFloat32)
	for _, e := range l.held {
		r := l.rates[e]
		if p := r.fast + r.slow + r.votes; p < least && (allowed == nil || allowed(ExpertKey{l.layer, int(e)})) {
			expert, least = int(e), p
		}
	}
	return expert, max(0, 1/max(least, leastRate)-1)
}
