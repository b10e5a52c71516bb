package exec

import (
	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/moe"
)

// An adapter adds two thin products to a weight's: x·firstᵀ·secondᵀ.
//
// That of a lone matrix stays on the device if it cannot change. Any other is read from its source at each
// use, and its gradients go straight back there, so the device holds one expert's at a time.
type adapter struct {
	moe.Adapter
	first, second factor
	trained       *trainable // optional
}

// A factor is a float32 matrix whose values are taken from one of an adapter's parts.
type factor struct {
	part       moe.Part
	rows, cols int
	places     []int32 // of its values, in the part
	scale      float32
	resident   device.Ptr // optional
}

func newFactor(part moe.Part, rows, cols int, scale float64, place func(row, col int) int) factor {
	f := factor{part: part, rows: rows, cols: cols, scale: float32(scale), places: make([]int32, rows*cols)}
	for i := range f.places {
		f.places[i] = int32(place(i/cols, i%cols))
	}
	return f
}

// loadAdapter returns nil for the zero adapter. It fails the run unless a fits so many matrices of a shape.
func loadAdapter(r *Run, what string, a moe.Adapter, experts, rows, cols int) *adapter {
	if a.Source == nil && a.Rank == 0 || !r.ok(errors.Wrap(a.Validate(), what)) {
		return nil
	}
	if fitsRows, fitsCols := a.Shape(); fitsRows != rows || fitsCols != cols || a.Experts != experts {
		r.Fail(errors.Errorf("%s is %d×%d×%d, but its adapter is for %d×%d×%d", what, experts, rows, cols, a.Experts, fitsRows, fitsCols))
		return nil
	}
	r.core.experts.expect(moe.F32)
	loaded := &adapter{Adapter: a, trained: trainableOf(a.Source)}
	loaded.first, loaded.second = factorsOf(a)
	if _, changes := a.Source.(moe.VersionedSource); !changes && experts == 1 {
		for _, f := range []*factor{&loaded.first, &loaded.second} {
			f.resident = keepFloats(r, loaded.read(r, f, 0))
		}
	}
	return loaded
}

// factorsOf lays an adapter out for its view. Each head has a copy of A.
func factorsOf(a moe.Adapter) (first, second factor) {
	pick := func(all []int, i int) int {
		if len(all) == 0 {
			return i
		}
		return all[i]
	}
	inA := func(rank, col int) int { return rank*a.Inputs + pick(a.View.Columns, col) }
	inB := func(row, rank int) int { return pick(a.View.Rows, row)*a.Rank + rank }
	heads := max(a.View.Heads, 1)
	rows, cols := a.Shape()
	if a.View.Transposed {
		return newFactor(moe.AdapterB, heads*a.Rank, cols, a.Scale, func(row, col int) int { return inB(row/a.Rank*cols+col, row%a.Rank) }),
			newFactor(moe.AdapterA, rows, a.Rank, 1, func(row, col int) int { return inA(col, row%(rows/heads)) })
	}
	return newFactor(moe.AdapterA, heads*a.Rank, cols, 1, func(row, col int) int { return inA(row%a.Rank, col) }),
		newFactor(moe.AdapterB, rows, a.Rank, a.Scale, inB)
}

func (a *adapter) read(r *Run, f *factor, expert int) []float32 {
	if r.hold(a.trained); r.err != nil {
		return nil
	}
	part, err := a.Read(expert, f.part)
	if !r.ok(err) {
		return nil
	}
	values := make([]float32, len(f.places))
	for i, at := range f.places {
		values[i] = f.scale * part[at]
	}
	return values
}

// weight returns one expert's factor on the device, until the next Settle.
func (a *adapter) weight(l List, f *factor, expert int) Weight {
	data := f.resident
	if data == 0 {
		data = l.input(4*len(f.places), func(r *Run, _ device.Ptr) []byte { return Bytes(a.read(r, f, expert)) })
	}
	return Weight{Matrix: kernel.Matrix{Type: moe.F32, Rows: f.rows, Cols: f.cols, Data: data}, Heads: a.View.Heads, exact: true}
}

// add lists the adding of an expert's change to out.
func (a *adapter) add(l List, expert int, x, out device.Ptr, rows Rows) {
	n := rows.Len() * a.second.rows
	low, change := l.floats(rows.Len()*a.first.rows), l.floats(n)
	Linear(l, a.weight(l, &a.first, expert), x, low, rows)
	Linear(l, a.weight(l, &a.second, expert), low, change, rows)
	l.Push(&kernel.Binary{Kind: kernel.Add, A: out, B: change, Out: out, N: n})
}

// back adds the change's part to xGrad, and hands a trainable source its gradients.
func (a *adapter) back(q *Queue, expert int, x, grad, xGrad device.Ptr, tokens int) {
	first, lowGrad := a.weight(q, &a.first, expert), q.floats(tokens*a.first.rows)
	LinearBack(q, a.weight(q, &a.second, expert), 0, grad, lowGrad, tokens, false)
	LinearBack(q, first, 0, lowGrad, xGrad, tokens, true)
	if a.trained == nil {
		return
	}
	q.beginBackward(a.trained)
	low := q.floats(tokens * a.first.rows)
	Linear(q, first, x, low, Uniform(tokens, false))
	a.learn(q, &a.first, expert, lowGrad, x, tokens)
	a.learn(q, &a.second, expert, grad, low, tokens)
}

// learn adds a factor's gradient, gradᵀ·x, to that of its part.
func (a *adapter) learn(q *Queue, f *factor, expert int, grad, x device.Ptr, tokens int) {
	product, values := q.floats(len(f.places)), make([]float32, len(f.places))
	if heads := a.View.Heads; heads > 0 {
		q.Push(&kernel.HeadOuter{Grad: grad, X: x, Out: product, Tokens: tokens, Heads: heads, Rows: f.rows, Cols: f.cols})
	} else {
		q.Push(&kernel.Outer{Grad: grad, X: x, Out: product, Tokens: tokens, Rows: f.rows, Cols: f.cols})
	}
	if q.Download(Bytes(values), product); q.err != nil {
		return
	}
	part := make([]float32, a.Values(f.part))
	for i, at := range f.places {
		part[at] += f.scale * values[i]
	}
	q.Fail(errors.Wrap(a.trained.AddGradient(expert, f.part, 0, part), "the gradient of an adapter"))
}

func (a *adapter) learns() bool { return a != nil && a.trained != nil }
