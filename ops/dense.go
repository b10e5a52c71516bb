package ops

import (
	"cmp"
	"slices"

	"github.com/pkg/errors"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/moe"
	"github.com/sluice/sluice/ops/internal/exec"
)

// A Weight is a frozen matrix or vector that stays on the device, in the type it was stored in,
// until its runtime is closed.
type Weight struct {
	rt *Runtime
	w  exec.Weight
}

// NewWeight reads m onto the device. The bias, which only [Linear] uses, is nil or has a value for
// each row.
func (rt *Runtime) NewWeight(m moe.Matrix, bias []float32) (*Weight, error) {
	if err := m.Validate(); err != nil {
		return nil, err
	}
	if len(bias) != 0 && len(bias) != m.Rows {
		return nil, errors.Errorf("a bias of %d values does not fit a matrix of %d rows", len(bias), m.Rows)
	}
	w := &Weight{rt: rt}
	if err := rt.do(func(q *exec.Queue) { w.w = exec.LoadWeight(q.Run, m, bias) }); err != nil {
		return nil, err
	}
	return w, nil
}

// NewVector copies values to the device.
func (rt *Runtime) NewVector(values []float32) (*Weight, error) {
	m, err := moe.NewMatrix(1, len(values), values)
	if err != nil {
		return nil, err
	}
	return rt.NewWeight(m, nil)
}

// vector returns w's address and length, if it is a float32 vector on rt.
func (w *Weight) vector(what string, rt *Runtime) (device.Ptr, int, error) {
	if w == nil || w.rt != rt || w.w.Rows != 1 || w.w.Type != moe.F32 || w.w.Adapted() {
		return 0, 0, errors.Errorf("%s must come from NewVector of the same runtime", what)
	}
	return w.w.Data, w.w.Cols, nil
}

// sized is vector for one that must have n values.
func (w *Weight) sized(what string, rt *Runtime, n int) (device.Ptr, error) {
	p, length, err := w.vector(what, rt)
	if err == nil && length != n {
		err = errors.Errorf("%s has %d values, but must have %d", what, length, n)
	}
	return p, err
}

// Embed looks up the integers ids in table, and gives each the float32 row of that number.
func Embed(ids *gorgonia.Node, table *Weight) (*gorgonia.Node, error) {
	if err := cmp.Or(table.checkBare(), checkTypes("integers", isInt, ids)); err != nil {
		return nil, errors.Wrap(err, "Embed")
	}
	m := table.w.Matrix
	return apply(&op{
		name: "Embed", rt: table.rt, settings: digest(table), dtype: tensor.Float32,
		shape: func(in []tensor.Shape) (tensor.Shape, error) { return append(slices.Clone(in[0]), m.Cols), nil },
		forward: func(l exec.List, in []value, out value) {
			ids := in[0].ids
			buf := l.Input(4*len(*ids), func(r *exec.Run, _ device.Ptr) []byte {
				if id, found := outside(*ids, m.Rows); found {
					r.Fail(errors.Errorf("id %d is outside the vocabulary of %d", id, m.Rows))
				}
				return exec.Bytes(*ids)
			})
			defer buf.Release()
			l.Push(&kernel.Embed{Table: m, IDs: l.Ptr(buf), Out: l.Ptr(out.buf), Tokens: len(*ids)})
		},
	}, ids)
}

// outside finds an id that is not in [0, n).
func outside(ids []int32, n int) (id int32, found bool) {
	for _, id := range ids {
		if id < 0 || int(id) >= n {
			return id, true
		}
	}
	return 0, false
}

// Linear returns x·wᵀ plus w's bias, for a weight of any type.
func Linear(x *gorgonia.Node, w *Weight) (*gorgonia.Node, error) {
	if err := w.checkLinear(); err != nil {
		return nil, errors.Wrap(err, "Linear")
	}
	return applyToFloats(w.product("Linear", 0), x)
}

// product returns the op that multiplies by w, as so many heads if that is not zero.
func (w *Weight) product(name string, heads int) *op {
	m := w.w
	m.Heads = heads
	o := &op{name: name, rt: w.rt, settings: digest(w), learns: m.Learns(), linear: !m.Learns()}
	o.shape = func(in []tensor.Shape) (tensor.Shape, error) {
		if err := checkWidth("the input", in[0], max(heads, 1)*m.Cols); err != nil {
			return nil, err
		}
		return withWidth(in[0], m.Rows), nil
	}
	o.forward = func(l exec.List, in []value, out value) {
		exec.Linear(l, m, l.Ptr(in[0].buf), l.Ptr(out.buf), o.rowsOf(out))
	}
	o.backward = func(q *exec.Queue, in []value, grad value, out []value) {
		exec.LinearBack(q, m, q.Ptr(in[0].buf), q.Ptr(grad.buf), q.Ptr(out[0].buf), in[0].tokens(), false)
	}
	return o
}

// RMSNorm returns x / √(mean(x²) + eps) · w, over each run of as many values as the vector w has.
// With a short w it therefore norms each head of an attention layer.
func RMSNorm(x *gorgonia.Node, w *Weight, eps float32) (*gorgonia.Node, error) {
	if w == nil {
		return nil, errors.New("RMSNorm: the weight is nil")
	}
	weight, width, err := w.vector("the weight", w.rt)
	if err != nil {
		return nil, errors.Wrap(err, "RMSNorm")
	}
	return applyToFloats(&op{
		name: "RMSNorm", rt: w.rt, settings: digest(w) ^ digest(eps),
		shape: func(in []tensor.Shape) (tensor.Shape, error) { return in[0], checkRuns("the input", in[0], width) },
		forward: func(l exec.List, in []value, out value) {
			l.Push(&kernel.RMSNorm{
				X: l.Ptr(in[0].buf), Out: l.Ptr(out.buf), Weight: weight,
				Rows: elements(out.shape) / width, Width: width, Eps: eps,
			})
		},
		backward: func(q *exec.Queue, in []value, grad value, out []value) {
			q.Push(&kernel.RMSNormBack{
				X: q.Ptr(in[0].buf), Grad: q.Ptr(grad.buf), Out: q.Ptr(out[0].buf), Weight: weight,
				Rows: elements(in[0].shape) / width, Width: width, Eps: eps,
			})
		},
	}, x)
}
