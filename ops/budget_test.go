package ops_test

import (
	"testing"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/device/host"
	"github.com/sluice/sluice/internal/sys/sysmem"
	"github.com/sluice/sluice/moe"
	"github.com/sluice/sluice/ops"
)

// untouched is a source that leaves slots as they are, so that an arena of any size takes no RAM.
type untouched struct{}

func (untouched) ReadExpert(int, moe.Part, int, []byte) error { return nil }

// untouchedLayers returns layers of 96 MiB that come to about size bytes.
func untouchedLayers(size int) []moe.Layer {
	layers := make([]moe.Layer, size/(96<<20))
	for i := range layers {
		layers[i] = moe.Layer{
			Hidden: 256, Experts: 32, Source: untouched{}, Router: moe.Router{TopK: 1},
			FFN: moe.FFN{Width: 1024, Gate: moe.F32, Up: moe.F32, Down: moe.F32},
		}
	}
	return layers
}

type integratedGPU struct{ device.Device }

func (g integratedGPU) Info() device.Info {
	info := g.Device.Info()
	info.Kind = device.CUDA
	return info
}

func TestAutomaticBudgetsLeaveTheMachineUsable(t *testing.T) {
	free, _, err := sysmem.Available()
	check(t, err)
	for name, c := range map[string]struct {
		dev         device.Device
		arena       []ops.Option
		experts     float64 // as a share of the free RAM, as are the bounds on what is taken
		least, most float64
	}{
		"a GPU, with experts that fit easily": {devicetest.Discrete(host.New()), []ops.Option{ops.ExpertMemory(0)}, 0.3, 0.2, 0.35},
		"a GPU, with experts that barely fit": {devicetest.Discrete(host.New()), []ops.Option{ops.ExpertMemory(0)}, 0.75, 0.4, 0.6},
		"an integrated GPU":                   {integratedGPU{host.New()}, nil, 2, 0.4, 0.6},
		"the CPU":                             {host.New(), nil, 2, 0.6, 0.82},
	} {
		rt := must(ops.NewRuntime(append(c.arena, ops.Device(c.dev))...))
		plan := must(rt.Plan(untouchedLayers(int(c.experts*float64(free))), 0))
		if taken := float64(plan.ArenaBytes+plan.HostBytes) / float64(free); taken < c.least || taken > c.most {
			t.Errorf("%s takes %.2f of the free RAM, want from %v to %v", name, taken, c.least, c.most)
		}
		check(t, rt.Close())
		check(t, c.dev.Close())
	}
}
