package ops

import (
	"slices"

	"github.com/pkg/errors"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/ops/internal/exec"
)

var (
	_ tensor.Adder = (*Engine)(nil)
	_ tensor.Suber = (*Engine)(nil)
	_ tensor.Muler = (*Engine)(nil)
)

// Add returns a + b. Device values, and whole float32 tensors in the engine's memory, are added by
// the device. The sum of host tensors is in Go's memory, unless an option says where to put it.
func (e *Engine) Add(a, b tensor.Tensor, opts ...tensor.FuncOpt) (tensor.Tensor, error) {
	return e.binary(kernel.Add, tensor.StdEng{}.Add, a, b, opts)
}

// Sub returns a − b, in the way of Add.
func (e *Engine) Sub(a, b tensor.Tensor, opts ...tensor.FuncOpt) (tensor.Tensor, error) {
	return e.binary(kernel.Sub, tensor.StdEng{}.Sub, a, b, opts)
}

// Mul returns the elementwise product of a and b, in the way of Add.
func (e *Engine) Mul(a, b tensor.Tensor, opts ...tensor.FuncOpt) (tensor.Tensor, error) {
	return e.binary(kernel.Mul, tensor.StdEng{}.Mul, a, b, opts)
}

// AddScalar adds a scalar to a host tensor.
func (e *Engine) AddScalar(a tensor.Tensor, b any, leftTensor bool, opts ...tensor.FuncOpt) (tensor.Tensor, error) {
	return onHostOnly(a, func(a tensor.Tensor) (tensor.Tensor, error) {
		return tensor.StdEng{}.AddScalar(a, b, leftTensor, opts...)
	})
}

// SubScalar subtracts a scalar from a host tensor, or the tensor from it.
func (e *Engine) SubScalar(a tensor.Tensor, b any, leftTensor bool, opts ...tensor.FuncOpt) (tensor.Tensor, error) {
	return onHostOnly(a, func(a tensor.Tensor) (tensor.Tensor, error) {
		return tensor.StdEng{}.SubScalar(a, b, leftTensor, opts...)
	})
}

// MulScalar multiplies a host tensor by a scalar.
func (e *Engine) MulScalar(a tensor.Tensor, b any, leftTensor bool, opts ...tensor.FuncOpt) (tensor.Tensor, error) {
	return onHostOnly(a, func(a tensor.Tensor) (tensor.Tensor, error) {
		return tensor.StdEng{}.MulScalar(a, b, leftTensor, opts...)
	})
}

// onHostOnly has the standard engine compute on a. That clones its operand with the operand's
// engine, so it gets a twin: the clone would be pinned memory that nobody frees.
func onHostOnly(a tensor.Tensor, f func(tensor.Tensor) (tensor.Tensor, error)) (tensor.Tensor, error) {
	dense, ok := a.(*tensor.Dense)
	if !ok {
		return nil, errOnDevice
	}
	twin := dense.ShallowClone()
	tensor.WithEngine(tensor.StdEng{})(twin)
	result, err := f(twin)
	if result == tensor.Tensor(twin) {
		result = a
	}
	return result, err
}

type standardBinary func(a, b tensor.Tensor, opts ...tensor.FuncOpt) (tensor.Tensor, error)

func (e *Engine) binary(kind kernel.Arithmetic, standard standardBinary, a, b tensor.Tensor, opts []tensor.FuncOpt) (tensor.Tensor, error) {
	if t, ok := a.(*deviceTensor); ok { // a value is never rewritten, whatever the options allow
		return t.derive(binaryOp(kind), gorgonia.Value(b))
	}
	if isOnDevice(b) {
		return nil, errOnDevice
	}
	o := tensor.ParseFuncOpts(opts...)
	dst := o.Reuse()
	if dst == nil && !o.Safe() {
		dst = a
	}
	op := &kernel.Binary{Kind: kind, A: e.addressable(a, a), B: e.addressable(b, a), Out: e.addressable(dst, a), N: a.Size()}
	if op.A == 0 || op.B == 0 || dst != nil && op.Out == 0 || o.Incr() != nil {
		return onHostOnly(a, func(a tensor.Tensor) (tensor.Tensor, error) { return standard(a, b, opts...) })
	}
	err := e.do(func(q *exec.Queue) {
		if dst != nil {
			q.Push(op)
			return
		}
		out := newValue(q, a.Shape())
		defer out.release()
		op.Out = q.Ptr(out.buf)
		q.Push(op)
		dst = newHost(out.floats(q), out.shape, tensor.Float32).(tensor.Tensor)
	})
	return dst, errors.WithStack(err)
}

// addressable returns the address at which a kernel finds t, or zero unless t is a whole float32
// tensor in the engine's memory, with the shape of like.
func (e *Engine) addressable(t, like tensor.Tensor) device.Ptr {
	d, ok := t.(*tensor.Dense)
	if !ok || d.Dtype() != tensor.Float32 || d.IsMaterializable() || d.IsMasked() || !e.WorksWith(d.DataOrder()) ||
		d.Dims() == 0 || d.Size() == 0 || !slices.Equal(d.Shape(), like.Shape()) {
		return 0
	}
	if block, ok := e.block(d); ok {
		return block.Ptr
	}
	return 0
}
