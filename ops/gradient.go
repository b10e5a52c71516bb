package ops

import (
	"cmp"
	"slices"
	"sync/atomic"

	"github.com/pkg/errors"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/ops/internal/exec"
)

// Grad is gorgonia.Grad, but its backward pass also reaches every trainable adapter and expert that cost
// depends on. Those need no node, so wrt may be empty.
func Grad(cost *gorgonia.Node, wrt ...*gorgonia.Node) (gorgonia.Nodes, error) {
	if cost == nil || !cost.IsScalar() || !isFloat(cost.Dtype()) {
		return nil, errors.Errorf("Grad: the cost must be a float scalar, not %v", cost)
	}
	all, seen := slices.Clone(wrt), map[*gorgonia.Node]bool{}
	var visit func(n *gorgonia.Node)
	visit = func(n *gorgonia.Node) {
		if seen[n] {
			return
		}
		seen[n] = true
		if o, ok := n.Op().(*op); ok && o.learns {
			all = append(all, n)
		}
		for _, operand := range children(n) {
			visit(operand)
		}
	}
	if visit(cost); len(all) == 0 {
		return nil, errors.New("Grad: no node is named, and the cost depends on nothing that is trainable")
	}
	one := cost.Graph().AddNode(gorgonia.NewConstant(newHost([]float32{1}, nil, cost.Dtype())))
	grads, err := gorgonia.Backpropagate(gorgonia.Nodes{cost}, gorgonia.Nodes{one}, all)
	if err != nil {
		return nil, errors.Wrap(err, "Grad")
	}
	return grads[:len(wrt)], nil
}

// DiffWRT claims every float input, even in an op with no gradient: Grad then reaches SymDiff, and
// fails with its error instead of leaving the op's part out.
func (o *op) DiffWRT(int) []bool {
	wrt := make([]bool, len(o.inputs))
	for i, n := range o.inputs {
		wrt[i] = isFloat(n.Dtype())
	}
	return wrt
}

func (o *op) checkDifferentiable() error {
	if o.backward == nil && !o.passThrough {
		return errors.Errorf("%s has no gradient", cmp.Or(o.lacking, o.name))
	}
	return nil
}

// SymDiff adds the op's backward pass to the graph. One node computes all the gradients and yields
// the first; a further node for each of the others picks it up from there.
func (o *op) SymDiff(inputs gorgonia.Nodes, _, grad *gorgonia.Node) (gorgonia.Nodes, error) {
	if err := o.checkDifferentiable(); err != nil {
		return nil, err
	}
	var latest atomic.Pointer[[]gorgonia.Value]
	var first *gorgonia.Node
	nodes := make(gorgonia.Nodes, len(inputs))
	for i, wrt := range o.DiffWRT(len(inputs)) {
		if !wrt {
			continue
		}
		shape := inputs[i].Shape()
		g := &op{
			name: "gradient of " + o.name, rt: o.rt, dtype: inputs[i].Dtype(), place: placeOf(inputs[i]),
			shape: func([]tensor.Shape) (tensor.Shape, error) { return shape, nil },
			eval: func(values []gorgonia.Value) (gorgonia.Value, error) {
				if computed := *latest.Load(); slices.Contains(computed, values[0]) {
					return computed[i], nil
				}
				return nil, errors.New("clones of a graph share its gradients, so they cannot run at once: build a graph for each goroutine")
			},
		}
		from := gorgonia.Nodes{first}
		if first == nil {
			from = append(slices.Clone(inputs), grad)
			g.eval = func(values []gorgonia.Value) (gorgonia.Value, error) {
				computed, err := o.gradients(values)
				if err != nil {
					return nil, err
				}
				latest.Store(&computed)
				return computed[i], nil
			}
		}
		var err error
		if nodes[i], err = apply(g, from...); err != nil {
			return nil, err
		}
		if first == nil {
			first = nodes[i]
		}
	}
	return nodes, nil
}

// DoDiff is the backward pass on a LispMachine.
func (o *op) DoDiff(_ gorgonia.ExecutionContext, inputs gorgonia.Nodes, output *gorgonia.Node) (err error) {
	defer o.recover(&err)
	if !slices.Contains(o.DiffWRT(len(inputs)), true) {
		return nil
	}
	if err := o.checkDifferentiable(); err != nil {
		return err
	}
	grad, err := output.Grad()
	if err != nil {
		return err
	}
	values := make([]gorgonia.Value, 0, len(inputs)+1)
	for _, n := range inputs {
		values = append(values, n.Value())
	}
	grads, err := o.gradients(append(values, grad))
	if err != nil {
		return err
	}
	for i, g := range grads {
		if g == nil || g.Size() == 0 {
			continue
		}
		sum, err := inputs[i].Grad()
		if err != nil {
			return err
		}
		accumulate(sum.(*tensor.Dense), g.(*tensor.Dense))
	}
	return nil
}

// gradients takes the op's inputs and then its result's gradient. It returns a gradient for each
// float input, of that input's type and in its place.
func (o *op) gradients(values []gorgonia.Value) ([]gorgonia.Value, error) {
	grads := make([]gorgonia.Value, len(o.inputs))
	err := o.inRun(values, func(q *exec.Queue, in []value) {
		in, grad := in[:len(grads)], in[len(grads)]
		if shape, err := o.shapeOf(in); err != nil || elements(shape) != elements(grad.shape) {
			q.Fail(err)
			q.Fail(errors.Errorf("a gradient of shape %v does not fit a result of shape %v", grad.shape, shape))
			return
		}
		out := o.back(q, in, grad)
		defer dropAll(out)
		for i, wrt := range o.DiffWRT(len(in)) {
			if wrt {
				if _, resident := values[i].(*deviceTensor); resident {
					grads[i] = o.machine.newTensor(o.rt, out[i], o.inputs[i].Dtype())
				} else {
					grads[i] = newHost(out[i].floats(q), out[i].shape, o.inputs[i].Dtype())
				}
			}
		}
	})
	return grads, err
}

// back returns a reference to the gradient of each float input.
func (o *op) back(q *exec.Queue, in []value, grad value) []value {
	out := make([]value, len(in))
	for i, wrt := range o.DiffWRT(len(in)) {
		if o.passThrough {
			out[i] = value{buf: grad.buf.Retain(), shape: in[i].shape}
		} else if wrt {
			out[i] = newValue(q, in[i].shape)
		}
	}
	if !o.passThrough && out[0].buf != nil && q.Err() == nil {
		o.backward(q, in, grad, out)
	}
	return out
}
