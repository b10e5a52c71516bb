package cpu_test

import (
	"testing"

	"github.com/sluice/sluice/internal/kernel/cpu"
	"github.com/sluice/sluice/internal/testing/kerneltest"
)

// Package kerneltest checks the fastest instruction set. This checks any others that have assembly.
func TestSlowerInstructionSetsConform(t *testing.T) {
	dev := kerneltest.CPU(t)
	fastest := true
	for name, backend := range cpu.Backends(dev.Info().Processors) {
		if !fastest && name != "Go" {
			t.Run(name, func(t *testing.T) { kerneltest.Conformance(t, dev, backend) })
		}
		fastest = false
	}
}
