package ops_test

import (
	"slices"
	"testing"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/ops"
)

func TestLetMayGiveAVectorForARowAndARowForAVector(t *testing.T) {
	rt := guarded(t)
	layer := newModel(1).load(rt)
	matrix, rows := randomMatrix(0, 4, hidden)
	table := must(rt.NewWeight(matrix, nil))
	for _, swapped := range []bool{false, true} {
		shapes := func(n int) (built, given []int) {
			if swapped {
				return []int{n}, []int{1, n}
			}
			return []int{1, n}, []int{n}
		}
		built, given := shapes(hidden)
		x := input(gorgonia.NewGraph(), "x", random(1, built...))
		y := must(ops.MoE(x, layer))
		check(t, gorgonia.Let(x, random(2, given...)))
		wantBits(t, "MoE", runMachine(t, y), runBare(t, must(ops.MoE(input(gorgonia.NewGraph(), "x", random(2, built...)), layer))))
		if shape := y.Value().Shape(); !slices.Equal(shape, tensor.Shape(given)) {
			t.Errorf("an input of shape %v gave a result of shape %v", given, shape)
		}

		built, given = shapes(2)
		ids := input(gorgonia.NewGraph(), "ids", dense([]int{0, 0}, built...))
		y = must(ops.Embed(ids, table))
		check(t, gorgonia.Let(ids, dense([]int{2, 3}, given...)))
		wantBits(t, "Embed", runMachine(t, y), floats(rows)[2*hidden:])
	}
}
