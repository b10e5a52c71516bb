package exec

import (
	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/moe"
)

// An adapter adds two thin products to a weight's: x·firstᵀ·secondᵀ.
//
// That of a lone matrix stays on the device if it cannot change. Any other is read from its source at each
// use, and its gradients go straight back there, so the device holds only those of one [batch].
type adapter struct {
	moe.Adapter
	first, second factor
	trained       *trainable // optional
}

// loadAdapter returns nil for the zero adapter. It fails the run unless a fits so many matrices of w's shape.
func loadAdapter(r *Run, what string, a moe.Adapter, experts int, w Weight) *adapter {
	if a.Source == nil && a.Rank == 0 || !r.ok(errors.Wrap(a.Validate(), what)) {
		return nil
	}
	if rows, cols := a.Shape(); rows != w.Rows || cols != w.Cols || a.Experts != experts {
		r.Fail(errors.Errorf("%s is %d×%d×%d, but its adapter is for %d×%d×%d", what, experts, w.Rows, w.Cols, a.Experts, rows, cols))
		return nil
	}
	r.core.experts.expect(moe.F32)
	loaded := &adapter{Adapter: a, trained: trainableOf(a.Source)}
	loaded.first, loaded.second = factorsOf(a)
	if _, changes := a.Source.(moe.VersionedSource); !changes && experts == 1 {
		loaded.keep(r, !w.exact && quant.BlockValues(w.Type) > 1 && a.View.Heads == 0)
	}
	return loaded
}

// keep makes the factors resident. Beside a weight whose input is rounded to 8 bits, so is the first factor: one
// kernel then multiplies by both.
func (a *adapter) keep(r *Run, rounded bool) {
	first, second := make([]float32, len(a.first.places)), make([]float32, len(a.second.places))
	if !r.ok(a.first.read(&a.Adapter, 0, first)) || !r.ok(a.second.read(&a.Adapter, 0, second)) {
		return
	}
	kind, data := moe.F32, Bytes(first)
	if rounded {
		balance(first, second, a.Rank)
		kind, data = quant.Q8_0, quant.EncodeQ8(first)
		r.core.experts.expect(kind)
	}
	a.first.resident = kernel.Matrix{Type: kind, Rows: a.first.rows, Cols: a.first.cols, Data: keep(r, len(data))}
	r.Upload(a.first.resident.Data, data)
	a.second.resident = kernel.Matrix{Type: moe.F32, Rows: a.second.rows, Cols: a.second.cols, Data: keepFloats(r, second)}
}

func (a *adapter) learns() bool { return a != nil && a.trained != nil }

// bytes returns what one expert's factors take on the device.
func (a *adapter) bytes() int {
	if a == nil {
		return 0
	}
	return a.first.stride() + a.second.stride()
}

// A change is an adapter on the device, for a lone matrix or for the experts of a batch.
type change struct {
	adapter       *adapter
	experts       []int
	first, second Weight
}

// place returns the change for some experts, whose rows are the groups. It is good until the next Settle.
func (a *adapter) place(l List, experts []int, groups []kernel.Group) *change {
	weight := func(f *factor) Weight {
		w := Weight{Matrix: f.resident, Heads: a.View.Heads}
		if w.Data == 0 {
			w.Matrix = kernel.Matrix{Type: moe.F32, Rows: f.rows, Cols: f.cols, Data: a.upload(l, f, experts)}
			w.groups = inSlots(groups, w.Data, f.stride())
		}
		w.exact = w.Type == moe.F32
		return w
	}
	return &change{a, experts, weight(&a.first), weight(&a.second)}
}

func (a *adapter) upload(l List, f *factor, experts []int) device.Ptr {
	return l.input(len(experts)*f.stride(), func(r *Run, dst []byte) {
		if r.hold(a.trained); r.err == nil {
			r.Fail(inParallel(len(experts), func(i int) error {
				return f.read(&a.Adapter, experts[i], Values[float32](dst[i*f.stride():]))
			}))
		}
	})
}

// inSlots returns the groups with other slots, which lie one after another.
func inSlots(groups []kernel.Group, first device.Ptr, stride int) (moved []kernel.Group) {
	for i, g := range groups {
		g.Slot = first.Add(i * stride)
		moved = append(moved, g)
	}
	return moved
}

// add lists the adding of the change to out.
func (c *change) add(l List, x, out device.Ptr, rows Rows) {
	low, w := l.floats(rows.Len()*c.first.Rows), c.second
	if Linear(l, c.first, x, low, rows); w.Heads == 0 {
		for _, r := range rows {
			l.Push(w.grouped(&kernel.AddProduct{MatMul: *w.product(low, out, r)}))
		}
		return
	}
	n := rows.Len() * w.Rows
	term := l.floats(n)
	Linear(l, w, low, term, rows)
	l.Push(&kernel.Binary{Kind: kernel.Add, A: out, B: term, Out: out, N: n})
}

// back adds the change's part to xGrad, and hands a trainable source its gradients.
func (c *change) back(q *Queue, x, grad, xGrad device.Ptr, tokens int) {
	a, lowGrad := c.adapter, q.floats(tokens*c.first.Rows)
	LinearBack(q, c.second, 0, grad, lowGrad, tokens, false)
	LinearBack(q, c.first, 0, lowGrad, xGrad, tokens, true)
	if a.trained == nil {
		return
	}
	q.beginBackward(a.trained)
	low := q.floats(tokens * c.first.Rows)
	Linear(q, c.first, x, low, Uniform(tokens, false))
	c.learn(q, &a.first, lowGrad, x, tokens)
	c.learn(q, &a.second, grad, low, tokens)
}

// learn adds a factor's gradient, gradᵀ·x, to that of its part.
func (c *change) learn(q *Queue, f *factor, grad, x device.Ptr, tokens int) {
	a, stride := c.adapter, f.stride()/4
	n := len(c.experts) * stride
	products := Weight{Matrix: kernel.Matrix{Data: q.floats(n)}}
	if heads := a.View.Heads; heads > 0 {
		q.Push(&kernel.HeadOuter{Grad: grad, X: x, Out: products.Data, Tokens: tokens, Heads: heads, Rows: f.rows, Cols: f.cols})
	} else {
		products.groups = inSlots(c.first.groups, products.Data, f.stride())
		q.Push(products.grouped(&kernel.Outer{Grad: grad, X: x, Out: products.Data, Tokens: tokens, Rows: f.rows, Cols: f.cols}))
	}
	const ahead = 16 // gradients that may be under way
	back := q.readback(ahead*n, n)
	back.makeRoom(n)
	values := back.fetch(products.Data, n)
	back.onArrival(func() error {
		return errors.Wrap(inParallel(len(c.experts), func(i int) error {
			return a.trained.AddGradient(c.experts[i], f.part, 0, f.partGradient(&a.Adapter, values[i*stride:]))
		}), "the gradient of an adapter")
	})
}
