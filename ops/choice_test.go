package ops_test

import (
	"testing"

	"gorgonia.org/gorgonia"

	"github.com/sluice/sluice/ops"
)

func TestChoicesAndDeltaAttentionNameWhatIsWrong(t *testing.T) {
	rt, g := guarded(t), gorgonia.NewGraph()
	batch := rt.NewBatch()
	x := func(width int) *gorgonia.Node { return must(ops.Upload(input(g, "x", random(1, 3, width)), rt)) }
	vector := func(n int) *ops.Weight { return must(rt.NewVector(make([]float32, n))) }

	_, err := ops.Choose(ops.Index{Q: x(16), K: x(8), Best: 2}, batch)
	wantError(t, err, "Choose", "2 groups of 0")
	_, err = ops.Choice{}.LatentAttention(x(16), nil, x(8), nil, 1)
	wantError(t, err, "batch is nil")
	choice := must(ops.Choose(ops.Index{Q: x(16), K: x(8), GroupSize: 1, Best: 2}, batch))
	_, err = choice.LatentAttention(x(16), x(16), x(8), nil, 1)
	wantError(t, err, "must be a matrix")
	_, err = choice.LatentAttention(x(20), nil, x(8), nil, 1)
	wantError(t, err, "qLatent")

	config := ops.DeltaAttentionConfig{Heads: 2, HeadDim: 8, Rate: vector(2), DecayBias: vector(16)}
	_, err = ops.DeltaAttention(x(16), x(16), x(16), x(2), x(2), batch, config)
	wantError(t, err, "DeltaAttention", "decay")
	config.Floor = 1
	_, err = ops.DeltaAttention(x(16), x(16), x(16), x(16), x(2), batch, config)
	wantError(t, err, "Floor is 1")
	_, err = ops.LayerNorm(x(8), vector(8), vector(4), 1e-6)
	wantError(t, err, "LayerNorm", "bias")
}
