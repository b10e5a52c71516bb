package bench_test

import (
	"cmp"
	"math"
	"slices"
	"testing"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"
)

// A stockMoE is the layer as one would write it without Sluice: routing in plain Go, and a graph of
// stock ops for each expert. Weights are transposed beforehand, and graphs are kept.
type stockMoE struct {
	layerShape
	router  []float32
	weights [][3]*tensor.Dense      // of each expert: gate, up and down
	graphs  map[[2]int]*stockExpert // by expert and number of tokens
}

type stockExpert struct {
	x       []float32
	y       *gorgonia.Node
	machine gorgonia.VM
}

// A choice is a token that chose an expert.
type choice struct {
	token  int
	weight float32
}

func newStockMoE(tb testing.TB, w layerWeights) *stockMoE {
	m := &stockMoE{layerShape: w.layerShape, router: w.router.Float32s(), graphs: map[[2]int]*stockExpert{}}
	m.weights = make([][3]*tensor.Dense, m.experts)
	for part, stack := range []*tensor.Dense{w.Gate, w.Up, w.Down} {
		rows, cols := stack.Shape()[1], stack.Shape()[2]
		for expert := range m.experts {
			transposed := make([]float32, rows*cols)
			for i, v := range stack.Float32s()[expert*rows*cols:][:rows*cols] {
				transposed[i%cols*rows+i/cols] = v
			}
			m.weights[expert][part] = tensor.New(tensor.WithShape(cols, rows), tensor.WithBacking(transposed))
		}
	}
	tb.Cleanup(func() {
		for _, e := range m.graphs {
			check(tb, e.machine.Close())
		}
	})
	return m
}

func (m *stockMoE) graph(expert, tokens int) *stockExpert {
	if e := m.graphs[[2]int{expert, tokens}]; e != nil {
		return e
	}
	g, e := gorgonia.NewGraph(), &stockExpert{x: make([]float32, tokens*m.hidden)}
	times := func(x *gorgonia.Node, part int, name string) *gorgonia.Node {
		return gorgonia.Must(gorgonia.Mul(x, gorgonia.NodeFromAny(g, m.weights[expert][part], gorgonia.WithName(name))))
	}
	x := gorgonia.NodeFromAny(g, tensor.New(tensor.WithShape(tokens, m.hidden), tensor.WithBacking(e.x)), gorgonia.WithName("x"))
	gate := times(x, 0, "gate")
	silu := gorgonia.Must(gorgonia.HadamardProd(gate, gorgonia.Must(gorgonia.Sigmoid(gate))))
	e.y = times(gorgonia.Must(gorgonia.HadamardProd(silu, times(x, 1, "up"))), 2, "down")
	e.machine = gorgonia.NewTapeMachine(g)
	m.graphs[[2]int{expert, tokens}] = e
	return e
}

// route returns the tokens that chose each expert.
func (m *stockMoE) route(x []float32) [][]choice {
	choices := make([][]choice, m.experts)
	for token := range len(x) / m.hidden {
		logits, ranked := make([]float32, m.experts), make([]int, m.experts)
		for expert := range ranked {
			ranked[expert] = expert
			for i, v := range x[token*m.hidden:][:m.hidden] {
				logits[expert] += v * m.router[expert*m.hidden+i]
			}
		}
		slices.SortFunc(ranked, func(a, b int) int { return cmp.Compare(logits[b], logits[a]) })
		score := func(expert int) float32 { return float32(math.Exp(float64(logits[expert] - logits[ranked[0]]))) }
		var total float32
		for _, expert := range ranked[:m.topK] {
			total += score(expert)
		}
		for _, expert := range ranked[:m.topK] {
			choices[expert] = append(choices[expert], choice{token, score(expert) / total})
		}
	}
	return choices
}

func (m *stockMoE) forward(tb testing.TB, input *tensor.Dense) []float32 {
	x := input.Float32s()
	out := make([]float32, len(x))
	for expert, choices := range m.route(x) {
		if len(choices) == 0 {
			continue
		}
		e := m.graph(expert, len(choices))
		for row, c := range choices {
			copy(e.x[row*m.hidden:], x[c.token*m.hidden:][:m.hidden])
		}
		e.machine.Reset()
		check(tb, e.machine.RunAll())
		y := e.y.Value().Data().([]float32)
		for row, c := range choices {
			for i, v := range y[row*m.hidden:][:m.hidden] {
				out[c.token*m.hidden+i] += c.weight * v
			}
		}
	}
	return out
}
