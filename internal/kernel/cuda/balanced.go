package cuda

import (
	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
)

// balanceParams is Balance in balanced.cu.
type balanceParams struct {
	logits, base, scales, out device.Ptr
	count, width, iterations  int32
	eps                       float32
}

func (l *lowering) balance(op *kernel.Balance) {
	p := balanceParams{op.Logits, op.Base, op.Scales, op.Out, int32(op.Count), int32(op.Width()), int32(op.Iterations), op.Eps}
	launch(l, l.modules.named("balanced"), "balance", shape{grid: [3]int{op.Tokens}, threads: op.Count * op.Count}, &p)
}

// blendParams is Blend in balanced.cu.
type blendParams struct {
	x, y, weights, out   device.Ptr
	count, width, stride int32
}

func (l *lowering) blend(op *kernel.Blend) {
	const threads = 256
	rows := op.Tokens
	if op.Y != 0 {
		rows *= op.Count
	}
	p := blendParams{op.X, op.Y, op.Weights, op.Out, int32(op.Count), int32(op.Width), int32(op.Stride)}
	launch(l, l.modules.named("balanced"), "blend", shape{grid: [3]int{rows, ceilDiv(op.Width, threads)}, threads: threads}, &p)
}
