package memory

import (
	"context"
	"io"
	"os"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/device/host"
	"github.com/sluice/sluice/internal/sys/mmap"
	"github.com/sluice/sluice/internal/testing/needs"
)

// eachFaultyTier runs rounds of a test on every tier, until one returns false. Each round has a new
// device, which must end with nothing leaked.
func eachFaultyTier(t *testing.T, m *expertFile, round func(t testing.TB, dev *devicetest.Faulty, tier ArenaOption, n int) bool) {
	tiers := m.tiers()
	tiers["integrated"] = tiers["ring"]
	delete(tiers, "direct")
	for name, tier := range tiers {
		t.Run(name, func(t *testing.T) {
			for n, more := 0, true; more; n++ {
				func() {
					tb := &scopedTB{TB: t, fatal: func(args ...any) { t.Helper(); t.Fatal("round", n, args) }}
					defer tb.end()
					var dev device.Device = host.New()
					if name != "integrated" {
						dev = devicetest.Discrete(dev)
					}
					more = round(tb, devicetest.Watch(tb, devicetest.Delay(dev, uint64(n))), tier, n)
				}()
			}
		})
	}
}

// wantOnly fails the test unless err is nil or has the given cause.
func wantOnly(t testing.TB, err, cause error) {
	t.Helper()
	if err != nil && !errors.Is(err, cause) {
		t.Fatal(err)
	}
}

func TestEachDeviceCallCanFail(t *testing.T) {
	m := newExpertFile(t, 5, smallExpert, largeExpert)
	for name, poisons := range map[string]bool{"once": false, "for-good": true} {
		t.Run(name, func(t *testing.T) {
			eachFaultyTier(t, m, func(t testing.TB, dev *devicetest.Faulty, tier ArenaOption, n int) bool {
				u, cause := newCacheUser(t, dev, m, nil), devicetest.ErrInjected
				if dev.FailAt(n); poisons {
					dev.PoisonAt(n)
					cause = device.ErrContextPoisoned
				}
				arena, cache, err := NewDeviceArena(dev, m.slots(4), m.layers(), 2, miniature, tier)
				if wantOnly(t, err, cause); err != nil {
					return true
				}
				u.cache = cache
				wantOnly(t, cache.Fill(t.Context(), nil), cause)
				wantOnly(t, u.wander(t.Context(), 3, 6), cause)
				if dev.Fired() && !poisons {
					succeed(t, u.sweep(t.Context()))
				}
				wantOnly(t, arena.Free(), cause)
				defer dev.FailAt(-1)
				return dev.Fired()
			})
		})
	}
}

func TestEachReadCanFailOrPanicAfterScribbling(t *testing.T) {
	m := newExpertFile(t, 5, smallExpert, largeExpert)
	eachFaultyTier(t, m, func(t testing.TB, dev *devicetest.Faulty, tier ArenaOption, n int) bool {
		var reads atomic.Int64
		m.hook(func(_ ExpertKey, dst []byte) error {
			if reads.Add(1) != int64(n+1) {
				return nil
			}
			if clear(dst); n%2 == 1 {
				panic("short read")
			}
			return errors.New("short read")
		})
		arena, cache := openCache(t, dev, m.slots(4), m.layers(), tier)
		u := newCacheUser(t, dev, m, cache)
		failures := 0
		for _, err := range []error{cache.Fill(t.Context(), nil), u.wander(t.Context(), 3, 6)} {
			if err != nil && !strings.Contains(err.Error(), "short read") {
				t.Fatal(err)
			} else if err != nil {
				failures++
			}
		}
		cache.busy.Wait() // for prefetches, so that the sweep meets no fault
		fired := reads.Swap(1<<40) > int64(n)
		succeed(t, u.sweep(t.Context()))
		succeed(t, arena.Free())
		if failures > 1 {
			t.Fatal("one bad read failed two calls")
		}
		return fired
	})
}

func TestPanicsInALayersCallbacksAreErrors(t *testing.T) {
	m := newExpertFile(t, 4, smallExpert)
	for name, spoil := range map[string]func(*Layer){
		"Version": func(l *Layer) { l.Version = func(int) uint64 { panic("Version") } },
		"Extent":  func(l *Layer) { l.Extent = func(int, int) (*os.File, int64) { panic("Extent") } },
	} {
		for _, tier := range []ArenaOption{WithHostTier(1 << 30), WithDirectIO()} {
			layers := m.layers()
			spoil(&layers[0])
			_, cache := openCache(t, lateDiscrete(t), 0, layers, tier)
			cache.Prefetch(0)
			u := cacheUser{cache: cache}
			if err := u.miss(t.Context(), 1); err == nil || !strings.Contains(err.Error(), "panicked: "+name) {
				t.Errorf("%s: %v", name, err)
			}
		}
	}
}

// miss loads an expert of layer 0, and runs nothing on it.
func (u *cacheUser) miss(ctx context.Context, expert int) error {
	lease, err := u.cache.Acquire(ctx, Request{Experts: []int{expert}})
	if err != nil {
		return err
	}
	defer func() { _ = lease.Release(nil) }()
	return lease.land(ctx)
}

func TestRefusedPinningFallsBackAndSaysSoOnce(t *testing.T) {
	m := newExpertFile(t, 16, smallExpert, largeExpert)
	for _, tier := range []string{"pinned-file", "second-cache"} {
		for _, limit := range []int{512, 5000, 20_000, 30_000, 110_000} {
			dev := lateDiscrete(t)
			u := newCacheUser(t, dev, m, nil)
			dev.LimitPinned(dev.Live().PinnedBytes + limit)
			logger, logged := logLines()
			_, u.cache = openCache(t, dev, m.slots(4), m.layers(), m.tiers()[tier], logger)
			succeed(t, u.wander(t.Context(), 1, 4))
			succeed(t, u.sweep(t.Context()))
			s := u.cache.Stats()
			if logged() != 1 || s.Source.Bytes == 0 || s.PinnedBytes > limit || s.PinnedBytes != dev.Live().PinnedBytes-len(u.out.Bytes) {
				t.Errorf("%s within %d bytes: %d lines logged, %+v", tier, limit, logged(), s)
			}
			if limit > 100_000 && (s.PinnedBytes <= u.cache.ring.Bytes() || s.PinnedBytes > limit-32<<10+m.slots(1)) {
				t.Errorf("%s keeps %d bytes of %d, where it should keep some and leave a piece", tier, s.PinnedBytes, limit)
			}
		}
	}
}

func TestAnArenaWithNoRoomSaysHowMuchItWanted(t *testing.T) {
	m := newExpertFile(t, 4, []int{1024})
	for want, limit := range map[string]func(*devicetest.Faulty, int){
		"2 slots in 2048 bytes": (*devicetest.Faulty).LimitMemory,
		"ring of 512 bytes":     (*devicetest.Faulty).LimitPinned,
	} {
		dev := devicetest.Watch(t, devicetest.Discrete(host.New()))
		limit(dev, 100)
		_, _, err := NewDeviceArena(dev, 2048, m.layers(), 8)
		if !errors.Is(err, device.ErrOutOfMemory) || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestAFileCutShortIsAnError(t *testing.T) {
	m := newExpertFile(t, 8, smallExpert)
	succeed(t, os.Truncate(m.file.Name(), 20_000))
	m.eachTier(t, func(t *testing.T, dev device.Device, tier ArenaOption) {
		_, cache := openCache(t, dev, m.slots(2), m.layers(), tier)
		if err := cache.Fill(t.Context(), nil); !errors.Is(err, io.EOF) && !errors.Is(err, io.ErrUnexpectedEOF) {
			t.Errorf("got %v", err)
		}
	})
}

func TestASourceThatFaultsOnItsMappingIsAnError(t *testing.T) {
	needs.UnlockedFiles(t)
	m := newExpertFile(t, 8, smallExpert)
	mapping, err := mmap.ReadOnly(m.file, 0, len(m.data))
	succeed(t, err)
	t.Cleanup(func() { succeed(t, mmap.Unmap(mapping)) })
	m.hook(func(_ ExpertKey, dst []byte) error { copy(dst, mapping); return nil })
	succeed(t, os.Truncate(m.file.Name(), 0))
	_, cache := openCache(t, lateDiscrete(t), 0, m.layers())
	if err := cache.Fill(t.Context(), nil); err == nil {
		t.Error("no error")
	}
}

type refusingFile struct{ io.Closer }

func (refusingFile) ReadAt(dst []byte, _ int64) (int, error) { clear(dst); return 0, os.ErrInvalid }

func TestDirectReadsFallBackAtOpenAndAtRead(t *testing.T) {
	m := newExpertFile(t, 8, smallExpert, largeExpert)
	for name, open := range map[string]func(*os.File) (directFile, error){
		"open": func(*os.File) (directFile, error) { return nil, os.ErrInvalid },
		"read": func(f *os.File) (directFile, error) { twin, err := os.Open(f.Name()); return refusingFile{twin}, err },
		"none": openDirect,
	} {
		t.Run(name, func(t *testing.T) {
			dev := lateDiscrete(t)
			logger, logged := logLines()
			_, cache := openCache(t, dev, m.slots(4), m.layers(), WithDirectIO(), logger)
			cache.direct.open = open
			m.reads.Store(0)
			succeed(t, newCacheUser(t, dev, m, cache).sweep(t.Context()))
			// This system may refuse too, but then it says so.
			if buffered := m.reads.Load() > 0; buffered != (logged() == 1) || name != "none" && !buffered {
				t.Errorf("%d buffered reads, and %d lines logged", m.reads.Load(), logged())
			}
		})
	}
}

func TestACancelledFillCanBeResumed(t *testing.T) {
	m := newExpertFile(t, 16, smallExpert, largeExpert, smallExpert)
	eachFaultyTier(t, m, func(t testing.TB, dev *devicetest.Faulty, tier ArenaOption, n int) bool {
		arena, cache := openCache(t, dev, m.slots(12), m.layers(), tier)
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		err := cache.Fill(ctx, func(int, int) {
			if n--; n < 0 {
				cancel()
			}
		})
		wantOnly(t, err, context.Canceled)
		succeed(t, cache.Fill(t.Context(), nil))
		if held := len(heldKeys(cache)); held != arena.Slots() {
			t.Errorf("%d of %d slots are filled", held, arena.Slots())
		}
		succeed(t, newCacheUser(t, dev, m, cache).sweep(t.Context()))
		return err != nil
	})
}
