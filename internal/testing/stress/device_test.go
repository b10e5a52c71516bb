package stress

import (
	"bytes"
	"maps"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/device/host"
	"github.com/sluice/sluice/internal/format/safetensors"
	"github.com/sluice/sluice/internal/testing/variant"
	"github.com/sluice/sluice/moe"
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

// converted returns Hybrid with its experts' down matrices as FP8 in tiles too narrow for any type. The host
// tier pins a copy of those, and the rest in place.
func converted(t *testing.T) *variant.Model {
	m, rng := Hybrid(t), rand.NewChaCha8([32]byte{})
	m.Config["quantization_config"] = map[string]any{"quant_method": "fp8", "weight_block_size": []int{1, 32}}
	for name, x := range maps.Clone(m.Tensors) {
		if !strings.HasSuffix(name, "experts.down_proj") {
			continue
		}
		experts, rows, cols := x.Shape[0], x.Shape[1], x.Shape[2]
		codes := make([]byte, experts*rows*cols)
		must(rng.Read(codes))
		m.Tensors[name] = variant.Tensor{DType: safetensors.E4M3, Shape: x.Shape, Data: codes}
		m.Tensors[name+"_scale_inv"] = variant.Tensor{
			DType: safetensors.E8M0, Shape: []int{experts, rows, cols / 32}, Data: bytes.Repeat([]byte{127 - 10}, experts*rows*cols/32),
		}
	}
	return m
}

// A round arms a fault at one call, and runs a scenario.
type round func(t *testing.T, s *Scenario, want Results, dev *devicetest.Faulty, call int)

// sweep plays a round for call after call, in every tier, until the fault that it arms is no longer
// reached. With a stride above one, each tier has a sample of its own.
func sweep(t *testing.T, stride int, play round) {
	path := Hybrid(t).Save()
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		want, tiers := Resident(t, path, dev), Tiers(dev)
		for i, tier := range tiers {
			t.Run(tier.Name, func(t *testing.T) { play.sweep(t, dev, path, tier, want, 10*i%stride, stride) })
		}
		if info := dev.Info(); info.Kind == device.CPU && !info.Integrated {
			t.Run("pinned copy", func(t *testing.T) {
				path := converted(t).Save()
				play.sweep(t, dev, path, tiers[len(tiers)-1], Resident(t, path, dev), 5%stride, stride)
			})
		}
	})
}

func (play round) sweep(t *testing.T, dev device.Device, path string, tier Tier, want Results, first, stride int) {
	rounds := 0
	for call, fired := first, true; fired; call, rounds = call+stride, rounds+1 {
		faulty := devicetest.NewFaulty(dev)
		NoLeaks(t, path, func() {
			defer blame(t, call)
			s := &Scenario{Path: path, Options: tier.on(faulty)}
			defer s.Close()
			play(t, s, want, faulty, call)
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
}

func TestTheSweepsConvertedExpertsComeFromAPinnedCopy(t *testing.T) {
	dev := devicetest.Watch(t, devicetest.Discrete(host.New()))
	tiers := Tiers(dev)
	s := &Scenario{Path: converted(t).Save(), Options: tiers[len(tiers)-1].on(dev)}
	defer s.Close()
	for _, stage := range s.Stages(t) {
		must(stage.Do())
	}
	if file, _ := must(s.ckpt.Layer(0)).Source.(moe.FileSource).Extent(0, moe.Down); file != nil {
		t.Error("the down matrices can be pinned in place")
	}
	if stats := s.rt.Stats().Cache; stats.Host.Bytes == 0 || stats.Source.Bytes > 0 {
		t.Errorf("%d bytes came from the host tier, and %d from the file", stats.Host.Bytes, stats.Source.Bytes)
	}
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
