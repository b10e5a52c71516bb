package cuda

import (
	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/kernel"
)

// SIDE and THREADS in square.cuh.
const squareSide, squareThreads = 64, 256

// squareEach is the shape with a block for each square of each head's result.
func squareEach(rows, cols, heads int) shape {
	return shape{grid: [3]int{ceilDiv(rows, squareSide), ceilDiv(cols, squareSide), heads}, threads: squareThreads}
}

// headBackParams is HeadProductBack in heads_back.cu.
type headBackParams struct {
	weights, grad, out           device.Ptr
	format, rows, cols, rowBytes int32
	heads, tokens, accumulate    int32
}

func (l *lowering) headMatMulBack(op *kernel.HeadMatMulBack) {
	w := op.W
	launch(l, l.modules.serving("heads_back", setOf(w.Type)), "multiply_heads_back", squareEach(op.Tokens, w.Cols, op.Heads), &headBackParams{
		w.Data, op.Grad, op.Out, int32(w.Type), int32(w.Rows / op.Heads), int32(w.Cols), int32(quant.Size(w.Type, w.Cols)),
		int32(op.Heads), int32(op.Tokens), flag(op.Accumulate),
	})
}

type headOuterParams struct {
	grad, x, out              device.Ptr
	rows, cols, heads, tokens int32
}

func (l *lowering) headOuter(op *kernel.HeadOuter) {
	rows := op.Rows / op.Heads
	launch(l, l.modules.named("heads_back"), "head_outer", squareEach(rows, op.Cols, op.Heads),
		&headOuterParams{op.Grad, op.X, op.Out, int32(rows), int32(op.Cols), int32(op.Heads), int32(op.Tokens)})
	l.spread()
}
