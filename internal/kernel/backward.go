package kernel

import "github.com/sluice/sluice/device"

// The operations here make up backward passes. They compute in float32, unless they say otherwise.

// MatMulBack computes Out = Grad·W, the gradient of a [MatMul]'s input, or with Accumulate adds
// that to Out. Without Exact, a GPU may round both sides to 16 bits for anything but F32 weights.
type MatMulBack struct {
	W          Matrix
	Grad       device.Ptr // (Tokens, Rows)
	Out        device.Ptr // (Tokens, Cols)
	Tokens     int
	Accumulate bool
	Exact      bool
}

// Outer computes Out = Gradᵀ·X, the gradient of a [MatMul]'s weights.
type Outer struct {
	Grad               device.Ptr // (Tokens, Rows)
	X                  device.Ptr // (Tokens, Cols); optional if Cols is 1: ones, for a bias
	Out                device.Ptr // (Rows, Cols)
	Tokens, Rows, Cols int
}

// HeadMatMulBack is [MatMulBack] for a [HeadMatMul].
type HeadMatMulBack struct {
	W             Matrix
	Grad          device.Ptr // (Tokens, Heads, Rows/Heads)
	Out           device.Ptr // (Tokens, Heads, Cols)
	Tokens, Heads int
	Accumulate    bool
}

// HeadOuter computes the gradient of a [HeadMatMul]'s weights.
type HeadOuter struct {
	Grad                      device.Ptr // (Tokens, Heads, Rows/Heads)
	X                         device.Ptr // (Tokens, Heads, Cols)
	Out                       device.Ptr // (Rows, Cols)
	Tokens, Heads, Rows, Cols int
}

// LimitBack computes the gradient of the input of a [Scale] that only limits.
type LimitBack struct {
	X, Grad, Out device.Ptr // (N)
	N            int
	Limit        float32
	Soft         bool
}

// CrossEntropy computes each row's loss, −log softmax(Logits)[target], after any soft cap as in [Scale].
// With Back it also replaces the logits by the gradient of Factor times that loss, and otherwise leaves them undefined.
type CrossEntropy struct {
	Logits      device.Ptr // (Rows, Width)
	Targets     device.Ptr // (Rows) int32
	Losses      device.Ptr // (Rows)
	Rows, Width int
	Cap, Factor float32
	Back        bool
}

// ActivateBack computes the gradients of an [Activate]'s inputs.
type ActivateBack struct {
	Activation           Activation
	Gate, Grad, GateGrad device.Ptr // (N)
	Up, UpGrad           device.Ptr // (N), optional together
	N                    int
}

// RMSNormBack computes the gradient of an [RMSNorm]'s input.
type RMSNormBack struct {
	X, Grad, Out device.Ptr // (Rows, Width)
	Weight       device.Ptr // (Width)
	Rows, Width  int
	Eps          float32
}

// Gather computes Out[i] = X[p/Divisor] · Factors[p] for each row i, with p = Index[i].
type Gather struct {
	X                    device.Ptr // (any, Width)
	Index                device.Ptr // (Rows) int32; optional: 0, 1, 2, …
	Factors              device.Ptr // optional: ones
	Out                  device.Ptr // (Rows, Width)
	Rows, Width, Divisor int
}

// Scatter copies row i of X to row Index[i] of Out. The indices are distinct.
type Scatter struct {
	X           device.Ptr // (Rows, Width)
	Index       device.Ptr // (Rows) int32
	Out         device.Ptr // (any, Width)
	Rows, Width int
}

// RowDot computes Out[i] = A[i]·B[i].
type RowDot struct {
	A, B        device.Ptr // (Rows, Width)
	Out         device.Ptr // (Rows)
	Rows, Width int
}

// RouteBack computes the gradient of a [Route]'s logits from that of its weights.
type RouteBack struct {
	Routing      Routing
	Logits       device.Ptr // (Tokens, Experts)
	ExpertScales device.Ptr // (Experts), optional
	IDs          device.Ptr // (Tokens, TopK) int32
	Grad         device.Ptr // (Tokens, TopK)
	Out          device.Ptr // (Tokens, Experts)
	Tokens       int
}

func (*MatMulBack) op()     {}
func (*HeadMatMulBack) op() {}
func (*HeadOuter) op()      {}
func (*LimitBack) op()      {}
func (*CrossEntropy) op()   {}
func (*Outer) op()          {}
func (*ActivateBack) op()   {}
func (*RMSNormBack) op()    {}
func (*Gather) op()         {}
func (*Scatter) op()        {}
func (*RowDot) op()         {}
func (*RouteBack) op()      {}
