package ops

import (
	"slices"
	"unsafe"

	"github.com/pkg/errors"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/moe/train"
)

// Tensors returns trainable nodes as a [train.Store] takes them, to step, save or restore. The nodes
// must hold tensors or scalars of float32 or float64, and are known by their names. The results share
// memory with the nodes' values and gradients as they are now, so ask again after each run.
func Tensors(nodes ...*gorgonia.Node) ([]train.Tensor, error) {
	tensors := make([]train.Tensor, len(nodes))
	for i, n := range nodes {
		if n == nil {
			return nil, errors.New("Tensors: a node is nil")
		}
		t := train.Tensor{Name: n.Name(), Shape: slices.Clone(n.Shape())}
		if t.Values, t.Values64 = ownFloats(n.Value()); t.Values == nil && t.Values64 == nil {
			return nil, errors.Errorf("Tensors: %s must hold float32 or float64, as a scalar or a *tensor.Dense that is neither a view nor transposed", n.Name())
		}
		if grad, err := n.Grad(); err == nil { // before the first run there is none
			t.Grad, t.Grad64 = ownFloats(grad)
		}
		tensors[i] = t
	}
	return tensors, nil
}

// ownFloats returns v's memory as its own type, if that is floats in row-major order.
func ownFloats(v gorgonia.Value) ([]float32, []float64) {
	switch v := v.(type) {
	case *gorgonia.F32:
		return unsafe.Slice((*float32)(v), 1), nil
	case *gorgonia.F64:
		return nil, unsafe.Slice((*float64)(v), 1)
	case *tensor.Dense:
		switch {
		case v == nil || v.IsMaterializable() || v.DataOrder().IsColMajor():
		case v.Dtype() == tensor.Float32:
			return v.Float32s(), nil
		case v.Dtype() == tensor.Float64:
			return nil, v.Float64s()
		}
	}
	return nil, nil
}
