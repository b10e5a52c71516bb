package cuda

import (
	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/kernel"
)

// headParams is HeadProduct in heads.cu.
type headParams struct {
	weights, x, out              device.Ptr
	format, rows, cols, rowBytes int32
	heads, tokens                int32
}

func (l *lowering) headMatMul(op *kernel.HeadMatMul) {
	const threads, blockRows, blockTokens = 256, 32, 8
	w, rows := op.W, op.W.Rows/op.Heads
	p := headParams{
		w.Data, op.X, op.Out, int32(w.Type), int32(rows), int32(w.Cols), int32(quant.Size(w.Type, w.Cols)),
		int32(op.Heads), int32(op.Tokens),
	}
	s := shape{grid: [3]int{ceilDiv(op.Tokens, blockTokens), ceilDiv(rows, blockRows), op.Heads}, threads: threads}
	launch(l, l.modules.serving("heads", setOf(w.Type)), "multiply_heads", s, &p)
}
