package moe

import (
	"cmp"
	"math"
	"slices"

	"github.com/pkg/errors"
)

// The parts of an [Adapter], both float32. They are named as those of a network that has no activation.
const (
	AdapterA = Up   // Rank×Inputs
	AdapterB = Down // Outputs×Rank
)

// MaxRank is the highest rank of an [Adapter].
const MaxRank = 512

// An Adapter is a low-rank change to a frozen matrix W, which then acts as W + Scale·B·A. The zero
// Adapter changes nothing.
//
// If its source is a [TrainableSource], each backward pass through the matrix adds to its gradients.
type Adapter struct {
	Rank, Inputs, Outputs int
	Experts               int // each has an A and a B of its own; 1 for a lone matrix
	Scale                 float64
	Source                Source
	View                  View
}

// A View fits an adapter to a matrix that is laid out otherwise than the one it was made for. The zero
// View is for that very one.
type View struct {
	// For each row and column of the matrix, these have the adapter's output and input. Nil is all, in order.
	Rows, Columns []int
	// With Heads, the rows are so many matrices that each have an input of their own. With Transposed too,
	// each is stored as [Matrix.TransposeEach] leaves it.
	Heads      int
	Transposed bool
}

// NewAdapter returns an adapter for a lone matrix, which reads from a and b without copying them.
func NewAdapter(rank int, scale float64, a, b []float32) (Adapter, error) {
	if rank < 1 || len(a)%rank != 0 || len(b)%rank != 0 {
		return Adapter{}, errors.Errorf("%d and %d values are not the factors of an adapter of rank %d", len(a), len(b), rank)
	}
	adapter := Adapter{Rank: rank, Inputs: len(a) / rank, Outputs: len(b) / rank, Experts: 1, Scale: scale, Source: factors{a, b}}
	return adapter, adapter.Validate()
}

type factors struct{ a, b []float32 }

func (f factors) ReadExpert(_ int, part Part, offset int, dst []byte) error {
	values := f.a
	if part == AdapterB {
		values = f.b
	}
	copy(dst, floatBytes(values)[offset:])
	return nil
}

// Values returns how many values one expert's part has.
func (a Adapter) Values(part Part) int {
	if part == AdapterA {
		return a.Rank * a.Inputs
	}
	return a.Outputs * a.Rank
}

// Read returns one expert's part.
func (a Adapter) Read(expert int, part Part) ([]float32, error) {
	values := make([]float32, a.Values(part))
	return values, errors.Wrap(a.Source.ReadExpert(expert, part, 0, floatBytes(values)), "reading an adapter")
}

// Shape returns that of the matrix that the adapter's view fits.
func (a Adapter) Shape() (rows, cols int) {
	v := a.View
	rows, cols = cmp.Or(len(v.Rows), a.Outputs), cmp.Or(len(v.Columns), a.Inputs)
	if heads := max(v.Heads, 1); v.Transposed {
		return heads * cols, rows / heads
	}
	return rows, cols
}

// Validate reports what is wrong with an adapter that is not zero, if anything.
func (a Adapter) Validate() error {
	v := a.View
	outside := func(n int) func(int) bool { return func(i int) bool { return i < 0 || i >= n } }
	switch {
	case a.Source == nil:
		return errors.New("the adapter has no source")
	case a.Rank < 1 || a.Rank > MaxRank:
		return errors.Errorf("the adapter's rank is %d, but must be from 1 to %d", a.Rank, MaxRank)
	case a.Experts < 1 || a.Experts > maxDimension:
		return errors.Errorf("the adapter is for %d experts, but must be for 1 to %d", a.Experts, maxDimension)
	case !(math.Abs(a.Scale) <= math.MaxFloat32):
		return errors.Errorf("the adapter's scale is %v", a.Scale)
	case slices.ContainsFunc(v.Rows, outside(a.Outputs)) || slices.ContainsFunc(v.Columns, outside(a.Inputs)):
		return errors.Errorf("the view has a row or a column outside the adapter's %d×%d", a.Outputs, a.Inputs)
	case v.Heads < 0 || cmp.Or(len(v.Rows), a.Outputs)%max(v.Heads, 1) != 0:
		return errors.Errorf("the view's rows are not %d heads", v.Heads)
	}
	return checkFormat(F32, a.Outputs, a.Inputs)
}

// FFNAdapters are those of the three matrices of an [FFN].
type FFNAdapters struct{ Gate, Up, Down Adapter }

// LayerAdapters are those of a [Layer]. Any may be zero.
type LayerAdapters struct {
	Routed, Shared     FFNAdapters
	Router, SharedGate Adapter
}
