package cuda

import (
	"unsafe"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
)

// topKParams is TopK in topk.cu.
type topKParams struct {
	x, out, kept, counters device.Ptr
	width, piece, k        int32
}

func (l *lowering) topK(op *kernel.TopK) {
	const threads, piece = 256, 4096
	pieces := ceilDiv(op.Width, piece)
	kept := l.scratch(8 * min(op.Rows, counters) * pieces * op.K)
	for first := 0; first < op.Rows; first += counters {
		x, out := op.X.Add(4*first*op.Width), op.Out.Add(first*op.K*int(unsafe.Sizeof(kernel.Candidate{})))
		s := shape{grid: [3]int{pieces, min(op.Rows-first, counters)}, threads: threads}
		launch(l, l.modules.named("topk"), "top_k", s, &topKParams{x, out, kept, l.ws.Counters, int32(op.Width), piece, int32(op.K)})
	}
}
