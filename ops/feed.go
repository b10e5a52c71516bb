package ops

import (
	"fmt"
	"slices"

	"github.com/pkg/errors"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"
)

// A Feed is an input whose first dimension may change between runs, which gorgonia.Let forbids. It
// lets one graph serve a prompt and then single tokens. This package's ops and stock elementwise
// ops follow the change; other stock ops, such as Mul, keep the shape they were built for.
type Feed struct {
	node  *gorgonia.Node
	shape tensor.Shape
	value *tensor.Dense
}

// NewFeed adds a feed of floats or integers to g. Its node has the given shape.
func NewFeed(g *gorgonia.ExprGraph, dtype tensor.Dtype, shape ...int) (*Feed, error) {
	if len(shape) == 0 || slices.Min(shape) < 0 || !isFloat(dtype) && !isInt(dtype) {
		return nil, errors.Errorf("Feed: cannot hold %v of shape %v", dtype, shape)
	}
	shape = slices.Clone(shape)
	// Every op needs an input. An integer one has no gradient.
	anchor := gorgonia.NewScalar(g, tensor.Int, gorgonia.WithName(fmt.Sprint("feed ", lastID.Add(1))), gorgonia.WithValue(0))
	f := &Feed{shape: shape}
	var err error
	f.node, err = apply(&op{
		name: "Feed", dtype: dtype, feed: f,
		shape: func([]tensor.Shape) (tensor.Shape, error) { return shape, nil },
		eval:  func([]gorgonia.Value) (gorgonia.Value, error) { return f.get() },
	}, anchor)
	return f, err
}

// Node returns the node that yields what was last Set.
func (f *Feed) Node() *gorgonia.Node { return f.node }

// Set makes t the value of the runs to come, each of which reads it anew. A run fails if t differs
// from the feed in its type, or in any dimension but the first.
func (f *Feed) Set(t *tensor.Dense) { f.value = t }

func (f *Feed) check() error {
	switch t := f.value; {
	case t == nil:
		return errors.New("no value has been set")
	case t.Dtype() != f.node.Dtype() || t.Dims() != len(f.shape) || !slices.Equal(t.Shape()[1:], f.shape[1:]):
		return errors.Errorf("the value is %v%v, but the feed is %v%v", t.Dtype(), t.Shape(), f.node.Dtype(), f.shape)
	}
	return nil
}

// get returns a copy of the value, since stock ops write into their operands.
func (f *Feed) get() (gorgonia.Value, error) {
	if err := f.check(); err != nil {
		return nil, err
	}
	t := f.value
	if elements(t.Shape()) == 0 {
		return tensor.New(tensor.WithShape(t.Shape()...), tensor.Of(t.Dtype())), nil
	}
	switch t.Dtype() {
	case tensor.Float32:
		return fresh(t, t.Float32s()), nil
	case tensor.Float64:
		return fresh(t, t.Float64s()), nil
	case tensor.Int32:
		return fresh(t, t.Int32s()), nil
	case tensor.Int64:
		return fresh(t, t.Int64s()), nil
	}
	return fresh(t, t.Ints()), nil
}

func fresh[T number](t *tensor.Dense, data []T) *tensor.Dense {
	return tensor.New(tensor.WithShape(t.Shape()...), tensor.WithBacking(slices.Clone(rowMajor(t, data))))
}
