package cpu

import (
	"math"

	"github.com/sluice/sluice/internal/kernel"
)

// entropySpace holds the slopes of a row's cap.
func (b *backend) entropySpace(s *scratch, op *kernel.CrossEntropy) perWorker {
	return b.takePerWorker(s, 1, op.Width)
}

func (l launch) crossEntropy(op *kernel.CrossEntropy, space perWorker) {
	each(l, with(op, space), op.Rows, op.Rows*op.Width, func(l launch, a spaced[kernel.CrossEntropy, perWorker], i, worker int) {
		op, slopes := a.op, a.space.of(worker).row(0)
		row, target := l.grid(op.Logits, op.Rows, op.Width).row(i), l.index(op.Targets, op.Rows)[i]
		for j := 0; op.Cap > 0 && j < len(row); j++ {
			y := tanh(row[j] / op.Cap)
			row[j], slopes[j] = op.Cap*y, 1-y*y
		}
		peak := l.largest(row)
		behind := peak - row[target]
		total := l.exps(row, peak)
		if l.floats(op.Losses, op.Rows)[i] = behind + float32(math.Log(float64(total))); !op.Back {
			return
		}
		l.scaleBy(row, op.Factor/total)
		if row[target] -= op.Factor; op.Cap > 0 {
			l.times(row, row, slopes, 1)
		}
	})
}
