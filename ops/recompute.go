package ops

import (
	"slices"

	"github.com/pkg/errors"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/ops/internal/exec"
)

// Recompute returns f(x), for a device value x, and keeps none of the values in between. The backward pass
// computes them again, so a model that has each layer in a Recompute holds one layer's at a time.
//
// It calls f once, with a stand-in for x in a graph of its own. So f can use only that, and this package's
// ops on device values. Their sequences must be a [Packing].
func Recompute(x *gorgonia.Node, f func(x *gorgonia.Node) (*gorgonia.Node, error)) (*gorgonia.Node, error) {
	if x == nil || deviceOf(x) == nil || !isFloat(x.Dtype()) || x.Dims() == 0 {
		return nil, errors.Errorf("Recompute: input %v must be a tensor of floats on the device: see ops.Upload", x)
	}
	standIn, err := Upload(gorgonia.NewTensor(gorgonia.NewGraph(), x.Dtype(), x.Dims(), gorgonia.WithShape(x.Shape()...), gorgonia.WithName("x")), deviceOf(x))
	if err != nil {
		return nil, err
	}
	y, err := f(standIn)
	if err != nil {
		return nil, err
	}
	s := subgraph{{}}
	if _, err := s.add(y, map[*gorgonia.Node]int{standIn: 0}); err != nil {
		return nil, errors.Wrap(err, "Recompute")
	}
	o := &op{name: "Recompute", shape: s.shape, compute: s.forward, backward: s.backward}
	for _, in := range s[1:] {
		o.settings, o.learns = digest([2]uint64{o.settings, in.op.settings}), o.learns || in.op.learns
		if in.op.checkDifferentiable() != nil {
			o.backward, o.lacking = nil, in.op.name
		}
	}
	return apply(o, x)
}

// A subgraph is instructions in order. The first stands for its input, and the last gives its result.
type subgraph []instruction

// add appends what computes n, unless it has a place already, and returns that.
func (s *subgraph) add(n *gorgonia.Node, places map[*gorgonia.Node]int) (int, error) {
	if place, ok := places[n]; ok {
		return place, nil
	}
	if n == nil || classify(n) != ours || deviceOf(n) == nil || n.Op().(*op).eval != nil {
		return 0, errors.Errorf("%v is neither the input, nor made from it by this package's ops on the device", n)
	}
	in := instruction{op: n.Op().(*op)}
	if _, packed := in.op.sequences.(*Packing); in.op.sequences != nil && !packed {
		return 0, errors.Errorf("%s would advance its KV caches twice: give it a Packing", in.op.name)
	}
	for _, operand := range in.op.inputs {
		place, err := s.add(operand, places)
		if err != nil {
			return 0, err
		}
		in.operands = append(in.operands, place)
	}
	places[n], *s = len(*s), append(*s, in)
	return places[n], nil
}

func (s subgraph) shapes(input tensor.Shape) (shapes []tensor.Shape, err error) {
	shapes = make([]tensor.Shape, len(s))
	shapes[0] = input
	for i := 1; i < len(s) && err == nil; i++ {
		shapes[i], err = s[i].op.shape(pick(shapes, s[i].operands))
		err = errors.Wrap(err, s[i].op.name)
	}
	return shapes, err
}

func (s subgraph) shape(in []tensor.Shape) (tensor.Shape, error) {
	shapes, err := s.shapes(in[0])
	return shapes[len(s)-1], err
}

func pick[T any](all []T, places []int) []T {
	picked := make([]T, len(places))
	for i, place := range places {
		picked[i] = all[place]
	}
	return picked
}

// compute returns the values that are kept, and the others as bare shapes. It skips those that lead to none
// of the first.
func (s subgraph) compute(q *exec.Queue, x value, kept []bool) []value {
	q.Flush() // which lets go of what the last layer held
	lastRead := make([]int, len(s))
	for i, in := range slices.Backward(s) {
		for _, operand := range in.operands {
			if kept[i] || lastRead[i] > 0 {
				lastRead[operand] = max(lastRead[operand], i)
			}
		}
	}
	shapes, _ := s.shapes(x.shape) // the op has checked them
	values := make([]value, len(s))
	values[0] = x.retain()
	for i := 1; i < len(s) && q.Err() == nil; i++ {
		if values[i].shape = shapes[i]; !kept[i] && lastRead[i] == 0 {
			continue
		}
		values[i] = s[i].op.list(q, pick(values, s[i].operands))
		for _, operand := range s[i].operands {
			if lastRead[operand] == i && !kept[operand] {
				values[operand].drop()
			}
		}
		q.Settle()
	}
	return values
}

func (s subgraph) forward(q *exec.Queue, in []value, out value) {
	kept := make([]bool, len(s))
	kept[len(s)-1] = true
	values := s.compute(q, in[0], kept)
	defer dropAll(values)
	copyValue(q, out, values[len(s)-1])
}

func (s subgraph) backward(q *exec.Queue, in []value, grad value, out []value) {
	kept := make([]bool, len(s))
	for _, in := range s[1:] {
		for _, operand := range in.operands {
			kept[operand] = kept[operand] || !in.op.passThrough && !in.op.linear
		}
	}
	values, grads := s.compute(q, in[0], kept), make([]value, len(s))
	defer dropAll(values)
	defer dropAll(grads)
	grads[len(s)-1] = grad.retain()
	for i := len(s) - 1; i > 0 && q.Err() == nil; i-- {
		values[i].drop()
		for j, part := range s[i].op.back(q, pick(values, s[i].operands), grads[i]) {
			grads[s[i].operands[j]].gain(q, part)
		}
		grads[i].drop()
		q.Settle()
	}
	copyValue(q, out[0], grads[0])
}

// drop releases v, and leaves its shape.
func (v *value) drop() {
	v.release()
	v.buf = nil
}

func dropAll(values []value) {
	for i := range values {
		values[i].drop()
	}
}

// gain takes over part, and makes v the sum of the two.
func (v *value) gain(q *exec.Queue, part value) {
	if v.buf == nil {
		*v = part
		return
	}
	terms := []value{*v, part}
	defer dropAll(terms)
	*v = newValue(q, part.shape)
	binaryOp(kernel.Add)(q, terms, *v)
}

func copyValue(q *exec.Queue, dst, src value) {
	q.Copy(q.Ptr(dst.buf), q.Ptr(src.buf), 4*elements(dst.shape))
}
