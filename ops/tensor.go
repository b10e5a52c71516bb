package ops

import (
	"fmt"
	"io"

	"github.com/pkg/errors"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/ops/internal/exec"
)

// ErrStale means that a device value was used after the machine had freed it. Nodes keep their
// last value, but only that of a [Download] outlives the run.
var ErrStale = errors.New("the device value has been freed: use ops.Download to keep it")

// A deviceTensor is a value on the device, as Gorgonia sees it.
//
// Gorgonia replaces the engine of every bare *tensor.Dense, hence the wrapper. The Dense inside has
// a shape and a type but no memory, so no stock code can come by a device address. Every method
// that would reach for that memory is overridden.
type deviceTensor struct {
	*tensor.Dense
	value
	rt      *Runtime
	machine *Machine // nil once the value has been freed
}

// header returns the Dense of a device value.
func (rt *Runtime) header(dtype tensor.Dtype, shape tensor.Shape) *tensor.Dense {
	h := new(tensor.Dense)
	tensor.Of(dtype)(h)
	tensor.WithShape(shape...)(h)
	tensor.WithEngine(rt.engine)(h)
	return h
}

func (t *deviceTensor) check() error {
	if t.machine == nil {
		return ErrStale
	}
	return nil
}

func (t *deviceTensor) free() {
	if t.machine != nil {
		t.release()
		t.machine = nil
	}
}

var errOnDevice = errors.New("the value is on the device: use ops.Download first")

func (t *deviceTensor) Format(s fmt.State, _ rune) { fmt.Fprint(s, t.String()) }

func (t *deviceTensor) String() string {
	return fmt.Sprintf("%v%v on %s", t.Dtype(), t.shape, t.rt.Info().Name)
}

func (t *deviceTensor) Uintptr() uintptr           { return 0 }
func (t *deviceTensor) MemSize() uintptr           { return uintptr(4 * elements(t.shape)) }
func (t *deviceTensor) Materialize() tensor.Tensor { return t }
func (t *deviceTensor) IsNativelyAccessible() bool { return false }
func (t *deviceTensor) Reshape(...int) error       { return errOnDevice }
func (t *deviceTensor) T(...int) error             { return errOnDevice }
func (t *deviceTensor) Transpose() error           { return errOnDevice }
func (t *deviceTensor) At(...int) (any, error)     { return nil, errOnDevice }
func (t *deviceTensor) SetAt(any, ...int) error    { return errOnDevice }
func (t *deviceTensor) Memset(any) error           { return errOnDevice }
func (t *deviceTensor) GobEncode() ([]byte, error) { return nil, errOnDevice }
func (t *deviceTensor) WriteNpy(io.Writer) error   { return errOnDevice }
func (t *deviceTensor) Data() any                  { return nil }

func (t *deviceTensor) Slice(...tensor.Slice) (tensor.View, error) { return nil, errOnDevice }

// Apply serves the one stock unary op that a Machine admits: negation, which the gradient of a
// stock Sub is made of.
func (t *deviceTensor) Apply(any, ...tensor.FuncOpt) (tensor.Tensor, error) {
	if t.check() != nil || !t.machine.negating() {
		return nil, errOnDevice
	}
	return t.derive(scale(-1))
}

// derive computes a stock op's result from t and others, as the machine's next step.
func (t *deviceTensor) derive(forward func(exec.List, []value, value), others ...gorgonia.Value) (tensor.Tensor, error) {
	if err := t.check(); err != nil {
		return nil, err
	}
	o := &op{rt: t.rt, dtype: t.Dtype(), place: onDevice, shape: sameShapes, forward: forward, machine: t.machine}
	result, err := t.machine.advance(nil, func() (gorgonia.Value, error) {
		return o.evaluate(append([]gorgonia.Value{t}, others...))
	})
	if err != nil {
		return nil, err
	}
	return result.(*deviceTensor), nil
}

// Upload moves x to the device of rt, where it and all that is computed from it stay until
// [Download]. The graph must run on a [Machine].
func Upload(x *gorgonia.Node, rt *Runtime) (*gorgonia.Node, error) {
	if rt == nil {
		return nil, errors.New("Upload: the runtime is nil")
	}
	return apply(&op{name: "Upload", rt: rt, place: onDevice, shape: sameShapes, passThrough: true}, x)
}

// Download returns a host copy of the device value x.
func Download(x *gorgonia.Node) (*gorgonia.Node, error) {
	return applyToFloats(&op{name: "Download", place: onHost, shape: sameShapes, passThrough: true}, x)
}

// DownloadInPlace is [Download] into memory that the next run overwrites. For a language model's
// logits, that saves a large allocation at every token.
func DownloadInPlace(x *gorgonia.Node) (*gorgonia.Node, error) {
	return applyToFloats(&op{name: "Download", place: onHost, shape: sameShapes, passThrough: true, inPlace: true}, x)
}
