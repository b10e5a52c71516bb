package kerneltest_test

import (
	"testing"

	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/internal/kernel/cpu"
	"github.com/sluice/sluice/internal/testing/kerneltest"
)

// The discrete device faults if a kernel touches memory other than through its Host.
func TestTheCPUBackendConforms(t *testing.T) {
	dev := devicetest.Discrete(kerneltest.CPU(t))
	kerneltest.Conformance(t, dev, cpu.New(dev))
}
