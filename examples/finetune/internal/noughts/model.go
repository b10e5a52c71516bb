package noughts

import (
	"cmp"
	"context"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/pkg/errors"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/moe"
	"github.com/sluice/sluice/moe/train"
	"github.com/sluice/sluice/ops"
)

const (
	depth, hidden        = 3, 64
	experts, width, topK = 8, 128, 2
	batchSize            = 128
	balanceFactor        = 0.01
)

// random returns weights that keep the size of inputs with that many values.
func random(rng *rand.Rand, inputs int, shape ...int) *tensor.Dense {
	values := make([]float32, tensor.Shape(shape).TotalSize())
	for i := range values {
		values[i] = float32(rng.NormFloat64() / math.Sqrt(float64(inputs)))
	}
	return dense(values, shape...)
}

// newStore returns untrained layers. Those of a checkpoint would do as well.
func newStore(dir string) (*train.Store, error) {
	rng, layers := rand.New(rand.NewPCG(3, 0)), make([]moe.Layer, depth)
	for i := range layers {
		var err error
		layers[i], err = ops.ExpertTensors{
			Gate: random(rng, hidden, experts, width, hidden),
			Up:   random(rng, hidden, experts, width, hidden),
			Down: random(rng, width, experts, hidden, width),
		}.Layer(random(rng, hidden, experts, hidden), topK)
		if err != nil {
			return nil, err
		}
	}
	return train.New(dir, train.AdamW{WeightDecay: 1}, layers...)
}

// A model is the weights that its graphs share.
type model struct {
	layers          []*ops.Layer
	routers         []train.Tensor
	norm            *ops.Weight
	embedding, head *tensor.Dense
}

func newModel(rt *ops.Runtime, store *train.Store) (m *model, err error) {
	rng := rand.New(rand.NewPCG(4, 0))
	m = &model{embedding: random(rng, squares, features, hidden), head: random(rng, hidden, hidden, outcomes)}
	for i, description := range store.Layers() {
		layer, err := rt.NewMoE(description)
		router, routerErr := store.Router(i)
		if err := cmp.Or(err, routerErr); err != nil {
			return nil, err
		}
		m.layers, m.routers = append(m.layers, layer), append(m.routers, router)
	}
	m.norm, err = rt.NewVector(slices.Repeat([]float32{1}, hidden))
	return m, err
}

// A graph runs the model on a fixed number of positions.
type graph struct {
	boards, labels *gorgonia.Node
	parameters     gorgonia.Nodes
	scores, loss   gorgonia.Value
	machine        *ops.Machine
}

// build returns a graph. Only one that learns has a backward pass, and so adds to the gradients.
func (m *model) build(rows int, learns bool) (_ *graph, err error) {
	must, nodes := gorgonia.Must, gorgonia.NewGraph()
	g := &graph{
		boards: gorgonia.NewMatrix(nodes, tensor.Float32, gorgonia.WithShape(rows, features), gorgonia.WithName("boards")),
		labels: gorgonia.NewMatrix(nodes, tensor.Float32, gorgonia.WithShape(rows, outcomes), gorgonia.WithName("labels")),
	}
	parameter := func(name string, value *tensor.Dense) *gorgonia.Node {
		n := gorgonia.NodeFromAny(nodes, value, gorgonia.WithName(name))
		g.parameters = append(g.parameters, n)
		return n
	}

	h := must(gorgonia.Mul(g.boards, parameter("embedding", m.embedding)))
	var imbalances gorgonia.Nodes
	for i, layer := range m.layers {
		x, router := must(ops.RMSNorm(h, m.norm, 1e-6)), m.routers[i]
		logits := must(gorgonia.Mul(x, must(gorgonia.Transpose(parameter(router.Name, dense(router.Values, router.Shape...))))))
		h = must(gorgonia.Add(must(ops.MoEFromLogits(x, logits, layer)), h))
		imbalances = append(imbalances, must(ops.BalanceLoss(logits, layer)))
	}
	scores := must(gorgonia.Mul(must(ops.RMSNorm(h, m.norm, 1e-6)), parameter("head", m.head)))
	gorgonia.Read(scores, &g.scores)

	if learns {
		all := must(gorgonia.Log(must(gorgonia.Sum(must(gorgonia.Exp(scores)), 1))))
		right := must(gorgonia.Sum(must(gorgonia.HadamardProd(scores, g.labels)), 1))
		loss := must(gorgonia.Mean(must(gorgonia.Sub(all, right)))) // the cross-entropy
		gorgonia.Read(loss, &g.loss)
		penalty := must(gorgonia.Mul(must(gorgonia.ReduceAdd(imbalances)), gorgonia.NewConstant(float32(balanceFactor))))
		if _, err := gorgonia.Grad(must(gorgonia.Add(loss, penalty)), g.parameters...); err != nil {
			return nil, err
		}
	}
	g.machine, err = ops.NewMachine(nodes, gorgonia.BindDualValues(g.parameters...))
	return g, err
}

func (g *graph) run(ctx context.Context, positions []position) error {
	boards, labels := encode(positions)
	if err := cmp.Or(gorgonia.Let(g.boards, boards), gorgonia.Let(g.labels, labels)); err != nil {
		return err
	}
	return g.machine.Run(ctx)
}

// accuracy returns the share of the positions whose outcome scores highest.
func (g *graph) accuracy(ctx context.Context, positions []position) (float64, error) {
	if err := g.run(ctx, positions); err != nil {
		return 0, err
	}
	if slices.ContainsFunc(g.scores.Data().([]float32), func(s float32) bool { return !(math.Abs(float64(s)) <= math.MaxFloat32) }) {
		return 0, errors.New("the model has diverged, and is not saved: its scores are not finite")
	}
	right := 0
	for i, p := range positions {
		if scores := g.scores.Data().([]float32)[i*outcomes:][:outcomes]; slices.Index(scores, slices.Max(scores)) == p.outcome {
			right++
		}
	}
	return float64(right) / float64(len(positions)), nil
}
