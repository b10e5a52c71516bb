package cpu

import (
	"math"

	"github.com/sluice/sluice/internal/kernel"
)

func (l launch) streamNorm(op *kernel.StreamNorm) {
	ranges(l, op, op.Tokens*op.Count, op.Width/2, func(l launch, op *kernel.StreamNorm, lo, hi, _ int) {
		x, out := l.grid(op.X, op.Tokens*op.Count, op.Width), l.grid(op.Out, op.Tokens*op.Count, op.Width)
		weight := l.grid(op.Weight, op.Count, op.Width)
		for i := lo; i < hi; i++ {
			l.times(out.row(i), x.row(i), weight.row(i%op.Count), l.inverseRMS(x.row(i), op.Eps))
		}
	})
}

// mixSpace has a row for one gated stream.
func (b *backend) mixSpace(s *scratch, op *kernel.MixStreams) perWorker {
	return b.takePerWorker(s, 1, op.Width)
}

func (l launch) mixStreams(op *kernel.MixStreams, space perWorker) {
	ranges(l, with(op, space), op.Tokens, op.Count*op.Width, func(l launch, a spaced[kernel.MixStreams, perWorker], lo, hi, worker int) {
		op, gated := a.op, a.space.of(worker).row(0)
		x, gates := l.grid(op.X, op.Tokens*op.Count, op.Width), l.grid(op.Gates, op.Tokens*op.Count, op.Width)
		for t := lo; t < hi; t++ {
			out := l.grid(op.Out, op.Tokens, op.Width).row(t)
			clear(out)
			for i := t * op.Count; i < (t+1)*op.Count; i++ {
				l.gate(gated, x.row(i), gates.row(i), 1)
				l.mix(single(out), 1, factors{data: one}, single(gated))
			}
		}
	})
}

func (l launch) inject(op *kernel.Inject) {
	ranges(l, op, op.Tokens*op.Count, op.Width/2, func(l launch, op *kernel.Inject, lo, hi, _ int) {
		rows := op.Tokens * op.Count
		gates, y := l.floats(op.Gates, rows), l.grid(op.Y, op.Tokens, op.Width)
		for i := lo; i < hi; i++ {
			out, factor := l.grid(op.Out, rows, op.Width).row(i), op.Factor
			if op.Root {
				factor *= sigmoid(signedRoot(gates[i]))
			} else if gates != nil {
				factor *= sigmoid(gates[i])
			}
			copy(out, y.row(i/op.Count))
			if l.scaleBy(out, factor); op.X != 0 {
				l.mix(single(out), 1, factors{data: one}, single(l.grid(op.X, rows, op.Width).row(i)))
			}
		}
	})
}

func signedRoot(x float32) float32 {
	if x == 0 {
		return 0
	}
	return float32(math.Copysign(math.Sqrt(max(math.Abs(float64(x)), 1e-6)), float64(x)))
}
