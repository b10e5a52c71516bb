package ops_test

import (
	"testing"

	"gorgonia.org/gorgonia"

	"github.com/sluice/sluice/ops"
)

func TestSparseAndResidualOpsNameWhatIsWrong(t *testing.T) {
	rt, g := guarded(t), gorgonia.NewGraph()
	x := func(width int) *gorgonia.Node { return must(ops.Upload(input(g, "x", random(1, 3, width)), rt)) }
	for phrase, index := range map[string]ops.Index{
		"must be a matrix":        {Q: x(16), GroupSize: 4, Best: 2},
		"the index: a head has 4": {Q: x(16), K: x(4), GroupSize: 4, Best: 2},
		"65 heads":                {Q: x(520), K: x(8), GroupSize: 4, Best: 2},
		"the index's Q":           {Q: x(20), K: x(8), GroupSize: 4, Best: 2},
		"2 groups of 0":           {Q: x(16), K: x(8), Best: 2},
	} {
		_, err := ops.SparseAttention(x(16), x(8), x(8), index, rt.NewBatch(), ops.AttentionConfig{HeadDim: 8})
		wantError(t, err, phrase)
	}
	_, err := ops.CausalConv(x(8), rt.NewBatch(), ops.ConvConfig{Weight: must(rt.NewVector(make([]float32, 20)))})
	wantError(t, err, "20 weights", "8 channels")
	_, err = ops.Residual{Streams: 2, Width: 8}.Add(x(16), x(8), x(3))
	wantError(t, err, "Residual.Add", "2 values")
	_, err = ops.Residual{}.Start(x(8))
	wantError(t, err, "0 streams")
}
