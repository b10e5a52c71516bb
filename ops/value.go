package ops

import (
	"math"

	"github.com/pkg/errors"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/ops/internal/exec"
)

// A value is an op's operand or result. It is never written twice, so values may share a buffer.
type value struct {
	shape tensor.Shape
	buf   *exec.Buffer // float32; nil if there are none
	ids   *[]int32     // integers stay on the host, which has to check them; a plan finds each run's here
	// selected says that the rows come from [Outputs]. They count as decoded, so that a head gives the
	// same bits for one row as for all.
	selected bool
}

func newValue(l exec.List, shape tensor.Shape) value {
	return value{shape: shape, buf: l.Alloc(4 * elements(shape))}
}

func (v value) retain() value {
	v.buf.Retain()
	return v
}

func (v value) release() { v.buf.Release() }

// tokens returns the product of all dimensions but the last.
func (v value) tokens() int { return elements(v.shape[:len(v.shape)-1]) }

func (v value) width() int { return v.shape[len(v.shape)-1] }

// importValue returns a reference to v on the device, uploading it if need be.
func importValue(q *exec.Queue, v gorgonia.Value) value {
	if t, ok := v.(*deviceTensor); ok {
		if q.Fail(t.check()); q.Err() != nil {
			return value{}
		}
		return t.retain()
	}
	if isInt(v.Dtype()) {
		ids, err := hostInts(nil, v)
		q.Fail(err)
		return value{shape: v.Shape().Clone(), ids: &ids}
	}
	floats, err := hostFloats(v)
	q.Fail(err)
	out := newValue(q, v.Shape().Clone())
	q.Upload(q.Ptr(out.buf), exec.Bytes(floats))
	return out
}

// floats returns a host copy of v.
func (v value) floats(q *exec.Queue) []float32 {
	floats := make([]float32, elements(v.shape))
	q.Download(exec.Bytes(floats), q.Ptr(v.buf))
	return floats
}

// newHost returns floats as a value of the given shape and float type.
func newHost(floats []float32, shape tensor.Shape, dtype tensor.Dtype) gorgonia.Value {
	switch {
	case len(shape) == 0 && dtype == tensor.Float64:
		return gorgonia.NewF64(float64(floats[0]))
	case len(shape) == 0:
		return gorgonia.NewF32(floats[0])
	case len(floats) == 0:
		return tensor.New(tensor.WithShape(shape...), tensor.Of(dtype))
	case dtype == tensor.Float64:
		return tensor.New(tensor.WithShape(shape...), tensor.WithBacking(convert[float64](floats)))
	}
	return tensor.New(tensor.WithShape(shape...), tensor.WithBacking(floats))
}

// hostFloats returns v's elements in row-major order. The result may share v's memory.
func hostFloats(v gorgonia.Value) ([]float32, error) {
	if elements(v.Shape()) == 0 {
		return nil, nil
	}
	switch data := v.Data().(type) {
	case []float32:
		return rowMajor(v, data), nil
	case []float64:
		return convert[float32](rowMajor(v, data)), nil
	case float32:
		return []float32{data}, nil
	case float64:
		return []float32{float32(data)}, nil
	}
	return nil, errors.Errorf("a %T of %v is not a dense tensor of floats", v, v.Dtype())
}

// hostInts appends v's elements in row-major order.
func hostInts(dst []int32, v gorgonia.Value) ([]int32, error) {
	if elements(v.Shape()) == 0 {
		return dst, nil
	}
	switch data := v.Data().(type) {
	case []int:
		return narrow(dst, rowMajor(v, data)...)
	case []int32:
		return narrow(dst, rowMajor(v, data)...)
	case []int64:
		return narrow(dst, rowMajor(v, data)...)
	case int:
		return narrow(dst, data)
	case int32:
		return narrow(dst, data)
	case int64:
		return narrow(dst, data)
	}
	return nil, errors.Errorf("a %T of %v is not a dense tensor of integers", v, v.Dtype())
}

func narrow[T int | int32 | int64](dst []int32, ids ...T) ([]int32, error) {
	for _, id := range ids {
		if id < math.MinInt32 || id > math.MaxInt32 {
			return nil, errors.Errorf("id %d does not fit in 32 bits", id)
		}
		dst = append(dst, int32(id))
	}
	return dst, nil
}

type number interface {
	float32 | float64 | int | int32 | int64
}

func convert[To, From number](from []From) []To {
	to := make([]To, len(from))
	for i, x := range from {
		to[i] = To(x)
	}
	return to
}

// rowMajor returns the elements of v, whose memory is data, undoing slicing and transposition.
func rowMajor[T number](v gorgonia.Value, data []T) []T {
	t, ok := v.(*tensor.Dense)
	if !ok || !t.IsMaterializable() && t.DataOrder().IsRowMajor() {
		return data
	}
	out := make([]T, 0, elements(t.Shape()))
	walk(t, func(at int) { out = append(out, data[at]) })
	return out
}

// walk visits the places of t's elements in its memory, in row-major order.
func walk(t *tensor.Dense, visit func(at int)) {
	shape, strides := t.Shape(), t.Strides()
	var descend func(dim, at int)
	descend = func(dim, at int) {
		if dim == len(shape) {
			visit(at)
			return
		}
		stride := 1
		if len(strides) > 0 { // a vector may have one stride for two dimensions
			stride = strides[min(dim, len(strides)-1)]
		}
		for i := range shape[dim] {
			descend(dim+1, at+i*stride)
		}
	}
	descend(0, 0)
}

// accumulate adds x, which is fresh, to sum, which has its shape and type but any layout.
func accumulate(sum, x *tensor.Dense) {
	if sum.Dtype() == tensor.Float64 {
		addTo(sum, sum.Float64s(), x.Float64s())
	} else {
		addTo(sum, sum.Float32s(), x.Float32s())
	}
}

func addTo[T number](t *tensor.Dense, data, x []T) {
	walk(t, func(at int) {
		data[at] += x[0]
		x = x[1:]
	})
}

func isFloat(t tensor.Dtype) bool { return t == tensor.Float32 || t == tensor.Float64 }

func isInt(t tensor.Dtype) bool { return t == tensor.Int || t == tensor.Int32 || t == tensor.Int64 }
