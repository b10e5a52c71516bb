package stress

import (
	"testing"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/devicetest"
)

// squeeze tells the story, and calls take before each act from loading on. An act that then runs out
// of memory is tried again once the memory has been given back. It returns how many did.
func squeeze(t *testing.T, s *Story, want Results, take, giveBack func()) (refused int) {
	t.Helper()
	defer func() { check(t, s.Close()) }()
	for _, act := range s.Acts(t) {
		if s.rt != nil {
			take()
		}
		err := want.Try(t, act)
		if giveBack(); errors.Is(err, device.ErrOutOfMemory) {
			refused++
			err = want.Try(t, act)
		}
		check(t, errors.Wrap(err, act.Name))
	}
	return refused
}

func TestMemoryThatRunsOutAtAnyMomentIsAnErrorAndNoLastingHarm(t *testing.T) {
	path := Hybrid(t).Save()
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		want := Resident(t, path, dev)
		for _, tier := range Tiers(dev) {
			refused := 0
			for _, spare := range []int{0, 40 << 10, 300 << 10, 3 << 20} {
				f := devicetest.NewFaulty(dev)
				lift := func() { f.LimitMemory(-1); f.LimitPinned(-1) }
				refused += squeeze(t, &Story{Path: path, Options: tier.on(f)}, want, func() { f.LimitMemory(f.Live().DeviceBytes + spare) }, lift)
				refused += squeeze(t, &Story{Path: path, Options: tier.on(f)}, want, func() { f.LimitPinned(f.Live().PinnedBytes + spare) }, lift)
				if leaks := f.Leaks(); len(leaks) > 0 {
					t.Fatalf("%s, with %d bytes to spare: leaked %v", tier.Name, spare, leaks)
				}
			}
			if refused == 0 {
				t.Errorf("%s: memory never ran out", tier.Name)
			}
		}
	})
}
