package stress

import (
	"testing"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/devicetest"
)

// sample returns how far apart the calls are that a sweep of a whole scenario fails.
func sample() int {
	switch {
	case *all:
		return 1
	case testing.Short():
		return 149
	}
	return 29
}

// sweep calls round for call after call, in every tier, until the fault that round arms is no longer
// reached. With a stride above one, each tier has a sample of its own.
func sweep(t *testing.T, stride int, round func(t *testing.T, s *Scenario, want Results, dev *devicetest.Faulty, call int)) {
	path := Hybrid(t).Save()
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		want := Resident(t, path, dev)
		for i, tier := range Tiers(dev) {
			t.Run(tier.Name, func(t *testing.T) {
				rounds := 0
				for call, fired := 10*i%stride, true; fired; call, rounds = call+stride, rounds+1 {
					faulty := devicetest.NewFaulty(dev)
					NoLeaks(t, path, func() {
						defer blame(t, call)
						s := &Scenario{Path: path, Options: tier.on(faulty)}
						defer s.Close()
						round(t, s, want, faulty, call)
						if err := s.Close(); err != nil && !errors.Is(err, devicetest.ErrInjected) {
							t.Fatalf("Close: %v", err)
						}
					})
					if leaks := faulty.Leaks(); len(leaks) > 0 {
						t.Fatalf("call %d: leaked %v", call, leaks)
					}
					fired = faulty.Fired()
				}
				if t.Logf("failed %d calls", rounds-1); rounds < 2 {
					t.Error("no fault was reached")
				}
			})
		}
	})
}

func TestAfterAnyDeviceCallFailsTheNextTryIsRight(t *testing.T) {
	sweep(t, sample(), func(t *testing.T, s *Scenario, want Results, dev *devicetest.Faulty, call int) {
		dev.FailAt(call)
		for _, stage := range s.Stages(t) {
			err := want.Try(t, stage)
			if errors.Is(err, devicetest.ErrInjected) {
				err = want.Try(t, stage)
			}
			check(t, errors.Wrap(err, stage.Name))
		}
	})
}

func TestCloseReleasesEverythingWhicheverCallFails(t *testing.T) {
	sweep(t, 1, func(t *testing.T, s *Scenario, want Results, dev *devicetest.Faulty, call int) {
		for _, stage := range s.Stages(t) {
			check(t, want.Try(t, stage))
		}
		dev.FailAt(call)
	})
}

func TestADeviceLostAtAnyCallSaysSoAndIsReleased(t *testing.T) {
	sweep(t, sample(), func(t *testing.T, s *Scenario, want Results, dev *devicetest.Faulty, call int) {
		dev.PoisonAt(call)
		for _, stage := range s.Stages(t) {
			if err := want.Try(t, stage); err != nil {
				for _, err := range []error{err, want.Try(t, stage)} {
					if !errors.Is(err, device.ErrContextPoisoned) || !errors.Is(err, devicetest.ErrInjected) {
						t.Fatalf("%s: got %v, want the poisoning and its cause", stage.Name, err)
					}
				}
				return
			}
		}
	})
}

// blame, when deferred, says which round of a test failed.
func blame(t *testing.T, call int) {
	if t.Failed() {
		t.Logf("that was with the fault at call %d", call)
	}
}
