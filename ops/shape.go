package ops

import (
	"slices"

	"github.com/pkg/errors"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"
)

// elements returns how many values a shape holds: one, for a scalar's.
func elements(shape tensor.Shape) int {
	n := 1
	for _, d := range shape {
		n *= d
	}
	return n
}

// withWidth returns shape with its last dimension replaced.
func withWidth(shape tensor.Shape, width int) tensor.Shape {
	shape = slices.Clone(shape)
	shape[len(shape)-1] = width
	return shape
}

func checkWidth(what string, shape tensor.Shape, width int) error {
	if len(shape) == 0 || shape[len(shape)-1] != width {
		return errors.Errorf("%s has shape %v, but its last dimension must be %d", what, shape, width)
	}
	return nil
}

// checkRuns requires that the last dimension is a whole number of runs of n values.
func checkRuns(what string, shape tensor.Shape, n int) error {
	if len(shape) == 0 || shape[len(shape)-1] == 0 || shape[len(shape)-1]%n != 0 {
		return errors.Errorf("%s has shape %v, but its last dimension must be a multiple of %d", what, shape, n)
	}
	return nil
}

// checkBeside requires a row of the given width for each token of x.
func checkBeside(what string, shape, x tensor.Shape, width int) error {
	if len(x) == 0 || len(shape) == 0 || shape[len(shape)-1] != width || elements(shape) != width*elements(x[:len(x)-1]) {
		return errors.Errorf("%s has shape %v, but must have %d values for each token of %v", what, shape, width, x)
	}
	return nil
}

// sameShapes is the shape rule of elementwise ops.
func sameShapes(in []tensor.Shape) (tensor.Shape, error) {
	for _, shape := range in {
		if len(shape) == 0 {
			return nil, errors.New("an input is a scalar, not a tensor")
		}
		if !slices.Equal(shape, in[0]) && !shape.Eq(in[0]) {
			return nil, errors.Errorf("shapes %v and %v differ", in[0], shape)
		}
	}
	return in[0], nil
}

// applyToFloats is apply for an op whose inputs are all floats.
func applyToFloats(o *op, inputs ...*gorgonia.Node) (*gorgonia.Node, error) {
	if err := checkTypes("float32 or float64", isFloat, inputs...); err != nil {
		return nil, errors.Wrap(err, o.name)
	}
	return apply(o, inputs...)
}

func checkTypes(want string, ok func(tensor.Dtype) bool, nodes ...*gorgonia.Node) error {
	for _, n := range nodes {
		if n != nil && n.Type() != nil && !ok(n.Dtype()) {
			return errors.Errorf("%s is %v, but must be %s", n.Name(), n.Dtype(), want)
		}
	}
	return nil
}
