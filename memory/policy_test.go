package memory

import (
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

func TestAPolicyNamesAnAllowedVictimWheneverThereIsOne(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		policy, held := rapid.SampledFrom([]func() Policy{LRU, LongestWait}).Draw(t, "policy")(), map[ExpertKey]bool{}
		policy.Start([]int{5, 0, 5})
		layers, experts := rapid.SampledFrom([]int{0, 2}), rapid.IntRange(0, 4)
		keys := rapid.Custom(func(t *rapid.T) ExpertKey { return ExpertKey{layers.Draw(t, "layer"), experts.Draw(t, "expert")} })
		t.Repeat(map[string]func(*rapid.T){
			"step": func(t *rapid.T) {
				policy.Step(layers.Draw(t, "layer"), rapid.SliceOfDistinct(experts, rapid.ID).Draw(t, "experts"))
			},
			"add or remove": func(t *rapid.T) {
				k := keys.Draw(t, "key")
				if held[k] = !held[k]; held[k] {
					policy.Add(k)
				} else {
					policy.Remove(k)
				}
			},
			"victim": func(t *rapid.T) {
				allowed := rapid.SliceOf(keys).Draw(t, "allowed")
				k, ok := policy.Victim(func(k ExpertKey) bool { return slices.Contains(allowed, k) })
				if ok != slices.ContainsFunc(allowed, func(k ExpertKey) bool { return held[k] }) || ok && (!held[k] || !slices.Contains(allowed, k)) {
					t.Fatalf("got %v, %v with %v held", k, ok, held)
				}
			},
		})
	})
}

func (p *policyBench) hitRate() float64 { return float64(p.hits) / float64(p.hits+p.misses) }

func TestACacheJustSmallerThanATokenStillHits(t *testing.T) {
	standard, lru := newPolicyBench(LongestWait, 16, 8, 30), newPolicyBench(LRU, 16, 8, 30)
	for i := range 16 * 100 {
		standard.step(i%16, []int{0, 1})
		lru.step(i%16, []int{0, 1})
	}
	if !(standard.hitRate() >= 0.9) || lru.hits != 0 {
		t.Errorf("hit rate %.2f, and %.2f with LRU", standard.hitRate(), lru.hitRate())
	}
}

func TestTheDefaultPolicyKeepsUpWhenSequencesInterleave(t *testing.T) {
	standard, lru := newPolicyBench(LongestWait, 12, 64, 192), newPolicyBench(LRU, 12, 64, 192)
	random, layers := rand.New(rand.NewPCG(1, 1)), make([]int, 4)
	for _, experts := range skewedRoutes(1, 20_000, 64, 4) {
		user := random.IntN(len(layers))
		for i := range experts {
			experts[i] = (experts[i] + 3*user) % 64
		}
		standard.step(layers[user], experts)
		lru.step(layers[user], experts)
		layers[user] = (layers[user] + 1) % 12
	}
	if !(standard.hitRate() >= lru.hitRate()) {
		t.Errorf("hit rate %.3f, and %.3f with LRU", standard.hitRate(), lru.hitRate())
	}
}

func TestLayersThatStopRunningGiveUpTheirSlots(t *testing.T) {
	p := newPolicyBench(LongestWait, 4, 16, 16)
	for first := 0; first <= 2; first += 2 {
		for i := range 400 {
			if i == 200 {
				p.misses = 0
			}
			e := i / 2 % 4 * 2
			p.step(first+i%2, []int{e, e + 1})
		}
		if p.misses != 0 {
			t.Errorf("%d misses in layers %d and %d", p.misses, first, first+1)
		}
	}
}

type wildPolicy struct{ Policy }

func (wildPolicy) Victim(func(ExpertKey) bool) (ExpertKey, bool) {
	return ExpertKey{rand.N(4) - 1, rand.N(8) - 1}, rand.N(2) == 0
}

func TestAPolicyThatErrsCannotSpoilAByte(t *testing.T) {
	m, dev := newExpertFile(t, 6, smallExpert, largeExpert), lateDiscrete(t)
	_, cache := openCache(t, dev, m.slots(4), m.layers(), m.tiers()["second-cache"], WithPolicy(func() Policy { return wildPolicy{LRU()} }))
	succeed(t, newCacheUser(t, dev, m, cache).wander(t.Context(), 1, 100))
}

// carelessPolicy asks about experts that are not held, and reorders what it is shown.
type carelessPolicy struct{ Policy }

func (p carelessPolicy) Step(layer int, experts []int) {
	slices.Reverse(experts)
	p.Policy.Step(layer, experts)
}

func (carelessPolicy) Victim(allowed func(ExpertKey) bool) (ExpertKey, bool) {
	for e := 0; ; e++ {
		if k := (ExpertKey{0, e}); e == 3 || allowed(k) {
			return k, allowed(k)
		}
	}
}

func TestACarelessPolicyCannotServeAStaleExpert(t *testing.T) {
	m, dev := newExpertFile(t, 4, smallExpert), lateDiscrete(t)
	_, cache := openCache(t, dev, m.slots(2), m.versionedLayers(), WithPolicy(func() Policy { return carelessPolicy{LRU()} }))
	u := newCacheUser(t, dev, m, cache)
	m.versions[0][2].Add(1)
	succeed(t, u.step(t.Context(), 0, false, 1, 2))
	m.versions[0][1].Add(1)
	succeed(t, u.step(t.Context(), 0, false, 1))
	succeed(t, u.sweep(t.Context()))
}

// panickyPolicy panics in whichever call brings left to zero.
type panickyPolicy struct {
	Policy
	left *int
}

func (p panickyPolicy) next() Policy {
	if *p.left--; *p.left == 0 {
		panic("out of ideas")
	}
	return p.Policy
}

func (p panickyPolicy) Start(experts []int)           { p.next().Start(experts) }
func (p panickyPolicy) Step(layer int, experts []int) { p.next().Step(layer, experts) }
func (p panickyPolicy) Add(k ExpertKey)               { p.next().Add(k) }
func (p panickyPolicy) Remove(k ExpertKey)            { p.next().Remove(k) }

func (p panickyPolicy) Victim(allowed func(ExpertKey) bool) (ExpertKey, bool) {
	return p.next().Victim(allowed)
}

func TestAPolicyThatPanicsIsAnErrorAndTheArenaCanBeFreed(t *testing.T) {
	m, dev := newExpertFile(t, 6, smallExpert), lateDiscrete(t)
	for call := 1; call <= 40; call++ {
		left := call
		newPolicy := func() Policy { return panickyPolicy{panickyPolicy{LRU(), &left}.next(), &left} }
		arena, cache := openCache(t, dev, m.slots(2), m.layers(), WithHostTier(m.slots(3)), WithPolicy(newPolicy))
		u := newCacheUser(t, dev, m, cache)
		if err := u.wander(t.Context(), 1, 100); err == nil || !strings.Contains(err.Error(), "policy panicked: out of ideas") {
			t.Fatalf("call %d: %v", call, err)
		}
		succeed(t, u.verify())
		succeed(t, arena.Free())
	}
}
