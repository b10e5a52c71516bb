package ops

import (
	"slices"

	"github.com/pkg/errors"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/moe/train"
)

// Tensors returns trainable nodes as a [train.Store] takes them, to step, save or restore. The nodes
// must hold float32 tensors, and are known by their names. The results share memory with the nodes'
// values and gradients as they are now, so ask again after each run.
func Tensors(nodes ...*gorgonia.Node) ([]train.Tensor, error) {
	tensors := make([]train.Tensor, len(nodes))
	for i, n := range nodes {
		if n == nil {
			return nil, errors.New("Tensors: a node is nil")
		}
		t := train.Tensor{Name: n.Name(), Shape: slices.Clone(n.Shape()), Values: ownFloats(n.Value())}
		if t.Values == nil {
			return nil, errors.Errorf("Tensors: %s must hold a float32 *tensor.Dense that is neither a view nor transposed", n.Name())
		}
		if grad, err := n.Grad(); err == nil { // before the first run there is none
			t.Grad = ownFloats(grad)
		}
		tensors[i] = t
	}
	return tensors, nil
}

// ownFloats returns v's memory, if that is its float32 values in row-major order.
func ownFloats(v gorgonia.Value) []float32 {
	t, ok := v.(*tensor.Dense)
	if !ok || t == nil || t.Dtype() != tensor.Float32 || t.IsMaterializable() || t.DataOrder().IsColMajor() {
		return nil
	}
	return t.Float32s()
}
