//go:build gpu

package main

import (
	"fmt"
	"math"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/moe"
	"github.com/sluice/sluice/ops"
)

const (
	tokens, hidden, width, experts, topK = 8, 256, 512, 16, 2

	tolerance = 1e-4 // relative; both devices are asked for float32 throughout
)

// compareWithCPU runs a random layer on a runtime with the given options, and on the CPU.
func compareWithCPU(opts ...ops.Option) error {
	description, err := ops.ExpertTensors{
		Gate: random(experts, width, hidden),
		Up:   random(experts, width, hidden),
		Down: random(experts, hidden, width),
	}.Layer(random(experts, hidden), topK)
	if err != nil {
		return err
	}
	input := random(tokens, hidden)
	got, err := forward(description, input, opts...)
	if err != nil {
		return err
	}
	want, err := forward(description, input, ops.DeviceName("cpu"))
	if err != nil {
		return err
	}

	var difference, length float64
	for i := range want {
		difference, length = math.Hypot(difference, float64(got[i]-want[i])), math.Hypot(length, float64(want[i]))
	}
	fmt.Printf("the results differ by %.2g\n", difference/length)
	if !(difference/length <= tolerance) {
		return fmt.Errorf("they should differ by at most %g", tolerance)
	}
	return nil
}

func forward(description moe.Layer, input *tensor.Dense, opts ...ops.Option) ([]float32, error) {
	rt, err := ops.NewRuntime(append(opts, ops.Exact())...)
	if err != nil {
		return nil, err
	}
	defer rt.Close()
	layer, err := rt.NewMoE(description)
	if err != nil {
		return nil, err
	}

	g := gorgonia.NewGraph()
	y, err := ops.MoE(gorgonia.NodeFromAny(g, input, gorgonia.WithName("x")), layer)
	if err != nil {
		return nil, err
	}
	machine := gorgonia.NewTapeMachine(g)
	defer machine.Close()
	if err := machine.RunAll(); err != nil {
		return nil, err
	}
	cache := rt.Stats().Cache
	fmt.Printf("on %s: %d hits, %d misses\n", rt.Info().Name, cache.Hits, cache.Misses)
	return y.Value().Data().([]float32), nil
}

func random(shape ...int) *tensor.Dense {
	return tensor.New(tensor.WithShape(shape...), tensor.WithBacking(gorgonia.Gaussian32(0, 0.3, shape...)))
}
