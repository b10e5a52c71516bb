// Package moe describes Mixture-of-Experts layers: how tokens choose experts, what an expert
// computes, and where its bytes come from.
//
// A [Layer] holds no weights of its experts, only a [Source] of them. Package checkpoint reads
// layers from files, and package ops runs them in a Gorgonia graph.
package moe

import "github.com/sluice/sluice/internal/format/quant"

// A Layer maps each token x, of Hidden values, to
//
//	Σₖ weightₖ · expertₖ(x) + σ(Shared.Gate·x) · shared(x)
//
// A layer with no routed experts and a shared one is an ordinary dense feed-forward layer.
type Layer struct {
	Hidden  int
	Experts int // how many routed experts there are
	FFN     FFN // what each of them computes
	Source  Source
	Router  Router
	Shared  *Shared // optional
}

// Scoring turns a token's router logits into scores.
type Scoring int

// The ways to score. A softmax over the chosen experts alone is Softmax with Router.Normalize.
const (
	Softmax Scoring = iota
	Sigmoid
	SqrtSoftplus // √log(1 + eˣ)
)

// A Router chooses TopK experts for each token, and weights them.
//
// Ties go to the lower index, and NaN ranks last, so a token always has TopK distinct experts.
type Router struct {
	// Weight (Experts×Hidden) and the optional Bias give the logits. Leave Weight zero in a layer
	// whose routing comes from the graph.
	Weight Matrix
	Bias   []float32

	TopK    int
	Scoring Scoring
	// SelectionBias is added to the scores to choose experts, but not to weight them. Optional.
	SelectionBias []float32
	Normalize     bool    // makes the chosen scores sum to one
	Scale         float32 // then multiplies them; zero means one
	// ExpertScales multiply each expert's weight, last of all. Optional.
	ExpertScales []float32

	// With Groups > 1, the experts form that many equal groups, each worth the sum of its GroupBest
	// (1 or 2) best experts, and a token chooses within its TopGroups best groups.
	Groups, TopGroups, GroupBest int
}

// Activation is an expert's nonlinearity.
type Activation int

// The activations.
const (
	SiLU Activation = iota
	GELU
	GELUTanh // GELU by the tanh approximation
	ReLU
	// ClampedSwiGLU is gpt-oss's, for gated experts: g·σ(Alpha·g)·(u+1), with the gate g at most
	// Limit, and the up value u within ±Limit.
	ClampedSwiGLU
	// ClampedSiLU is DeepSeek-V4's, for gated experts: g·σ(g)·u, within the same limits.
	ClampedSiLU
)

// An FFN is the form of an expert: Down·(act(Gate·x) ⊙ Up·x), or if Plain, Down·act(Up·x).
type FFN struct {
	Width          int
	Gate, Up, Down Type
	Plain          bool // there is no gate
	Biased         bool // every matrix has a bias
	Activation     Activation
	Alpha, Limit   float32 // of the clamped activations
}

// Size returns the length in bytes of one part of an expert, or zero if it has no such part.
func (f FFN) Size(hidden int, part Part) int {
	const matrices = Down + 1 // each has its blocks, its bias and its scales, in that order
	typ, rows, cols := f.Up, f.Width, hidden
	switch part % matrices {
	case Gate:
		if typ = f.Gate; f.Plain {
			return 0
		}
	case Down:
		typ, rows, cols = f.Down, hidden, f.Width
	}
	switch {
	case part < GateBias:
		return rows * quant.Size(typ, cols)
	case part >= GateScales:
		return quant.ScalesSize(typ, rows, cols)
	case f.Biased:
		return 4 * rows
	}
	return 0
}

// Shared is an expert that every token uses, and that therefore stays on the device. Several
// shared experts are one of their total width.
type Shared struct {
	FFN    FFN
	Source Source // holds it as expert 0
	Gate   Matrix // 1×Hidden; leave it zero for no gate
}

// ExpertBytes returns the size of all the layer's routed experts.
func (l Layer) ExpertBytes() int {
	if l.Experts == 0 {
		return 0
	}
	size := 0
	for part := range Parts {
		size += l.FFN.Size(l.Hidden, part)
	}
	return l.Experts * size
}
