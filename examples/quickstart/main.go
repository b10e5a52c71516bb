// Quickstart puts a Mixture-of-Experts layer between two stock Gorgonia ops, and runs it with room
// for a quarter of its experts.
package main

import (
	"fmt"
	"log"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/ops"
)

const tokens, hidden, width, experts, topK = 4, 64, 128, 16, 2

func main() {
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func run() error {
	rt, err := ops.NewRuntime(ops.ExpertShare(0.25))
	if err != nil {
		return err
	}
	defer rt.Close()

	description, err := ops.ExpertTensors{
		Gate: random(experts, width, hidden),
		Up:   random(experts, width, hidden),
		Down: random(experts, hidden, width),
	}.Layer(random(experts, hidden), topK)
	if err != nil {
		return err
	}
	layer, err := rt.NewMoE(description)
	if err != nil {
		return err
	}

	g := gorgonia.NewGraph()
	x := gorgonia.NodeFromAny(g, random(tokens, hidden), gorgonia.WithName("x"))
	w := gorgonia.NodeFromAny(g, random(hidden, hidden), gorgonia.WithName("w"))
	h := gorgonia.Must(gorgonia.Mul(x, w))
	h = gorgonia.Must(ops.MoE(h, layer))
	y := gorgonia.Must(gorgonia.Tanh(h))

	machine := gorgonia.NewTapeMachine(g)
	defer machine.Close()
	if err := machine.RunAll(); err != nil {
		return err
	}

	stats := rt.Stats()
	fmt.Printf("y%v =\n%.3f\n", y.Shape(), y.Value())
	fmt.Printf("on %s: %d hits, %d misses, an arena of %d KiB\n",
		rt.Info().Name, stats.Cache.Hits, stats.Cache.Misses, stats.ArenaBytes>>10)
	return nil
}

func random(shape ...int) *tensor.Dense {
	return tensor.New(tensor.WithShape(shape...), tensor.WithBacking(gorgonia.Gaussian32(0, 0.3, shape...)))
}
