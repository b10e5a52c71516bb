package kernel

import (
	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/format/quant"
)

// A pair is one choice of an expert by a token. Token t's k-th choice is pair t·TopK + k.

// Scoring turns a token's router logits into scores.
type Scoring int

// The ways to score.
const (
	SoftmaxScores Scoring = iota // over all experts
	SigmoidScores
	SqrtSoftplusScores // √log(1 + eˣ)
)

// Routing is the rule by which a token chooses its experts and weights them.
//
// Experts are ranked by score plus selection bias. With Groups > 1 they form that many equal,
// consecutive groups, each worth the sum of its GroupBest (1 or 2) best ranks, and only the best
// TopGroups groups take part. The TopK best experts are chosen, best first. Ties go to the lower
// index and NaN ranks below everything, so the choice is always TopK distinct, valid experts.
//
// An expert's weight is its score without the bias, divided by the chosen scores' sum plus 1e-20
// if Normalize is set, and multiplied by Scale.
type Routing struct {
	Experts, TopK                int
	Scoring                      Scoring
	Normalize                    bool
	Scale                        float32
	Groups, TopGroups, GroupBest int
}

// Route chooses each token's experts.
type Route struct {
	Routing       Routing
	Logits        device.Ptr // (Tokens, Experts)
	SelectionBias device.Ptr // (Experts), optional
	ExpertScales  device.Ptr // (Experts), optional: each multiplies its expert's weight, last of all
	// IDs is often pinned memory that the host polls, so each id is stored once and never read.
	IDs     device.Ptr // (Tokens, TopK) int32
	Weights device.Ptr // (Tokens, TopK)
	Tokens  int
}

// KeepColumns copies the named columns of each row, and sets the others to −∞.
type KeepColumns struct {
	X, Out             device.Ptr // (Rows, Width)
	Columns            device.Ptr // (Rows, Count) float32; a value that is no column's number names none
	Rows, Width, Count int
}

// Projection places one of an expert's matrices within a slot. Offsets are multiples of 16.
type Projection struct {
	Type       quant.Type
	Rows, Cols int
	Offset     int
	BiasOffset int // of (Rows) float32; negative if there is no bias

	ScalesOffset int // if the type keeps them apart
}

// At returns the projection's matrix and optional bias in the given slot.
func (p Projection) At(slot device.Ptr) (w Matrix, bias device.Ptr) {
	if p.BiasOffset >= 0 {
		bias = slot.Add(p.BiasOffset)
	}
	w = Matrix{Type: p.Type, Rows: p.Rows, Cols: p.Cols, Data: slot.Add(p.Offset)}
	if quant.Apart(p.Type) {
		w.Scales = slot.Add(p.ScalesOffset)
	}
	return w, bias
}

// FFN is the form that a layer's experts share: Down·Activation(Gate·x, Up·x), or without Gated,
// Down·Activation(Up·x, 1). The three types may differ.
type FFN struct {
	Gate, Up, Down Projection
	Gated          bool
	Activation     Activation
}

// Group is an expert that is present, with the pairs that chose it: Pairs[First : First+Count].
type Group struct {
	Slot         device.Ptr
	First, Count int
}

// Experts runs each group's expert on the tokens of its pairs, and writes pair p's unweighted
// result to row p of Out. It leaves the other rows alone. Rounding is as for [MatMul].
//
// A layer may take several Experts, one for each wave of groups.
type Experts struct {
	FFN          *FFN
	Groups       []Group
	Pairs        device.Ptr // (Tokens·TopK) int32; optional: 0, 1, 2, …
	X            device.Ptr // (Tokens, Up.Cols)
	Out          device.Ptr // (Tokens·TopK, Down.Rows)
	Tokens, TopK int
	Exact        bool
	Decode       bool
}

// Combine sums each token's pairs, weighted and in order, and then adds the shared expert's result
// times σ(SharedGate).
type Combine struct {
	Results             device.Ptr // (Tokens·TopK, Width)
	Weights             device.Ptr // (Tokens, TopK), optional: ones
	Shared              device.Ptr // (Tokens, Width), optional
	SharedGate          device.Ptr // (Tokens), optional: no gate
	Out                 device.Ptr // (Tokens, Width)
	Tokens, TopK, Width int        // TopK may be zero
}

func (*KeepColumns) op() {}
func (*Route) op()       {}
func (*Experts) op()     {}
func (*Combine) op()     {}

// SameEverywhere reports whether every backend decodes such experts to the same bits, those that
// package arithmetic defines.
func SameEverywhere(f *FFN, exact bool) bool {
	rounds := func(p Projection) bool { return quant.BlockValues(p.Type) > 1 }
	return !exact && f.Activation.Function != GELU && rounds(f.Up) && rounds(f.Down) && (!f.Gated || rounds(f.Gate))
}
