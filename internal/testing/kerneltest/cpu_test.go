package kerneltest_test

import (
	"testing"

	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/device/host"
	"github.com/sluice/sluice/internal/kernel/cpu"
	"github.com/sluice/sluice/internal/testing/kerneltest"
)

// The discrete device faults if a kernel touches memory other than through its Host.
func TestTheCPUBackendConforms(t *testing.T) {
	dev := devicetest.Discrete(host.New())
	t.Cleanup(func() { _ = dev.Close() })
	kerneltest.Conformance(t, dev, cpu.New(dev))
}
