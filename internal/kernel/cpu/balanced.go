package cpu

import "github.com/sluice/sluice/internal/kernel"

func (l launch) balance(op *kernel.Balance) {
	ranges(l, op, op.Tokens, op.Width()*(expCost+4*op.Iterations), func(l launch, op *kernel.Balance, lo, hi, _ int) {
		n, width := op.Count, op.Width()
		base, scales := l.floats(op.Base, width), l.floats(op.Scales, min(width/n, 3))
		for t := lo; t < hi; t++ {
			out := l.grid(op.Out, op.Tokens, width).row(t)
			for i, x := range l.grid(op.Logits, op.Tokens, width).row(t) {
				out[i] = x*scales[min(i/n, 2)] + base[i]
			}
			for i, z := range out[:n] {
				out[i] = sigmoid(z) + op.Eps
			}
			if op.ReadOnly {
				continue
			}
			for i, z := range out[n : 2*n] {
				out[n+i] = 2 * sigmoid(z)
			}
			sinkhorn(dense(out[2*n:], n, n), op.Iterations, op.Eps)
		}
	})
}

func sinkhorn(m grid, iterations int, eps float32) {
	for i := range m.rows {
		row := m.row(i)
		score(kernel.SoftmaxScores, row, row)
		for j := range row {
			row[j] += eps
		}
	}
	normalise := func(lines factors) {
		for i := range m.rows {
			line, sum := lines.data[i*lines.down:], float32(0)
			for j := range m.rows {
				sum += line[j*lines.across]
			}
			for j := range m.rows {
				line[j*lines.across] /= sum + eps
			}
		}
	}
	normalise(m.transposed())
	for range iterations - 1 {
		normalise(m.factors())
		normalise(m.transposed())
	}
}

func (l launch) blend(op *kernel.Blend) {
	ranges(l, op, op.Tokens, op.Count*op.Width/2, func(l launch, op *kernel.Blend, lo, hi, _ int) {
		n := op.Count
		for t := lo; t < hi; t++ {
			x, weights := l.grid(op.X, op.Tokens*n, op.Width).rowRange(t*n, (t+1)*n), l.grid(op.Weights, op.Tokens, op.Stride).row(t)
			if op.Y == 0 {
				l.mix(single(l.grid(op.Out, op.Tokens, op.Width).row(t)), 0, single(weights).factors(), x)
				continue
			}
			out := l.grid(op.Out, op.Tokens*n, op.Width).rowRange(t*n, (t+1)*n)
			l.mix(out, 0, single(weights[n:]).transposed(), single(l.grid(op.Y, op.Tokens, op.Width).row(t)))
			l.mix(out, 1, dense(weights[2*n:], n, n).transposed(), x)
		}
	})
}
