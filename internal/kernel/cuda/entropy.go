package cuda

import (
	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
)

// entropyParams is Entropy in entropy.cu.
type entropyParams struct {
	logits, targets, losses device.Ptr
	width, back             int32
	limit, factor           float32
}

func (l *lowering) crossEntropy(op *kernel.CrossEntropy) {
	launch(l, l.modules.named("entropy"), "cross_entropy", shape{grid: [3]int{op.Rows}, threads: 1024},
		&entropyParams{op.Logits, op.Targets, op.Losses, int32(op.Width), flag(op.Back), op.Cap, op.Factor})
	l.spread()
}
