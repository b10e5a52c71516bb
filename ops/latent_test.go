package ops_test

import (
	"testing"

	"gorgonia.org/gorgonia"

	"github.com/sluice/sluice/moe"
	"github.com/sluice/sluice/ops"
)

func TestLatentOpsNameTheShapeThatIsWrong(t *testing.T) {
	rt, g := guarded(t), gorgonia.NewGraph()
	x := func(width int) *gorgonia.Node { return must(ops.Upload(input(g, "x", random(1, 3, width)), rt)) }
	for phrase, widths := range map[string][4]int{
		"up to 64": {64, 144, 32, 72}, "up to 512": {1040, 16, 520, 8}, "q has shape": {64, 20, 32, 8}, "qLatent has shape": {72, 16, 32, 8},
	} {
		_, err := ops.LatentAttention(x(widths[0]), x(widths[1]), x(widths[2]), x(widths[3]), rt.NewBatch(), 1)
		wantError(t, err, phrase)
	}
	matrix, _ := randomMatrix(moe.F32, 6, 8)
	w := must(rt.NewWeight(matrix, nil))
	_, err := ops.HeadLinear(x(32), w, 4)
	wantError(t, err, "6×8", "4 matrices")
	_, err = ops.HeadLinear(x(32), w, 3)
	wantError(t, err, "must be 24")
}
