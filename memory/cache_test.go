package memory

import (
	"context"
	"encoding/json"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/pkg/errors"
	"pgregory.net/rapid"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/device/host"
)

func TestEveryTierAndBudgetServesTheRightBytes(t *testing.T) {
	m := newExpertFile(t, 16, smallExpert, largeExpert, smallExpert)
	m.eachTier(t, func(t *testing.T, dev device.Device, tier ArenaOption) {
		for _, slots := range []int{0, 2, 12, 33, 48} {
			arena, cache := openCache(t, dev, m.slots(slots), m.layers(), tier)
			if slots%4 == 0 {
				succeed(t, cache.Fill(t.Context(), nil))
			}
			succeed(t, newCacheUser(t, dev, m, cache).wander(t.Context(), uint64(slots), 30))
			succeed(t, arena.Free())
		}
	})
}

func TestAChangedExpertIsNeverServedStale(t *testing.T) {
	m := newExpertFile(t, 6, smallExpert, largeExpert)
	m.eachTier(t, func(t *testing.T, dev device.Device, tier ArenaOption) {
		for _, slots := range []int{3, 12} {
			_, cache := openCache(t, dev, m.slots(slots), m.versionedLayers(), tier)
			u, random := newCacheUser(t, dev, m, cache), rand.New(rand.NewPCG(1, 2))
			for round := range uint64(20) {
				succeed(t, u.wander(t.Context(), round, 2))
				for range 4 {
					m.versions[random.IntN(2)][random.IntN(6)].Add(1)
				}
			}
		}
	})
}

func TestALeaseKeepsTheVersionItWasGiven(t *testing.T) {
	m, dev := newExpertFile(t, 2, smallExpert), lateDiscrete(t)
	_, cache := openCache(t, dev, m.slots(2), m.versionedLayers())
	u := newCacheUser(t, dev, m, cache)
	old, err := cache.Acquire(t.Context(), Request{Experts: []int{0}})
	succeed(t, err)
	succeed(t, old.Await(t.Context(), u.stream))
	m.versions[0][0].Store(1)
	succeed(t, u.step(t.Context(), 0, false, 0, 1))
	m.versions[0][0].Store(0)
	succeed(t, u.read(0, old.Misses()))
	succeed(t, old.Release(u.stream))
	succeed(t, u.verify())
}

// The model is a list of experts from the least to the most recently used.
func TestTheCacheWithLRUAgreesWithAList(t *testing.T) {
	const layers, experts = 3, 6
	m := newExpertFile(t, experts, smallExpert, smallExpert, smallExpert)
	rapid.Check(t, func(rt *rapid.T) {
		tb := &scopedTB{TB: t, fatal: rt.Fatal}
		defer tb.end()
		dev, slots := lateDiscrete(tb), rapid.IntRange(3, layers*experts-1).Draw(rt, "slots")
		tier := m.tiers()[rapid.SampledFrom([]string{"ring", "pinned-file", "second-cache"}).Draw(rt, "tier")]
		_, cache := openCache(tb, dev, m.slots(slots), m.layers(), tier, WithPolicy(LRU))
		u := newCacheUser(tb, dev, m, cache)
		var list []ExpertKey
		var uses, loads, evictions int
		rt.Repeat(map[string]func(*rapid.T){"step": func(rt *rapid.T) {
			layer := rapid.IntRange(0, layers-1).Draw(rt, "layer")
			chosen := rapid.SliceOfNDistinct(rapid.IntRange(0, experts-1), 1, 3, rapid.ID).Draw(rt, "experts")
			var absent []ExpertKey
			for _, e := range chosen {
				if i := slices.Index(list, ExpertKey{layer, e}); i >= 0 {
					list = append(slices.Delete(list, i, i+1), ExpertKey{layer, e})
				} else {
					absent = append(absent, ExpertKey{layer, e})
				}
			}
			list = append(list, absent...)
			over := max(len(list)-slots, 0)
			list, uses, loads, evictions = list[over:], uses+len(chosen), loads+len(absent), evictions+over

			succeed(tb, u.step(t.Context(), layer, false, chosen...))
			s, held := cache.Stats(), heldKeys(cache)
			if s.Hits+s.Misses != uses || s.Misses-s.Shared != loads || s.Evictions != evictions ||
				s.BytesLoaded != loads*8041 || s.Host.Hits+s.Source.Hits != loads {
				rt.Fatalf("%+v after %d uses, %d loads and %d evictions", s, uses, loads, evictions)
			}
			if len(held) != len(list) || slices.ContainsFunc(held, func(k ExpertKey) bool { return !slices.Contains(list, k) }) {
				rt.Fatalf("holds %v, want %v", held, list)
			}
		}})
		succeed(tb, u.verify())
	})
}

// scopedTB runs cleanups at the end of one round of a test, and can fail a property.
type scopedTB struct {
	testing.TB
	fatal    func(...any)
	cleanups []func()
}

func (s *scopedTB) Cleanup(f func())  { s.cleanups = append(s.cleanups, f) }
func (s *scopedTB) Fatal(args ...any) { s.Helper(); s.fatal(args...) }

func (s *scopedTB) end() {
	for _, f := range slices.Backward(s.cleanups) {
		f()
	}
}

func TestFillSpreadsEvenlyAndCountsAsNothing(t *testing.T) {
	m := newExpertFile(t, 32, smallExpert, largeExpert, smallExpert, smallExpert)
	m.eachTier(t, func(t *testing.T, dev device.Device, tier ArenaOption) {
		arena, cache := openCache(t, dev, m.slots(40), m.layers(), tier)
		var done, total int
		succeed(t, cache.Fill(t.Context(), func(d, all int) {
			if d < done || d > all || total != 0 && all != total {
				t.Errorf("progress went from %d of %d to %d of %d", done, total, d, all)
			}
			done, total = d, all
		}))
		s := cache.Stats()
		if s.PinnedBytes = 0; done != total || done == 0 || s != (CacheStats{}) {
			t.Errorf("%d of %d bytes done, with %+v", done, total, s)
		}
		u, held, perLayer := newCacheUser(t, dev, m, cache), heldKeys(cache), make([]int, 4)
		for _, k := range held {
			perLayer[k.Layer]++
			succeed(t, u.step(t.Context(), k.Layer, false, k.Expert))
		}
		succeed(t, u.verify())
		if hits := cache.Stats().Hits; hits != arena.Slots() || slices.Max(perLayer)-slices.Min(perLayer) > 1 {
			t.Errorf("%d hits in %d slots, by layer %v", hits, arena.Slots(), perLayer)
		}
	})
}

func TestAModelThatFitsLoadsEachExpertOnce(t *testing.T) {
	m, dev := newExpertFile(t, 8, smallExpert, largeExpert), lateDiscrete(t)
	budget := 8 * (NewSlotLayout(smallExpert...).Size() + NewSlotLayout(largeExpert...).Size())
	arena, cache := openCache(t, dev, budget, m.layers(), WithHostTier(1<<30))
	u := newCacheUser(t, dev, m, cache)
	succeed(t, u.wander(t.Context(), 1, 100))
	succeed(t, u.sweep(t.Context()))
	if s := cache.Stats(); s.Evictions != 0 || s.BytesLoaded != 8*(8041+12041) || s.PinnedBytes != arena.Ring().Bytes() {
		t.Errorf("%+v", s)
	}
}

func TestAPromptMovesEachExpertOnceAndLeavesDecodingWarm(t *testing.T) {
	const layers, experts = 8, 24
	m := newExpertFile(t, experts, slices.Repeat([][]int{{300, 200}}, layers)...)
	for _, policy := range []func() Policy{LongestWait, LRU} {
		for _, ahead := range []bool{false, true} {
			dev := lateDiscrete(t)
			_, cache := openCache(t, dev, m.slots(60), m.layers(), WithHostTier(1<<30), WithPolicy(policy))
			succeed(t, cache.Fill(t.Context(), nil))
			u := newCacheUser(t, dev, m, cache)
			decode := func() (misses int) {
				before := cache.Stats().Misses
				for i := range 3 * layers {
					succeed(t, u.step(t.Context(), i%layers, false, 19, 20, 21, 22, 23))
				}
				succeed(t, u.verify())
				return cache.Stats().Misses - before
			}
			decode()
			before, syncs := cache.Stats(), dev.Calls("Event.Sync")
			for layer := range layers {
				succeed(t, u.step(t.Context(), layer, true, firstExperts(experts)...))
				if ahead {
					cache.Prefetch(layer + 1)
				}
			}
			s := cache.Stats()
			loads, misses := (s.BytesLoaded-before.BytesLoaded)/500, s.Misses-before.Misses
			if loads != misses || loads > layers*experts-50 || (s.Prefetched > 0) != ahead || dev.Calls("Event.Sync") != syncs {
				t.Errorf("a prompt made %d loads for %d misses and %d waits: %+v", loads, misses, dev.Calls("Event.Sync")-syncs, s)
			}
			if misses := decode(); misses != 0 {
				t.Errorf("%d misses after a prompt", misses)
			}
		}
	}
}

func TestAPromptDisplacesOnlyWhatKeepsItsCopiesFromWaiting(t *testing.T) {
	const layers, experts = 8, 16
	m, dev := newExpertFile(t, experts, slices.Repeat([][]int{{256}}, layers)...), lateDiscrete(t)
	_, cache := openCache(t, dev, m.slots(96), m.layers(), WithHostTier(1<<30))
	succeed(t, cache.Fill(t.Context(), nil))
	u, filled := newCacheUser(t, dev, m, cache), heldKeys(cache)
	for layer := range layers {
		succeed(t, u.step(t.Context(), layer, true, 13, 14, 15))
		succeed(t, u.verify()) // as a model waits for the next layer's routing
	}
	held := heldKeys(cache)
	if lost := slices.DeleteFunc(filled, func(k ExpertKey) bool { return slices.Contains(held, k) }); len(lost) != 3 {
		t.Errorf("displaced %v", lost)
	}
}

func TestAWaveOfAPromptLeavesTheLastWavesSlotsAlone(t *testing.T) {
	m, dev := newExpertFile(t, 96, []int{256}, []int{256}), lateDiscrete(t)
	_, cache := openCache(t, dev, m.slots(48), m.layers(), WithHostTier(1<<30))
	succeed(t, cache.Fill(t.Context(), nil))
	cache.Prefetch(1)
	var last []Placed
	for wave, experts := range slices.Collect(slices.Chunk(firstExperts(96)[24:], 4)) {
		if wave == 0 {
			experts = firstExperts(96)[24:] // more than the prefetch brought
		}
		lease, err := cache.Acquire(t.Context(), Request{Layer: 1, Experts: experts, Bulk: true, Wave: wave})
		succeed(t, err)
		succeed(t, lease.Release(nil))
		placed := slices.Concat(lease.Hits(), lease.Misses())
		for _, p := range placed {
			if len(placed) != 4 || slices.ContainsFunc(last, func(q Placed) bool { return q.Addr == p.Addr }) {
				t.Fatalf("wave %d has %v after %v", wave, placed, last)
			}
		}
		last = placed
	}
}

func TestThePromptsSlotsServeDecodingAfterwards(t *testing.T) {
	m, dev := newExpertFile(t, 48, []int{256}), devicetest.Watch(t, host.New())
	_, cache := openCache(t, dev, m.slots(24), m.layers())
	u := newCacheUser(t, dev, m, cache)
	succeed(t, u.step(t.Context(), 0, true, firstExperts(48)...))
	succeed(t, u.step(t.Context(), 0, false, firstExperts(24)...))
	before := cache.Stats().Hits
	succeed(t, u.step(t.Context(), 0, false, firstExperts(24)...))
	if hits := cache.Stats().Hits - before; hits != 24 {
		t.Errorf("%d hits in 24 slots", hits)
	}
}

func TestAStepMakesFewDeviceCalls(t *testing.T) {
	m, dev := newExpertFile(t, 64, []int{100, 100, 100}), devicetest.Watch(t, devicetest.Discrete(host.New()))
	_, cache := openCache(t, dev, m.slots(32), m.layers(), WithHostTier(1<<30), WithPolicy(LRU))
	s := newCacheUser(t, dev, m, cache).stream
	step := func(experts ...int) (calls int) {
		before := dev.Calls()
		lease, err := cache.Acquire(t.Context(), Request{Experts: experts})
		succeed(t, err)
		succeed(t, lease.Await(t.Context(), s))
		succeed(t, lease.Release(s))
		calls = dev.Calls() - before
		succeed(t, s.Sync())
		return calls
	}
	for i := range 256 {
		step(i % 64)
	}
	misses := 0
	for i := range 64 {
		misses += step(i)
	}
	// A miss is three copies, a record, a wait and the release's record, and now and then a query.
	if step(63); misses > 64*6+4 || step(60, 61, 62, 63) != 1 {
		t.Errorf("%d calls for 64 misses, and %d for a step of hits", misses, step(60, 61, 62, 63))
	}
}

func TestStreamsThatComeAndGoAreForgotten(t *testing.T) {
	m, dev := newExpertFile(t, 4, smallExpert), lateDiscrete(t)
	_, cache := openCache(t, dev, m.slots(2), m.layers())
	for i := range 5 * idleUsers {
		tb := &scopedTB{TB: t, fatal: t.Fatal}
		u := newCacheUser(tb, dev, m, cache)
		succeed(t, u.step(t.Context(), 0, false, i%4))
		succeed(t, u.verify())
		tb.end()
	}
	if events := dev.Live().Events; events > clockEvents+idleUsers {
		t.Errorf("%d events are held", events)
	}
}

func TestABadRequestIsRefusedByName(t *testing.T) {
	m := newExpertFile(t, 4, smallExpert)
	arena, cache := openCache(t, lateDiscrete(t), 0, append(m.layers(), Layer{}))
	for want, r := range map[string]Request{
		"no layer 2":       {Layer: 2, Experts: []int{0}},
		"no layer -1":      {Layer: -1, Experts: []int{0}},
		"names no expert":  {},
		"no expert 4":      {Experts: []int{0, 4}},
		"no expert -1":     {Experts: []int{-1}},
		"the 0 of layer 1": {Layer: 1, Experts: []int{0}},
		"expert 3 twice":   {Experts: []int{3, 1, 3}},
	} {
		if _, err := cache.Acquire(t.Context(), r); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
		cache.Prefetch(r.Layer)
	}
	lease, err := cache.Acquire(t.Context(), Request{Experts: []int{0}})
	succeed(t, err)
	succeed(t, lease.Release(nil))
	succeed(t, arena.Free())
	_, err = cache.Acquire(t.Context(), Request{Experts: []int{0}})
	for i, err := range []error{err, lease.Release(nil), lease.Await(context.Background(), nil), cache.Fill(t.Context(), nil)} {
		if !errors.Is(err, device.ErrClosed) {
			t.Errorf("late call %d: %v", i, err)
		}
	}
}

func TestStatsSurviveJSON(t *testing.T) {
	want := CacheStats{Hits: 1, Misses: 2, BytesLoaded: 3, Host: TierStats{Evictions: 4}, Stalled: 5}
	text, err := json.Marshal(want)
	succeed(t, err)
	var got CacheStats
	succeed(t, json.Unmarshal(text, &got))
	if got != want || !strings.Contains(string(text), `"bytes_loaded":3`) {
		t.Errorf("%s", text)
	}
}
