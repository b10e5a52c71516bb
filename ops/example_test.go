package ops_test

import (
	"context"
	"encoding/binary"
	"expvar"
	"fmt"
	"slices"
	"sync"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/moe"
	"github.com/sluice/sluice/moe/checkpoint"
	"github.com/sluice/sluice/ops"
)

// twoExperts describes a layer over two features. A token goes to the expert of its larger feature:
// the first doubles it, and the second negates it.
func twoExperts() moe.Layer {
	experts := ops.ExpertTensors{
		Up:         dense([]float32{1, 0, 0, 1, 1, 0, 0, 1}, 2, 2, 2),
		Down:       dense([]float32{2, 0, 0, 2, -1, 0, 0, -1}, 2, 2, 2),
		Activation: moe.ReLU,
	}
	return must(experts.Layer(dense([]float32{1, 0, 0, 1}, 2, 2), 1))
}

// evaluate runs y's graph on a stock machine.
func evaluate(y *gorgonia.Node) gorgonia.Value {
	machine := gorgonia.NewTapeMachine(y.Graph())
	defer machine.Close()
	if err := machine.RunAll(); err != nil {
		panic(err)
	}
	return y.Value()
}

// A layer made from Go tensors is one more op in an ordinary graph.
func ExampleMoE() {
	rt := must(ops.NewRuntime(ops.ExpertShare(0.5)))
	defer rt.Close()
	layer := must(rt.NewMoE(twoExperts()))

	x := gorgonia.NodeFromAny(gorgonia.NewGraph(), dense([]float32{3, 1, 1, 4}, 2, 2), gorgonia.WithName("x"))
	residual := must(gorgonia.Add(x, must(ops.MoE(x, layer))))
	fmt.Println(evaluate(residual).Data())
	// Output: [9 3 0 0]
}

// The graph chooses the experts and their weights.
func ExampleMoEFromRouting() {
	rt := must(ops.NewRuntime())
	defer rt.Close()
	layer := must(rt.NewMoE(twoExperts()))

	g := gorgonia.NewGraph()
	x := gorgonia.NodeFromAny(g, dense([]float32{3, 1, 1, 4}, 2, 2), gorgonia.WithName("x"))
	ids := gorgonia.NodeFromAny(g, dense([]int{1, 0}, 2, 1), gorgonia.WithName("ids"))
	weights := gorgonia.NodeFromAny(g, dense([]float32{1, 0.5}, 2, 1), gorgonia.WithName("weights"))
	fmt.Println(evaluate(must(ops.MoEFromRouting(x, ids, weights, layer))).Data())
	// Output: [-3 -1 1 4]
}

// One layer of a checkpoint runs with room for a single expert, which stays quantised.
func ExampleRuntime_LoadMoE() {
	ckpt := must(checkpoint.Open("../examples/internal/cli/gopher-moe.gguf"))
	defer ckpt.Close()
	rt := must(ops.NewRuntime(ops.ExpertMemory(0)))
	defer rt.Close()
	layer := must(rt.LoadMoE(ckpt, 3))

	x := gorgonia.NewTensor(gorgonia.NewGraph(), tensor.Float64, 3,
		gorgonia.WithShape(2, 5, ckpt.Config().Hidden), gorgonia.WithInit(gorgonia.Gaussian(0, 1)))
	y := evaluate(must(ops.MoE(x, layer)))
	fmt.Println(y.Shape(), y.Dtype())
	// Output: (2, 5, 256) float64
}

// scalings is a source of experts that are never stored: number e multiplies two features by e.
type scalings struct{}

func (scalings) ReadExpert(expert int, part moe.Part, offset int, dst []byte) error {
	diagonal := float32(1)
	if part == moe.Down {
		diagonal = float32(expert)
	}
	matrix, err := binary.Append(nil, binary.LittleEndian, []float32{diagonal, 0, 0, diagonal})
	copy(dst, matrix[offset:])
	return err
}

// Experts can come from anything that reads a range of bytes.
func ExampleRuntime_NewMoE() {
	rt := must(ops.NewRuntime(ops.ExpertShare(0.01)))
	defer rt.Close()
	layer := must(rt.NewMoE(moe.Layer{
		Hidden: 2, Experts: 1000, Source: scalings{},
		FFN:    moe.FFN{Width: 2, Plain: true, Up: moe.F32, Down: moe.F32, Activation: moe.ReLU},
		Router: moe.Router{TopK: 2},
	}))

	g := gorgonia.NewGraph()
	x := gorgonia.NodeFromAny(g, dense([]float32{1, 2}, 2), gorgonia.WithName("x"))
	ids := gorgonia.NodeFromAny(g, dense([]int{700, 7}, 2), gorgonia.WithName("ids"))
	weights := gorgonia.NodeFromAny(g, dense([]float32{1, 1}, 2), gorgonia.WithName("weights"))
	fmt.Println(evaluate(must(ops.MoEFromRouting(x, ids, weights, layer))).Data())
	// Output: [707 1414]
}

// Values stay on the device from Upload to Download, and one graph serves any number of tokens.
func ExampleNewMachine() {
	rt := must(ops.NewRuntime())
	defer rt.Close()
	layer := must(rt.NewMoE(twoExperts()))
	sum := must(rt.NewWeight(must(moe.NewMatrix(1, 2, []float32{1, 1})), nil))

	g := gorgonia.NewGraph()
	feed := must(ops.NewFeed(g, tensor.Float32, 1, 2))
	x := must(ops.Upload(feed.Node(), rt))
	x = must(gorgonia.Add(x, must(ops.MoE(x, layer))))
	y := must(ops.Download(must(ops.Linear(x, sum))))
	machine := must(ops.NewMachine(g))
	defer machine.Close()

	for _, tokens := range [][]float32{{3, 1, 1, 4, 2, 0}, {5, 2}} {
		feed.Set(dense(tokens, len(tokens)/2, 2))
		err := machine.Run(context.Background())
		fmt.Println(y.Value().Shape(), y.Value().Data(), err)
	}
	// Output:
	// (3, 1) [12 0 6] <nil>
	// (1, 1) [21] <nil>
}

// With equal keys, each token gets the mean of the values that the cache holds.
func ExampleAttention() {
	rt := must(ops.NewRuntime())
	defer rt.Close()
	cache := rt.NewKVCache()
	defer cache.Close()

	g := gorgonia.NewGraph()
	feed := must(ops.NewFeed(g, tensor.Float32, 1, 8))
	v := must(ops.Upload(feed.Node(), rt))
	zero := must(ops.Scale(v, 0))
	y := must(ops.Download(must(ops.Attention(zero, zero, v, cache, ops.AttentionConfig{HeadDim: 8}))))
	machine := must(ops.NewMachine(g))
	defer machine.Close()

	for _, value := range []float32{2, 4, 9} {
		feed.Set(dense(slices.Repeat([]float32{value}, 8), 1, 8))
		err := machine.Run(context.Background())
		fmt.Printf("%d %.1f %v\n", cache.Len(), y.Value().Data().([]float32)[0], err)
	}
	// Output:
	// 1 2.0 <nil>
	// 2 3.0 <nil>
	// 3 5.0 <nil>
}

// Goroutines share a runtime and its layers, and each has a graph of its own.
func ExampleRuntime_goroutines() {
	rt := must(ops.NewRuntime(ops.ExpertMemory(0)))
	defer rt.Close()
	layer := must(rt.NewMoE(twoExperts()))

	var all sync.WaitGroup
	results := make([][]float32, 3)
	for i := range results {
		x := gorgonia.NodeFromAny(gorgonia.NewGraph(), dense([]float32{1.5, float32(i + 1)}, 2), gorgonia.WithName("x"))
		y := must(ops.MoE(x, layer))
		all.Go(func() { results[i] = evaluate(y).Data().([]float32) })
	}
	all.Wait()
	fmt.Println(results)
	// Output: [[3 2] [-1.5 -2] [-1.5 -3]]
}

func ExampleRuntime_Stats() {
	rt := must(ops.NewRuntime(ops.ExpertShare(1)))
	defer rt.Close()
	published := expvar.Func(func() any { return rt.Stats() }) // for expvar.Publish

	x := gorgonia.NodeFromAny(gorgonia.NewGraph(), dense([]float32{3, 1, 1, 4}, 2, 2), gorgonia.WithName("x"))
	evaluate(must(ops.MoE(x, must(rt.NewMoE(twoExperts())))))
	cache := published.Value().(ops.Stats).Cache
	fmt.Println(cache.Hits, "hits,", cache.Misses, "misses")
	// Output: 2 hits, 0 misses
}

// A tensor on the engine is pinned memory, which both Go and the device can address.
func ExampleEngine() {
	rt := must(ops.NewRuntime())
	defer rt.Close()
	e := rt.Engine()

	a := tensor.New(tensor.WithEngine(e), tensor.Of(tensor.Float32), tensor.WithShape(4))
	copy(a.Float32s(), []float32{1, 2, 3, 4})
	fmt.Println(must(tensor.Mul(a, a)).Data())
	fmt.Println(e.Free(a, 0))
	// Output:
	// [1 4 9 16]
	// <nil>
}

// Two sequences share a run. With queries of zero, attention gives the mean of each one's values so far.
func ExampleBatch() {
	rt := must(ops.NewRuntime())
	defer rt.Close()
	g, batch := gorgonia.NewGraph(), rt.NewBatch()
	feed := must(ops.NewFeed(g, tensor.Float32, 1, 8))
	x := must(ops.Upload(feed.Node(), rt))
	mean := must(ops.Attention(must(ops.Scale(x, 0)), x, x, batch, ops.AttentionConfig{HeadDim: 8}))
	best := must(ops.NewTopK(must(ops.Outputs(mean, batch))))
	machine := must(ops.NewMachine(g))
	defer machine.Close()

	a, b := rt.NewKVCache(), rt.NewKVCache()
	feed.Set(dense([]float32{
		0, 2, 0, 0, 0, 0, 0, 0,
		0, 4, 0, 0, 0, 0, 0, 0,
		0, 0, 0, 0, 0, 0, 7, 0,
	}, 3, 8))
	batch.Set(ops.Span{Cache: a, Rows: 2}, ops.Span{Cache: b, Rows: 1})
	err := machine.Run(context.Background())
	fmt.Println(best.Row(0), best.Row(1), a.Len(), b.Len(), err)
	// Output: [{1 3}] [{6 7}] 2 1 <nil>
}
