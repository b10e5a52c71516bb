//go:build gpu

package cuda_test

import (
	"testing"

	"github.com/sluice/sluice/device"
	gpu "github.com/sluice/sluice/device/cuda"
	"github.com/sluice/sluice/internal/kernel/cuda"
	"github.com/sluice/sluice/internal/testing/kerneltest"
)

func openGPU(tb testing.TB) device.Device {
	tb.Helper()
	dev, err := gpu.Open(0)
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(func() { _ = dev.Close() })
	return dev
}

func openRig(tb testing.TB) *kerneltest.Rig {
	tb.Helper()
	dev := openGPU(tb)
	return kerneltest.NewRig(tb, dev, cuda.New(dev))
}

// turing passes a GPU off as a small one of the oldest kind that is supported.
type turing struct{ device.Device }

func (d turing) Info() device.Info {
	info := d.Device.Info()
	info.Capability, info.MaxShared, info.Processors = 75, 64<<10, 40
	return info
}

func TestConformance(t *testing.T) {
	dev := openGPU(t)
	t.Run("native", func(t *testing.T) { kerneltest.Conformance(t, dev, cuda.ServingAll(cuda.New(dev))) })
	t.Run("7.5", func(t *testing.T) { kerneltest.Conformance(t, dev, cuda.ServingAll(cuda.New(turing{dev}))) })
}

func TestExpertsDecodeToTheSameBitsAsOnTheCPU(t *testing.T) {
	dev := openGPU(t)
	t.Run("native", func(t *testing.T) { kerneltest.SameAsCPU(t, dev, cuda.ServingAll(cuda.New(dev))) })
	t.Run("7.5", func(t *testing.T) { kerneltest.SameAsCPU(t, dev, cuda.ServingAll(cuda.New(turing{dev}))) })
}
