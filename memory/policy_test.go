package memory

import (
	"math/rand/v2"
	"slices"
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
