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

// GroupedLinear cuts each row of x into as many equal groups as there are weights, applies [Linear] to each,
// and joins the results. It is for a few wide groups, as [HeadLinear] is for many narrow ones. There is no gradient.
func GroupedLinear(x *gorgonia.Node, weights ...*Weight) (*gorgonia.Node, error) {
	if len(weights) == 0 || slices.Contains(weights, nil) {
		return nil, errors.New("GroupedLinear: there are no weights, or one is nil")
	}
	weights = slices.Clone(weights)
	groups, rows, cols := len(weights), weights[0].w.Rows, weights[0].w.Cols
	o := &op{name: "GroupedLinear", rt: weights[0].rt}
	for i, w := range weights {
		if w.w.Adapted() || w.rt != o.rt || w.w.Rows != rows || w.w.Cols != cols {
			return nil, errors.Errorf("GroupedLinear: weight %d is not %d×%d, has an adapter, or is another runtime's", i, rows, cols)
		}
		o.settings = digest([2]uint64{o.settings, digest(w)})
	}
	o.shape = func(in []tensor.Shape) (tensor.Shape, error) {
		if err := checkWidth("the input", in[0], groups*cols); err != nil {
			return nil, err
		}
		return withWidth(in[0], groups*rows), nil
	}
	o.forward = func(l exec.List, in []value, out value) {
		x, y, tokens := in[0], out, out.tokens()
		if tokens > 1 { // each group's rows must lie together
			x, y = newValue(l, x.shape), newValue(l, y.shape)
			defer x.release()
			defer y.release()
			transposeRuns(l, x, in[0], tokens, groups)
		}
		for i, w := range weights {
			exec.Linear(l, w.w, l.Ptr(x.buf).Add(4*i*tokens*cols), l.Ptr(y.buf).Add(4*i*tokens*rows), o.rowsOf(out))
		}
		if tokens > 1 {
			transposeRuns(l, out, y, groups, tokens)
		}
	}
	return applyToFloats(o, x)
}

// transposeRuns lists the transposing of a matrix whose elements are runs of values.
func transposeRuns(l exec.List, dst, src value, rows, cols int) {
	order := make([]int32, rows*cols)
	for i := range order {
		order[i] = int32(i%rows*cols + i/rows)
	}
	index := l.Input(4*len(order), func(*exec.Run, device.Ptr) []byte { return exec.Bytes(order) })
	defer index.Release()
	l.Push(&kernel.Gather{
		X: l.Ptr(src.buf), Index: l.Ptr(index), Out: l.Ptr(dst.buf), Rows: len(order), Width: elements(src.shape) / len(order), Divisor: 1,
	})
}
