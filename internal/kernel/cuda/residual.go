package cuda

import (
	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
)

// streamParams is StreamParams in residual.cu.
type streamParams struct {
	x, gates, y, out     device.Ptr
	tokens, count, width int32
	constant             float32
	root                 int32
}

// lowerStreams lowers an operation on a residual of several streams, and reports whether op is one.
func (l *lowering) lowerStreams(op kernel.Op) bool {
	const threads = 256
	run := func(name string, s kernel.Streams, rows, columns int, p streamParams) {
		p.tokens, p.count, p.width = int32(s.Tokens), int32(s.Count), int32(s.Width)
		launch(l, l.modules.named("residual"), name, shape{grid: [3]int{rows, ceilDiv(columns, threads)}, threads: threads}, &p)
	}
	switch op := op.(type) {
	case *kernel.StreamNorm:
		run("stream_norm", op.Streams, op.Tokens*op.Count, 1, streamParams{x: op.X, y: op.Weight, out: op.Out, constant: op.Eps})
	case *kernel.MixStreams:
		run("mix_streams", op.Streams, op.Tokens, op.Width, streamParams{x: op.X, gates: op.Gates, out: op.Out})
	case *kernel.Inject:
		run("inject", op.Streams, op.Tokens*op.Count, op.Width,
			streamParams{x: op.X, gates: op.Gates, y: op.Y, out: op.Out, constant: op.Factor, root: flag(op.Root)})
	case *kernel.Balance:
		l.balance(op)
	case *kernel.Blend:
		l.blend(op)
	default:
		return false
	}
	return true
}
