package memory

import (
	"bytes"
	"os"
	"sync"
	"testing"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/device/host"
)

// A stalledLink is a cache whose copies do not start until resume is called.
type stalledLink struct {
	*cacheUser
	copies device.Stream
	resume func()
}

func newStalledLink(t *testing.T, opts ...ArenaOption) stalledLink {
	m, dev := newExpertFile(t, 8, smallExpert), devicetest.Watch(t, devicetest.Discrete(host.New()))
	copies, err := dev.NewStream(device.Normal)
	succeed(t, err)
	t.Cleanup(func() { succeed(t, copies.Close()) })
	whole := func(c *arenaConfig) { c.pinPiece = pinPiece }
	opts = append([]ArenaOption{whole, WithHostTier(1 << 30), WithCopyStream(copies)}, opts...)
	_, cache := openCache(t, dev, m.slots(4), m.layers(), opts...)

	resumed := make(chan struct{})
	link := stalledLink{newCacheUser(t, dev, m, cache), copies, sync.OnceFunc(func() { close(resumed) })}
	t.Cleanup(link.resume)
	succeed(t, copies.Launch(device.Kernel{Name: "stall", Run: func(device.Host) { <-resumed }}))
	return link
}

func (s stalledLink) acquire(t *testing.T, experts ...int) *Lease {
	lease, err := s.cache.Acquire(t.Context(), Request{Experts: experts, Divertible: true})
	succeed(t, err)
	t.Cleanup(func() { _ = lease.Release(nil) }) // or a test that fails would hang
	return lease
}

func wantNothingDiverted(t *testing.T, lease *Lease, misses int) {
	t.Helper()
	if expert, parts, err := lease.Divert(); parts != nil || err != nil || len(lease.Misses()) != misses {
		t.Fatalf("expert %d was diverted with error %v, leaving %v", expert, err, lease.Misses())
	}
}

func TestDivertTakesMissesFromTheEndAndTheyStillTravel(t *testing.T) {
	link := newStalledLink(t)
	lease, m := link.acquire(t, 5, 2, 7), link.model
	for _, want := range []int{7, 2} {
		expert, parts, err := lease.Divert()
		if err != nil || expert != want || len(parts) != len(smallExpert) {
			t.Fatalf("got %d parts of expert %d, want expert %d: %v", len(parts), expert, want, err)
		}
		for part, size := range smallExpert {
			if !bytes.Equal(parts[part], m.data[m.offset(ExpertKey{0, expert}, part):][:size]) {
				t.Errorf("part %d of expert %d has the wrong bytes", part, expert)
			}
		}
	}
	wantNothingDiverted(t, lease, 1) // nothing is ahead of the first, so the link keeps it

	link.resume()
	succeed(t, lease.Await(t.Context(), link.stream))
	succeed(t, link.read(0, lease.Misses()))
	succeed(t, lease.Release(link.stream))
	if _, _, err := lease.Divert(); !errors.Is(err, device.ErrClosed) {
		t.Errorf("after Release: %v", err)
	}
	succeed(t, link.copies.Sync())
	succeed(t, link.step(t.Context(), 0, false, 2, 7))
	succeed(t, link.verify())
	if s := link.cache.Stats(); s.Diverted != 2 || s.Misses != 3 || s.Hits != 2 {
		t.Errorf("%+v", s)
	}
}

func TestDivertLeavesTheLinkWhatItHasReached(t *testing.T) {
	link := newStalledLink(t)
	lease := link.acquire(t, 0, 1, 2)
	link.resume()
	succeed(t, link.copies.Sync())
	wantNothingDiverted(t, lease, 3)
}

func TestDivertCanTakeEveryMissWhileTheLinkIsBusy(t *testing.T) {
	link := newStalledLink(t)
	link.acquire(t, 0)
	lease := link.acquire(t, 1)
	if expert, parts, err := lease.Divert(); expert != 1 || parts == nil || err != nil {
		t.Fatalf("got %d parts of expert %d: %v", len(parts), expert, err)
	}
	wantNothingDiverted(t, lease, 0)
	succeed(t, lease.Await(t.Context(), link.stream))
	succeed(t, link.stream.Sync()) // which would hang if it waited for the diverted expert
}

func TestOnlyAnExpertThatLiesWholeInAPinnedFileIsDiverted(t *testing.T) {
	for name, opt := range map[string]ArenaOption{
		"ring":         WithHostTier(0),
		"second-cache": WithHostTier(4 * NewSlotLayout(smallExpert...).Size()),
		"straddling":   func(c *arenaConfig) { c.pinPiece = 1 },
	} {
		if name == "straddling" && os.Getpagesize() >= smallExpert[2] {
			continue // a part might lie within a page
		}
		t.Run(name, func(t *testing.T) { wantNothingDiverted(t, newStalledLink(t, opt).acquire(t, 0, 1, 2), 3) })
	}
}
