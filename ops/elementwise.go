package ops

import (
	"math"

	"github.com/pkg/errors"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/moe"
	"github.com/sluice/sluice/ops/internal/exec"
)

// Add returns a + b, which have the same shape. If both are host values, it is gorgonia.Add.
func Add(a, b *gorgonia.Node) (*gorgonia.Node, error) {
	if a != nil && b != nil && deviceOf(a) == nil && deviceOf(b) == nil {
		return gorgonia.Add(a, b)
	}
	return applyToFloats(&op{name: "Add", shape: sameShapes, forward: binaryOp(kernel.Add), passThrough: true}, a, b)
}

func binaryOp(kind kernel.Arithmetic) func(exec.List, []value, value) {
	return func(l exec.List, in []value, out value) {
		l.Push(&kernel.Binary{Kind: kind, A: l.Ptr(in[0].buf), B: l.Ptr(in[1].buf), Out: l.Ptr(out.buf), N: elements(out.shape)})
	}
}

// Scale returns the device value x times factor.
func Scale(x *gorgonia.Node, factor float32) (*gorgonia.Node, error) {
	forward := scale(factor)
	return applyToFloats(&op{
		name: "Scale", settings: digest(factor), shape: sameShapes, forward: forward, linear: true,
		backward: func(q *exec.Queue, _ []value, grad value, out []value) { forward(q, []value{grad}, out[0]) },
	}, x)
}

// Clamp limits the device value x to ±limit.
func Clamp(x *gorgonia.Node, limit float32) (*gorgonia.Node, error) {
	if !(limit > 0) {
		return nil, errors.Errorf("Clamp: the limit must be positive, not %v", limit)
	}
	return applyToFloats(limiter("Clamp", limit, false), x)
}

// SoftCap returns limit·tanh(x/limit), for a device value x.
func SoftCap(x *gorgonia.Node, limit float32) (*gorgonia.Node, error) {
	if !(limit > 0 && limit <= math.MaxFloat32) {
		return nil, errors.Errorf("SoftCap: the limit must be positive and finite, not %v", limit)
	}
	return applyToFloats(limiter("SoftCap", limit, true), x)
}

func limiter(name string, limit float32, soft bool) *op {
	return &op{
		name: name, settings: digest(limit), shape: sameShapes, forward: scaleAs(kernel.Scale{Factor: 1, Limit: limit, Soft: soft}),
		backward: func(q *exec.Queue, in []value, grad value, out []value) {
			q.Push(&kernel.LimitBack{X: q.Ptr(in[0].buf), Grad: q.Ptr(grad.buf), Out: q.Ptr(out[0].buf), N: elements(in[0].shape), Limit: limit, Soft: soft})
		},
	}
}

func scale(factor float32) func(exec.List, []value, value) {
	return scaleAs(kernel.Scale{Factor: factor})
}

func scaleAs(rule kernel.Scale) func(exec.List, []value, value) {
	return func(l exec.List, in []value, out value) {
		k := rule
		k.X, k.Out, k.N = l.Ptr(in[0].buf), l.Ptr(out.buf), elements(out.shape)
		l.Push(&k)
	}
}

// SiLU returns x·σ(x), for a device value.
func SiLU(x *gorgonia.Node) (*gorgonia.Node, error) {
	return applyToFloats(&op{
		name: "SiLU", shape: sameShapes,
		forward: func(l exec.List, in []value, out value) {
			l.Push(&kernel.Activate{Activation: silu, Gate: l.Ptr(in[0].buf), Out: l.Ptr(out.buf), N: elements(out.shape)})
		},
		backward: func(q *exec.Queue, in []value, grad value, out []value) { siluBack(q, in[0], grad, out[0]) },
	}, x)
}

var silu = kernel.Activation{Function: kernel.SiLU}

func siluBack(q *exec.Queue, x, grad, out value) {
	q.Push(&kernel.ActivateBack{Activation: silu, Gate: q.Ptr(x.buf), Grad: q.Ptr(grad.buf), GateGrad: q.Ptr(out.buf), N: elements(x.shape)})
}

// SigmoidGate returns x·σ(gate), for device values of the same shape.
func SigmoidGate(x, gate *gorgonia.Node) (*gorgonia.Node, error) {
	return gated("SigmoidGate", kernel.Sigmoid, x, gate)
}

// SiLUGate returns x·gate·σ(gate), for device values of the same shape.
func SiLUGate(x, gate *gorgonia.Node) (*gorgonia.Node, error) {
	return gated("SiLUGate", kernel.SiLU, x, gate)
}

// Gate returns x·act(gate), for device values of the same shape and any activation that is not clamped.
func Gate(x, gate *gorgonia.Node, act moe.Activation) (*gorgonia.Node, error) {
	if act < moe.SiLU || act >= moe.ClampedSwiGLU {
		return nil, errors.Errorf("Gate: activation %d is none of SiLU, GELU, GELUTanh and ReLU", act)
	}
	return gated("Gate", exec.Function(act), x, gate)
}

func gated(name string, f kernel.Function, x, gate *gorgonia.Node) (*gorgonia.Node, error) {
	act := kernel.Activation{Function: f}
	return applyToFloats(&op{
		name: name, shape: sameShapes,
		forward: func(l exec.List, in []value, out value) {
			l.Push(&kernel.Activate{Activation: act, Up: l.Ptr(in[0].buf), Gate: l.Ptr(in[1].buf), Out: l.Ptr(out.buf), N: elements(out.shape)})
		},
		backward: func(q *exec.Queue, in []value, grad value, out []value) {
			q.Push(&kernel.ActivateBack{
				Activation: act, Up: q.Ptr(in[0].buf), Gate: q.Ptr(in[1].buf), Grad: q.Ptr(grad.buf),
				UpGrad: q.Ptr(out[0].buf), GateGrad: q.Ptr(out[1].buf), N: elements(in[0].shape),
			})
		},
	}, x, gate)
}

// Tail returns the last rows() rows of the device matrix x, or all if it has fewer. It asks when
// the node is made and at each run. It has no gradient.
func Tail(x *gorgonia.Node, rows func() int) (*gorgonia.Node, error) {
	return applyToFloats(&op{
		name: "Tail", varies: rows, selects: true,
		shape: func(in []tensor.Shape) (tensor.Shape, error) {
			if len(in[0]) != 2 {
				return nil, errors.Errorf("the input has shape %v, but must be a matrix", in[0])
			}
			return tensor.Shape{min(max(rows(), 0), in[0][0]), in[0][1]}, nil
		},
		forward: func(l exec.List, in []value, out value) {
			n := elements(out.shape)
			skipped := 4 * (elements(in[0].shape) - n)
			l.Push(&kernel.Scale{X: l.Ptr(in[0].buf).Add(skipped), Out: l.Ptr(out.buf), N: n, Factor: 1})
		},
	}, x)
}

// KeepColumns returns the device value x with −∞ in all but some columns, whose numbers each row of columns
// holds. Before [MoEFromLogits], it routes by a table that [Embed] looks up. It has no gradient.
func KeepColumns(x, columns *gorgonia.Node) (*gorgonia.Node, error) {
	return applyToFloats(&op{
		name: "KeepColumns",
		shape: func(in []tensor.Shape) (tensor.Shape, error) {
			if len(in[0]) != 2 || len(in[1]) != 2 || in[1][0] != in[0][0] || in[1][1] == 0 {
				return nil, errors.Errorf("the inputs have shapes %v and %v, but must be matrices of the same rows", in[0], in[1])
			}
			return in[0], nil
		},
		forward: func(l exec.List, in []value, out value) {
			l.Push(&kernel.KeepColumns{
				X: l.Ptr(in[0].buf), Columns: l.Ptr(in[1].buf), Out: l.Ptr(out.buf), Rows: out.tokens(), Width: out.width(), Count: in[1].width(),
			})
		},
	}, x, columns)
}
