package ops_test

import (
	"testing"

	"gorgonia.org/gorgonia"

	"github.com/sluice/sluice/ops"
)

func TestCompressedAndBalancedOpsNameWhatIsWrong(t *testing.T) {
	rt, g := guarded(t), gorgonia.NewGraph()
	x := func(width int) *gorgonia.Node { return must(ops.Upload(input(g, "x", random(1, 3, width)), rt)) }
	vector := func(n int) *ops.Weight { return must(rt.NewVector(make([]float32, n))) }
	for phrase, groups := range map[string]ops.Groups{
		"both rows and a size": {Size: 4},
		"the groups' rows":     {Size: 4, Rows: x(16)},
		"groups of 2, not of":  {Size: 4, Rows: x(8), Index: &ops.Index{Q: x(16), K: x(8), GroupSize: 2, Best: 2}},
		"the index's Weights":  {Size: 4, Rows: x(8), Index: &ops.Index{Q: x(16), K: x(8), Weights: x(3), GroupSize: 4, Best: 2}},
	} {
		_, err := ops.CompressedAttention(x(16), x(8), groups, rt.NewBatch(), ops.AttentionConfig{HeadDim: 8, Window: 4})
		wantError(t, err, phrase)
	}
	_, err := ops.CompressedAttention(x(16), x(8), ops.Groups{}, rt.NewBatch(), ops.AttentionConfig{HeadDim: 8})
	wantError(t, err, "the window is 0")
	_, err = ops.Pool(x(8), x(8), rt.NewBatch(), ops.PoolConfig{GroupSize: 4, Bias: vector(8)})
	wantError(t, err, "Bias", "32")
	_, err = ops.GroupedLinear(x(16), vector(8), vector(4))
	wantError(t, err, "weight 1 is not 1×8")
	_, err = ops.Residual{Streams: 2, Width: 8}.Balance(x(8), ops.BalanceConfig{Base: vector(8), Scales: vector(1), Iterations: 1})
	wantError(t, err, "Scales", "must have 3")
}
