package kerneltest

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/sluice/sluice/internal/kernel"
)

// rowKinds give the value in column i of a row of n, and say what is hard about that row.
var rowKinds = []struct {
	name  string
	value func(r *Rig, i, n int) float32
}{
	{"normal", func(r *Rig, _, _ int) float32 { return float32(r.rng.NormFloat64()) }},
	{"with ties", func(r *Rig, _, _ int) float32 { return float32(r.rng.IntN(1000) - 1000) }},
	{"best at the end", func(_ *Rig, i, n int) float32 { return float32(max(i-n+300, 0)) }},
	{"of both zeros", func(r *Rig, _, _ int) float32 { return math.Float32frombits(r.rng.Uint32() & (1 << 31)) }},
	{"of -Inf", func(*Rig, int, int) float32 { return -inf }},
	{"of odd values", func(r *Rig, _, n int) float32 {
		odd := []float32{nan, math.Float32frombits(0xffffffff), inf, math.MaxFloat32, 1e-45, 0, -1e-45, -inf}
		return odd[min(r.rng.IntN(max(n/3, len(odd))), len(odd)-1)]
	}},
}

func topK(s suite) {
	for i, c := range []struct{ rows, width int }{
		{6, 300}, {6, 4097}, {6, 1}, {6, 2}, {6, 33}, {6, 256}, {6, 4096}, {6, 8200}, {6, 50_257}, {1, 151_936}, {3, 201_088}, {4100, 3},
	} {
		s.run(i < 2, shape(c.rows, c.width), func(s suite) {
			s.results(4*(i%2), func(r *Rig) { checkTopK(r, c.rows, c.width) })
		})
	}
}

func checkTopK(r *Rig, rows, width int) {
	values := generate(rows*width, func(i int) float32 { return rowKinds[i/width%len(rowKinds)].value(r, i%width, width) })
	x, ranks := r.Floats(values), generate(rows, func(row int) []kernel.Candidate { return ranked(values[row*width:][:width]) })
	var ops []kernel.Op
	for _, k := range slices.Compact([]int{1, min(2, width), min(40, width), min(kernel.MaxCandidates, width)}) {
		ops = append(ops, &kernel.TopK{X: x, Out: r.Output(2 * rows * k), Rows: rows, Width: width, K: k})
	}
	r.Run(ops...)
	for _, op := range ops {
		op := op.(*kernel.TopK)
		for i, got := range download[kernel.Candidate](r, op.Out, rows*op.K) {
			row, place := i/op.K, i%op.K
			if want := ranks[row][place]; got.Index != want.Index || math.Float32bits(got.Value) != math.Float32bits(want.Value) {
				where := fmt.Sprintf("row %d (%s), place %d of %d", row, rowKinds[row%len(rowKinds)].name, place, op.K)
				r.tb.Errorf("%s is %+v, want %+v", where, got, want)
				break
			}
		}
	}
}

// ranked sorts a whole row. Package cmp puts NaN first, and negation keeps it there.
func ranked(row []float32) []kernel.Candidate {
	all := generate(len(row), func(i int) kernel.Candidate { return kernel.Candidate{Index: int32(i), Value: row[i]} })
	slices.SortFunc(all, func(a, b kernel.Candidate) int {
		return cmp.Or(cmp.Compare(-a.Value, -b.Value), cmp.Compare(a.Index, b.Index))
	})
	return all
}
