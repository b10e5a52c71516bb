package cpu_test

import (
	"testing"

	"github.com/sluice/sluice/internal/kernel/cpu"
	"github.com/sluice/sluice/internal/testing/kerneltest"
)

// Package kerneltest checks the fastest instruction set. This checks AVX2 where that is another.
// AVX-512 without VBMI differs only in its streams, which are held to package arithmetic bit for bit.
func TestSlowerInstructionSetsConform(t *testing.T) {
	dev := kerneltest.CPU(t)
	fastest := true
	for name, backend := range cpu.Backends(dev.Info().Processors) {
		if !fastest && name == "AVX2" {
			t.Run(name, func(t *testing.T) { kerneltest.Conformance(t, dev, backend) })
		}
		fastest = false
	}
}
