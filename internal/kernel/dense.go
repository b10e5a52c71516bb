package kernel

import (
	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/format/quant"
)

// Matrix is Rows rows of Cols values each, packed as GGUF packs them. Cols is any multiple of the
// type's block. Data is aligned to 16 bytes, and readable up to the next multiple of 16; a CPU's
// experts may also lie in a file, at any address. No operation writes a quantised matrix that is decoded
// with, so a kernel may read it before those ahead have ended.
//
// [Embed], [HeadMatMul] and its gradient take no type that keeps its scales apart.
type Matrix struct {
	Type       quant.Type
	Rows, Cols int
	Data       device.Ptr
	Scales     device.Ptr // the table of a type that keeps them apart; aligned and readable as Data is
}

// Embed copies row IDs[t] of Table, decoded, to row t of Out.
type Embed struct {
	Table  Matrix
	IDs    device.Ptr // (Tokens) int32
	Out    device.Ptr // (Tokens, Cols)
	Tokens int
}

// MatMul computes Out = X·Wᵀ + Bias.
//
// Without Exact, a backend may round X to 8 bits for quantised weights, and a GPU may round both
// sides of a prompt to 16 bits for anything but F32 weights.
type MatMul struct {
	W      Matrix
	Bias   device.Ptr // (Rows), optional
	X      device.Ptr // (Tokens, Cols)
	Out    device.Ptr // (Tokens, Rows)
	Tokens int
	Exact  bool
	Decode bool
}

// AddProduct is a [MatMul] that adds its result to Out. W is the second factor of an adapter: F32, with few
// columns, and no bias.
type AddProduct struct{ MatMul }

// HeadMatMul multiplies each head of X by a matrix of its own, in float32: Out[t,h] = X[t,h]·W[h]ᵀ.
// W holds those matrices one after another, and has at most MaxHeadDim columns.
type HeadMatMul struct {
	W             Matrix
	X             device.Ptr // (Tokens, Heads, Cols)
	Out           device.Ptr // (Tokens, Heads, Rows/Heads)
	Tokens, Heads int
}

// RMSNorm computes Out = X / √(mean(X²) + Eps) · Weight, row by row.
type RMSNorm struct {
	X, Out      device.Ptr // (Rows, Width)
	Weight      device.Ptr // (Width)
	Rows, Width int
	Eps         float32
}

// Arithmetic is an operation on two numbers.
type Arithmetic int

// The operations of [Binary].
const (
	Add Arithmetic = iota
	Sub
	Mul
)

// Binary computes Out = A ∘ B, element by element. Out may be A or B.
type Binary struct {
	Kind      Arithmetic
	A, B, Out device.Ptr // (N)
	N         int
}

// Scale computes Out = X · Factor, and then clamps it to ±Limit if Limit is positive.
type Scale struct {
	X, Out        device.Ptr // (N)
	N             int
	Factor, Limit float32
	Soft          bool // y is limited to Limit·tanh(y/Limit)
}

// Function is a nonlinearity.
type Function int

// The nonlinearities, with what each makes of a gate g and an up value u.
const (
	SiLU     Function = iota // g·σ(g)·u
	GELU                     // g·Φ(g)·u, by erf
	GELUTanh                 // GELU by the tanh approximation
	ReLU                     // max(g, 0)·u
	// ClampedSwiGLU is gpt-oss's: g′·σ(Alpha·g′)·(u′+1), with g′ = min(g, Limit) and u′ = u
	// clamped to ±Limit.
	ClampedSwiGLU
	Sigmoid     // σ(g)·u
	ClampedSiLU // g′·σ(g′)·u′
)

// Activation is a nonlinearity with its constants.
type Activation struct {
	Function     Function
	Alpha, Limit float32
}

// Activate computes Out = Activation(Gate, Up), element by element.
type Activate struct {
	Activation Activation
	Gate, Out  device.Ptr // (N)
	Up         device.Ptr // (N), optional: ones
	N          int
}

// A Candidate is one of a row's values, with its column.
type Candidate struct {
	Index int32
	Value float32
}

// TopK finds the K largest values of each row, largest first. Ties go to the lower index, and NaN
// ranks above everything, so that it does not go unnoticed.
type TopK struct {
	X              device.Ptr // (Rows, Width)
	Out            device.Ptr // (Rows, K) Candidate
	Rows, Width, K int        // K is at most Width and MaxCandidates
}

func (*TopK) op()       {}
func (*Embed) op()      {}
func (*MatMul) op()     {}
func (*HeadMatMul) op() {}
func (*RMSNorm) op()    {}
func (*Binary) op()     {}
func (*Scale) op()      {}
func (*Activate) op()   {}
