package kerneltest

import (
	"fmt"
	"slices"

	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/kernel"
)

type cachedCase struct {
	ExpertShape
	tokens, experts, topK int
	exact, routed         bool
}

func (c cachedCase) String() string {
	return fmt.Sprint(c.ExpertShape, ",", shape(c.tokens, c.topK), "of", c.experts, flag(c.exact, "exact"), flag(c.routed, "routed"))
}

func cachedExperts(s suite) {
	small := alike(quant.Q8_0)
	plain := ExpertShape{Up: quant.Q4_0, Down: quant.BF16, Hidden: 96, Width: 35, Plain: true, Biased: true}
	for i, c := range []cachedCase{
		{small, 1, 16, 4, false, true}, {small, 1, 16, 4, false, false}, {small, 7, 16, 3, false, false}, {mixed[2], 3, 8, 2, false, false},
		{small, 1, 64, 16, false, false}, {small, 33, 4, 2, false, false}, {small, 16, 128, 8, false, false}, {small, kernel.MaxCachedPairs / 8, 40, 8, false, false},
		{mixed[0], 1, 8, 3, false, false}, {mixed[0], 5, 6, 2, true, false}, {mixed[2], 1, 8, 3, false, false}, {mixed[3], 2, 6, 2, false, false}, {plain, 9, 12, 2, false, false},
		{small, 1, 200, kernel.MaxTopK, false, true}, {mixed[0], 1, 8, 3, true, true}, {plain, 1, 12, 2, false, true},
	} {
		for _, way := range []struct {
			name string
			play func(cachedCase, *Rig)
		}{
			{"resident", cachedCase.resident}, {"gathered", cachedCase.gathered}, {"shared", cachedCase.shared},
			{"awaited", cachedCase.awaited}, {"late", cachedCase.late},
		} {
			s.run(i < 4, fmt.Sprint(way.name, "/", c), func(s suite) { s.results(4*(i%2), func(r *Rig) { way.play(c, r) }) })
		}
	}
	for _, t := range quant.Types() {
		c := cachedCase{alike(t), 2, 6, 2, false, false}
		s.run(thorough, fmt.Sprint("gathered/", c), func(s suite) { s.results(0, c.gathered) })
	}
	for _, e := range apartShapes() {
		for _, c := range []cachedCase{{e, 1, 4, 2, false, true}, {e, 3, 4, 2, e.Biased, false}} {
			s.run(c.tokens == 1, fmt.Sprint("gathered/", c), func(s suite) { s.results(0, c.gathered) })
		}
	}
}

// resident has no Misses.
func (c cachedCase) resident(r *Rig) {
	ffn, slots := r.Experts(c.ExpertShape, c.experts)
	l := c.lookup(r, ffn, slots, r.choices(c.tokens, c.experts, c.topK))
	l.op.Slots = r.Bytes(cast[byte](slots))
	r.Run(l.ops()...)
	l.verifyResults("the operation")
}

// gathered has no HostShare.
func (c cachedCase) gathered(r *Rig) {
	cache := c.cache(r)
	runAndVerify(cache, r.Run, c.lookups(cache, func(*lookup) {}))
}

// shared has a host that answers before it is asked, and so cannot be late. It runs as a graph.
func (c cachedCase) shared(r *Rig) {
	cache := c.cache(r)
	cache.share(27)
	runAndVerify(cache, r.replay, c.lookups(cache, (*lookup).answer))
}

// late has a host that never answers. One operation gives up on it, and the rest gather everything.
func (c cachedCase) late(r *Rig) {
	cache := c.cache(r)
	cache.share(0)
	runAndVerify(cache, r.Run, c.lookups(cache, func(l *lookup) {
		if l.late = slices.ContainsFunc(l.wantLog, onHost); l.late {
			cache.split.Late = 1
		}
	}))
}

// awaited has a host that answers once it has seen the log. A busy machine can make that late.
func (c cachedCase) awaited(r *Rig) {
	const attempts = 30
	for range attempts {
		cache := c.cache(r)
		cache.share(0)
		l := c.missing(cache, 0, c.firstChoices(r))
		if l.runServed(); l.status[lateWord] == 0 {
			l.verify("the operation")
			cache.verify()
			return
		}
	}
	r.tb.Errorf("the operation gave up on the host %d times running", attempts)
}

// cache returns a cache for two layers, with just enough victims.
func (c cachedCase) cache(r *Rig) *cache {
	return newCache(r, c.ExpertShape, 2*c.experts, min(c.experts, c.tokens*c.topK))
}

// firstChoices begin with a miss, and then the expert of the victim that is next in a new cache.
func (c cachedCase) firstChoices(r *Rig) []int32 {
	ids := r.choices(c.tokens, c.experts, c.topK)
	for k := range c.topK {
		ids[k] = int32(k)
	}
	ids[0] = 2
	if c.topK > 2 {
		ids[2] = 0
	}
	return ids
}

// lookups returns operations of two layers that evict each other's experts. One repeats the choices of
// the one before, and where there are enough experts, the last only hits. The host has its say on each
// before the next is modelled.
func (c cachedCase) lookups(cache *cache, host func(*lookup)) (lookups []*lookup) {
	ids := c.firstChoices(cache.r)
	for i, layer := range []int{0, 1, 0, 0, 1, 0} {
		if i != 0 && i != 3 {
			ids = cache.r.choices(c.tokens, c.experts, c.topK)
		}
		lookups = append(lookups, c.missing(cache, layer, ids))
		host(lookups[i])
	}
	if c.experts >= 4*c.topK {
		hits := c.missing(cache, 0, generate(len(ids), func(p int) int32 { return int32(4 * (p % c.topK)) }))
		host(hits)
		lookups = append(lookups, hits)
	}
	return lookups
}

func runAndVerify(cache *cache, run func(...kernel.Op), lookups []*lookup) {
	run(slices.Concat(generate(len(lookups), func(i int) []kernel.Op { return lookups[i].ops() })...)...)
	for i, l := range lookups {
		if l.verify(fmt.Sprint("operation ", i)); cache.r.tb.Failed() {
			return
		}
	}
	cache.verify()
}
