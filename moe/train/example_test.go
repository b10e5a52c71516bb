package train_test

import (
	"fmt"
	"math/rand/v2"
	"os"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/moe/checkpoint"
	"github.com/sluice/sluice/moe/train"
	"github.com/sluice/sluice/ops"
)

// A layer learns to copy its input. The store trains its experts, and a stock solver its router.
func Example() {
	const tokens, hidden, width, experts, topK = 32, 8, 16, 8, 2
	rng := rand.New(rand.NewPCG(1, 2))
	gaussian := func(shape ...int) *tensor.Dense {
		values := make([]float32, tensor.Shape(shape).TotalSize())
		for i := range values {
			values[i] = 0.3 * float32(rng.NormFloat64())
		}
		return tensor.New(tensor.WithShape(shape...), tensor.WithBacking(values))
	}
	description, err := ops.ExpertTensors{Up: gaussian(experts, width, hidden), Down: gaussian(experts, hidden, width)}.Layer(nil, topK)
	if err != nil {
		panic(err)
	}
	store, err := train.New("", train.AdamW{Rate: 0.01}, description)
	if err != nil {
		panic(err)
	}
	defer store.Close()
	rt, err := ops.NewRuntime(ops.ExpertShare(0.25))
	if err != nil {
		panic(err)
	}
	defer rt.Close()
	layer, err := rt.NewMoE(store.Layers()[0])
	if err != nil {
		panic(err)
	}

	g := gorgonia.NewGraph()
	x := gorgonia.NodeFromAny(g, gaussian(tokens, hidden), gorgonia.WithName("x"))
	router := gorgonia.NodeFromAny(g, gaussian(hidden, experts), gorgonia.WithName("router"))
	y := gorgonia.Must(ops.MoEFromLogits(x, gorgonia.Must(gorgonia.Mul(x, router)), layer))
	cost := gorgonia.Must(gorgonia.Mean(gorgonia.Must(gorgonia.Square(gorgonia.Must(gorgonia.Sub(y, x))))))
	var loss gorgonia.Value
	gorgonia.Read(cost, &loss)
	if _, err := gorgonia.Grad(cost, router); err != nil {
		panic(err)
	}

	machine := gorgonia.NewTapeMachine(g, gorgonia.BindDualValues(router))
	defer machine.Close()
	solver := gorgonia.NewAdamSolver()
	for range 100 {
		machine.Reset()
		if err := machine.RunAll(); err != nil {
			panic(err)
		}
		if err := solver.Step([]gorgonia.ValueGrad{router}); err != nil {
			panic(err)
		}
		if err := store.Step(); err != nil {
			panic(err)
		}
	}
	fmt.Println("steps:", store.Steps(), "learned:", loss.Data().(float32) < 0.01)
	// Output: steps: 100 learned: true
}

// A checkpoint's layer becomes trainable. Its save can be resumed, and is a checkpoint too.
func ExampleStore_Save() {
	source, err := checkpoint.Open("../../testdata/models/qwen3_moe/model.gguf")
	if err != nil {
		panic(err)
	}
	defer source.Close()
	layer, err := source.Layer(0)
	if err != nil {
		panic(err)
	}
	store, err := train.New("", train.SGD{Rate: 0.5}, layer)
	if err != nil {
		panic(err)
	}
	defer store.Close()

	// With a graph, ops.Tensors makes these from nodes.
	bias := train.Tensor{Name: "bias", Shape: []int{2}, Values: []float32{1, 1}, Grad: []float32{1, -1}}
	if err := store.Step(bias); err != nil {
		panic(err)
	}
	dir, err := os.MkdirTemp("", "save")
	if err != nil {
		panic(err)
	}
	defer os.RemoveAll(dir)
	if err := store.Save(dir, bias); err != nil {
		panic(err)
	}

	resumed, err := train.Resume("", dir)
	if err != nil {
		panic(err)
	}
	defer resumed.Close()
	bias.Values = make([]float32, 2)
	if err := resumed.Restore(bias); err != nil {
		panic(err)
	}
	fmt.Println("step", resumed.Steps(), bias.Values)

	saved, err := checkpoint.Open(dir)
	if err != nil {
		panic(err)
	}
	defer saved.Close()
	fmt.Println(saved.Layers(), "layer of", saved.Types()[0].Type)
	// Output:
	// step 1 [0.5 1.5]
	// 1 layer of F32
}
