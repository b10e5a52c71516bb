package memory

import (
	"cmp"
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/device/host"
)

// A claimUser decodes under claims. It plays the kernels' part with copies, from its own copy of the
// table, which it renews only when a claim is stale.
type claimUser struct {
	*cacheUser
	table map[ExpertKey]device.Ptr // shared by all the users of a cache, and guarded by the claim
}

// decode runs every layer on its experts, and reports whether it got a claim.
func (u claimUser) decode(ctx context.Context, routing ...[]int) (claimed bool, err error) {
	cl, err := u.cache.Claim(ctx, u.stream)
	if cl == nil {
		return false, err
	}
	defer func() { cl.Release(err == nil) }()
	for layer := range u.model.sizes {
		for e := range u.model.experts {
			if k := (ExpertKey{layer, e}); cl.Stale() {
				u.table[k] = cl.Slot(k)
			} else if u.table[k] != cl.Slot(k) {
				return true, errors.Wrapf(errWrongBytes, "%+v has moved, and the claim is not stale", k)
			}
		}
	}
	var named []Victim
	for layer := 0; layer < len(routing) && err == nil; layer++ {
		class, _ := cl.Class(layer)
		victims := cl.Victims(nil, class, len(routing[layer]))
		named = append(named, victims...)
		err = u.runLayer(cl, layer, routing[layer], victims)
	}
	if err = cmp.Or(err, u.verify()); err != nil {
		_ = u.stream.Sync() // the first failure is the one to report
		cl.Forget(named)
	}
	return true, err
}

func (u claimUser) runLayer(cl *Claim, layer int, experts []int, victims []Victim) error {
	victims = slices.DeleteFunc(slices.Clone(victims), func(v Victim) bool {
		return !v.Empty && v.Owner.Layer == layer && slices.Contains(experts, v.Owner.Expert)
	})
	var fetched []ExpertKey
	for _, e := range experts {
		k := ExpertKey{layer, e}
		if u.table[k] == 0 {
			if err := u.fetch(cl, k, victims[len(fetched)]); err != nil {
				return err
			}
			fetched = append(fetched, k)
		}
		if err := u.read(layer, []Placed{{e, u.table[k]}}); err != nil {
			return err
		}
	}
	cl.Use(layer, experts, 0)
	for i, k := range fetched {
		cl.Admit(k, victims[i])
	}
	return nil
}

func (u claimUser) fetch(cl *Claim, k ExpertKey, v Victim) error {
	if !v.Empty {
		u.table[v.Owner] = 0
	}
	u.table[k] = v.Addr
	for part := range u.model.sizes[k.Layer] {
		to := v.Addr.Add(u.cache.layers[k.Layer].Slot.Offset(part))
		for _, piece := range cl.Pinned(k, part) {
			if err := u.stream.Copy(to, piece.Ptr, len(piece.Bytes)); err != nil {
				return err
			}
			to = to.Add(len(piece.Bytes))
		}
	}
	return nil
}

// alternate takes turns at random between claims and leases, whose kernels it leaves queued.
func (u claimUser) alternate(ctx context.Context, leases *cacheUser, seed uint64, steps int) error {
	random := rand.New(rand.NewPCG(seed, 0))
	route := func() []int { return random.Perm(u.model.experts)[:2] }
	for range steps {
		claimed, err := u.decode(ctx, route(), route())
		if layer := random.IntN(4); err == nil && !claimed {
			err = errors.New("there was no claim, though every expert is pinned")
		} else if err == nil && layer < 2 {
			err = leases.step(ctx, layer, random.IntN(2) == 0, route()...)
			u.cache.Prefetch(1 - layer)
		}
		if err != nil {
			return err
		}
	}
	return leases.verify()
}

var wholeTier = WithHostTier(1 << 30)

// skipUnlessPinned skips a test on a system that cannot pin files.
func skipUnlessPinned(t testing.TB, c *ExpertCache) {
	t.Helper()
	if succeed(t, c.pinHostTier(t.Context(), nil)); !slices.ContainsFunc(c.host.pieces, func(p *pinnedPiece) bool { return p.file != nil }) {
		t.Skip("files are not pinned here")
	}
}

// openClaimable returns a user of an arena of so many slots, over two layers of six pinned experts.
func openClaimable(t *testing.T, slots int, opts ...ArenaOption) claimUser {
	m, dev := newExpertFile(t, 6, smallExpert, smallExpert), lateDiscrete(t)
	_, cache := openCache(t, dev, m.slots(slots), m.layers(), append(opts, wholeTier)...)
	skipUnlessPinned(t, cache)
	return claimUser{newCacheUser(t, dev, m, cache), map[ExpertKey]device.Ptr{}}
}

func (u claimUser) mustClaim(t *testing.T) *Claim {
	t.Helper()
	cl, err := u.cache.Claim(t.Context(), u.stream)
	if succeed(t, err); cl == nil {
		t.Fatal("there is no claim")
	}
	return cl
}

func (u claimUser) mustDecode(t *testing.T, routing ...[]int) {
	t.Helper()
	if claimed, err := u.decode(t.Context(), routing...); !claimed || err != nil {
		t.Fatalf("claimed: %t, with error %v", claimed, err)
	}
}

func TestClaimsAndLeasesFromManyGoroutinesSeeTheRightBytes(t *testing.T) {
	m := newExpertFile(t, 8, smallExpert, largeExpert)
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		for name, policy := range map[string]func() Policy{"LongestWait": LongestWait, "LRU": LRU} {
			t.Run(name, func(t *testing.T) {
				_, cache := openCache(t, dev, m.slots(6), m.layers(), wholeTier, WithPolicy(policy))
				skipUnlessPinned(t, cache)
				table := map[ExpertKey]device.Ptr{}
				var wg sync.WaitGroup
				for seed := range uint64(3) {
					u, leases := claimUser{newCacheUser(t, dev, m, cache), table}, newCacheUser(t, dev, m, cache)
					wg.Go(func() {
						if err := u.alternate(t.Context(), leases, seed, 30); err != nil {
							t.Error(err)
						}
					})
				}
				wg.Wait()
				succeed(t, newCacheUser(t, dev, m, cache).sweep(t.Context()))
			})
		}
	})
}

func TestEachDeviceCallOfAClaimCanFail(t *testing.T) {
	m := newExpertFile(t, 5, smallExpert, largeExpert)
	openClaimable(t, 4) // which may skip the test
	for n, more := 0, true; more; n++ {
		func() {
			tb := &scopedTB{TB: t, fatal: func(args ...any) { t.Helper(); t.Fatal("round", n, args) }}
			defer tb.end()
			dev := devicetest.Watch(tb, devicetest.Delay(devicetest.Discrete(host.New()), uint64(n)))
			_, cache := openCache(tb, dev, m.slots(4), m.layers(), wholeTier)
			u, leases := claimUser{newCacheUser(tb, dev, m, cache), map[ExpertKey]device.Ptr{}}, newCacheUser(tb, dev, m, cache)
			succeed(tb, cache.Fill(t.Context(), nil))
			dev.FailAt(n)
			wantOnly(tb, u.alternate(t.Context(), leases, 1, 4), devicetest.ErrInjected)
			more = dev.Fired()
			dev.FailAt(-1)
			succeed(tb, u.alternate(t.Context(), leases, 2, 1))
			succeed(tb, leases.sweep(t.Context()))
		}()
	}
}

func TestAClaimNeedsEveryExpertPinnedOrResident(t *testing.T) {
	m := newExpertFile(t, 6, smallExpert, largeExpert)
	openClaimable(t, 4) // which may skip the test
	for name, c := range map[string]struct {
		slots, pinLimit         int
		tier                    ArenaOption
		layers                  []Layer
		fill, claimed, resident bool
	}{
		"pinned":                {4, -1, wholeTier, m.layers(), true, true, false},
		"resident":              {12, -1, WithHostTier(0), m.layers(), true, true, true},
		"roomy and empty":       {12, -1, wholeTier, m.layers(), false, false, false},
		"through the ring":      {4, -1, WithHostTier(0), m.layers(), true, false, false},
		"in a second cache":     {4, -1, m.tiers()["second-cache"], m.layers(), true, false, false},
		"partly pinned":         {4, 100 << 10, wholeTier, m.layers(), true, false, false},
		"converted":             {4, -1, wholeTier, m.convertedLayers(), true, true, false},
		"partly converted":      {4, 100 << 10, wholeTier, m.convertedLayers(), true, false, false},
		"changing":              {4, -1, wholeTier, m.versionedLayers(), true, false, false},
		"changing and resident": {12, -1, wholeTier, m.versionedLayers(), true, false, false},
	} {
		t.Run(name, func(t *testing.T) {
			dev := lateDiscrete(t)
			u := newCacheUser(t, dev, m, nil)
			if c.pinLimit >= 0 {
				dev.LimitPinned(dev.Live().PinnedBytes + c.pinLimit)
			}
			quiet, _ := logLines()
			_, u.cache = openCache(t, dev, m.slots(c.slots), c.layers, c.tier, quiet)
			if c.fill {
				succeed(t, u.cache.Fill(t.Context(), nil))
			}
			cl, err := u.cache.Claim(t.Context(), u.stream)
			if succeed(t, err); (cl != nil) != c.claimed {
				t.Errorf("claimed: %t", cl != nil)
			}
			if cl != nil {
				if cl.Resident() != c.resident {
					t.Errorf("resident: %t", cl.Resident())
				}
				cl.Release(true)
			}
			succeed(t, u.sweep(t.Context()))
		})
	}
}

func TestThereIsNoClaimWhileAnExpertIsBeingRead(t *testing.T) {
	m, dev, read := newExpertFile(t, 1, smallExpert), lateDiscrete(t), make(chan struct{})
	_, cache := openCache(t, dev, m.slots(1), m.layers(), WithHostTier(0))
	u := claimUser{newCacheUser(t, dev, m, cache), map[ExpertKey]device.Ptr{}}
	m.hook(func(ExpertKey, []byte) error { <-read; return nil })
	lease, err := cache.Acquire(t.Context(), Request{Experts: []int{0}})
	succeed(t, err)
	succeed(t, lease.Release(nil))
	claimed, err := u.decode(t.Context(), []int{0})
	if close(read); claimed || err != nil {
		t.Fatalf("claimed: %t, with error %v", claimed, err)
	}
	succeed(t, u.sweep(t.Context()))
	u.mustDecode(t, []int{0})
}

func TestAClaimIsStaleAfterAnythingButAWholeClaim(t *testing.T) {
	u := openClaimable(t, 8)
	for _, c := range []struct {
		after string
		do    func()
		stale bool
	}{
		{"the start", func() {}, true},
		{"a whole claim", func() { u.mustClaim(t).Release(true) }, false},
		{"a failed claim", func() { u.mustClaim(t).Release(false) }, true},
		{"a lease", func() { succeed(t, u.step(t.Context(), 0, false, 5)) }, true},
		{"a prefetch", func() { u.cache.Prefetch(1) }, true},
		{"a fill", func() { u.forgetAll(t); succeed(t, u.cache.Fill(t.Context(), nil)) }, true},
		{"counting", func() { u.cache.CountHits(1) }, false},
	} {
		c.do()
		cl := u.mustClaim(t)
		if cl.Stale() != c.stale {
			t.Errorf("after %s, stale: %t", c.after, cl.Stale())
		}
		succeed(t, u.stream.Sync())
		cl.Release(true)
	}
}

func (u claimUser) forgetAll(t *testing.T) {
	cl := u.mustClaim(t)
	defer cl.Release(true)
	class, slots := cl.Class(0)
	victims := cl.Victims(nil, class, slots)
	cl.Forget(victims)
	cl.Forget(victims)
	if held, empty := heldKeys(u.cache), len(u.cache.table.classes[class].empty); len(held) > 0 || empty != slots {
		t.Errorf("with all %d slots forgotten, %d are empty and the rest hold %v", slots, empty, held)
	}
}

func TestVictimsAreTheEmptySlotsAndThenThePolicysChoices(t *testing.T) {
	for name, policy := range map[string]func() Policy{"LongestWait": LongestWait, "LRU": LRU} {
		t.Run(name, func(t *testing.T) {
			u := openClaimable(t, 5, WithPolicy(policy))
			for _, experts := range [][]int{{3}, {1}, {1, 4}, {4}, {4}} {
				u.mustDecode(t, experts)
			}
			cl := u.mustClaim(t)
			defer cl.Release(true)
			want := []int{-1, -1, 3, 1, 4}
			for n := range len(want) + 2 {
				var owners []int
				addrs := map[device.Ptr]bool{}
				for _, v := range cl.Victims(make([]Victim, 1), 0, n)[1:] {
					if addrs[v.Addr] = true; v.Empty {
						owners = append(owners, -1)
					} else if owners = append(owners, v.Owner.Expert); cl.Slot(v.Owner) != v.Addr {
						t.Errorf("%+v is not in its owner's slot", v)
					}
				}
				if !slices.Equal(owners, want[:min(n, len(want))]) || len(addrs) != len(owners) {
					t.Errorf("%d victims are %d slots that hold %v, want the first of %v", n, len(addrs), owners, want)
				}
			}
		})
	}
}

func TestAVictimCanBeTakenTwiceInAStep(t *testing.T) {
	u := openClaimable(t, 1)
	cl := u.mustClaim(t)
	defer cl.Release(true)
	v, first, second := cl.Victims(nil, 0, 1)[0], ExpertKey{0, 2}, ExpertKey{1, 3}
	cl.Admit(first, v)
	cl.Admit(second, v)
	if cl.Slot(first) != 0 || cl.Slot(second) != v.Addr || u.cache.Stats().Evictions != 1 {
		t.Errorf("the experts are at %#x and %#x, with %+v", cl.Slot(first), cl.Slot(second), u.cache.Stats())
	}
}

func TestAClaimCountsAsLeasesDo(t *testing.T) {
	routings := [][][]int{{{0, 1}, {0, 5}}, {{1, 2}, {5, 4}}, {{3, 1}, {0, 4}}}
	claims, leases := openClaimable(t, 8, WithPolicy(LRU)), openClaimable(t, 8, WithPolicy(LRU))
	for _, u := range []claimUser{claims, leases} {
		u.cache.Prefetch(1)
	}
	for _, routing := range routings {
		claims.mustDecode(t, routing...)
		for layer, experts := range routing {
			succeed(t, leases.step(t.Context(), layer, false, experts...))
		}
		succeed(t, leases.verify())
	}
	got, want := claims.cache.Stats(), leases.cache.Stats()
	if got.Stalled = want.Stalled; got != want || want.Hits == 0 || want.Shared == 0 || want.Evictions == 0 {
		t.Errorf("claims count\n%+v, and leases\n%+v", got, want)
	}

	cl := claims.mustClaim(t)
	cl.Use(0, []int{3, 5}, 1)
	cl.Release(true)
	claims.cache.CountHits(10)
	want.Hits, want.Misses, want.Diverted = want.Hits+11, want.Misses+1, 1
	if got := claims.cache.Stats(); got.Hits != want.Hits || got.Misses != want.Misses || got.Diverted != 1 || got.BytesLoaded != want.BytesLoaded {
		t.Errorf("with a miss left to the CPU, claims count\n%+v, want\n%+v", got, want)
	}
}

func TestAClaimAndALeaseWaitForEachOther(t *testing.T) {
	u := openClaimable(t, 4)
	briefly := func() context.Context {
		ctx, cancel := context.WithTimeout(t.Context(), 5*time.Millisecond)
		t.Cleanup(cancel)
		return ctx
	}
	wantWait := func(who string, err error) {
		t.Helper()
		if !errors.Is(err, context.DeadlineExceeded) {
			t.Fatalf("%s did not wait: %v", who, err)
		}
	}
	lease, err := u.cache.Acquire(t.Context(), Request{Experts: []int{0}})
	succeed(t, err)
	_, err = u.decode(briefly())
	succeed(t, lease.Release(nil))
	wantWait("a claim", err)

	cl := u.mustClaim(t)
	_, second := u.decode(briefly())
	leasing, filling := u.step(briefly(), 0, false, 0), u.cache.Fill(briefly(), nil)
	u.cache.Prefetch(1)
	held := heldKeys(u.cache)
	cl.Release(false)
	wantWait("a second claim", second)
	wantWait("a lease", leasing)
	wantWait("a fill", filling)
	if len(held) != 1 {
		t.Errorf("under a claim the cache came to hold %v", held)
	}
	u.mustDecode(t, []int{0, 1})
}

func TestFreeingAnArenaWaitsForItsClaimAndRefusesTheNext(t *testing.T) {
	m, dev := newExpertFile(t, 2, smallExpert), lateDiscrete(t)
	arena, cache := openCache(t, dev, m.slots(2), m.layers(), WithHostTier(0))
	succeed(t, cache.Fill(t.Context(), nil))
	u := claimUser{cacheUser: newCacheUser(t, dev, m, cache)}
	cl, freed := u.mustClaim(t), make(chan error, 1)
	go func() { freed <- arena.Free() }()
	time.Sleep(10 * time.Millisecond)
	err := cmp.Or(u.read(0, []Placed{{1, cl.Slot(ExpertKey{0, 1})}}), u.verify())
	cl.Release(true)
	succeed(t, cmp.Or(err, <-freed))
	if cl, err := cache.Claim(t.Context(), u.stream); cl != nil || !errors.Is(err, device.ErrClosed) {
		t.Errorf("a freed arena gives claim %v and error %v", cl, err)
	}
}
