package cuda

import (
	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
)

// layerNormParams is LayerNorm in layer_norm.cu.
type layerNormParams struct {
	x, weight, bias, out device.Ptr
	rows, width          int32
	eps                  float32
}

func (l *lowering) layerNorm(op *kernel.LayerNorm) {
	launch(l, l.modules.named("layer_norm"), "layer_norm", warpEach(op.Rows),
		&layerNormParams{op.X, op.Weight, op.Bias, op.Out, int32(op.Rows), int32(op.Width), op.Eps})
}
