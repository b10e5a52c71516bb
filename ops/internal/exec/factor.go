package exec

import (
	"math"
	"slices"

	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/moe"
)

// A factor is a float32 matrix whose values are taken from one of an adapter's parts.
type factor struct {
	part       moe.Part
	rows, cols int
	places     []int32 // of its values, in the part
	scale      float32
	resident   kernel.Matrix // optional
}

func newFactor(part moe.Part, rows, cols int, scale float64, place func(row, col int) int) factor {
	f := factor{part: part, rows: rows, cols: cols, scale: float32(scale), places: make([]int32, rows*cols)}
	for i := range f.places {
		f.places[i] = int32(place(i/cols, i%cols))
	}
	return f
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

// stride returns the bytes from one expert's values to the next one's.
func (f *factor) stride() int { return aligned(4 * len(f.places)) }

// read fills dst with an expert's values.
func (f *factor) read(a *moe.Adapter, expert int, dst []float32) error {
	part, err := a.Read(expert, f.part)
	if err != nil {
		return err
	}
	for i, at := range f.places {
		dst[i] = f.scale * part[at]
	}
	return nil
}

// partGradient returns the gradient of the part, given the factor's.
func (f *factor) partGradient(a *moe.Adapter, grad []float32) []float32 {
	part := make([]float32, a.Values(f.part))
	for i, at := range f.places {
		part[at] += f.scale * grad[i]
	}
	return part
}

// balance moves powers of two between two factors, so that each row of the first has a largest value of about 1.
func balance(first, second []float32, rank int) {
	cols := len(first) / rank
	for k := range rank {
		row := first[k*cols:][:cols]
		_, exponent := math.Frexp(float64(max(slices.Max(row), -slices.Min(row))))
		for i, v := range row {
			row[i] = float32(math.Ldexp(float64(v), -exponent))
		}
		for i := k; i < len(second); i += rank {
			second[i] = float32(math.Ldexp(float64(second[i]), exponent))
		}
	}
}
