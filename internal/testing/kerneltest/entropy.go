package kerneltest

import (
	"math"

	"github.com/sluice/sluice/internal/kernel"
)

func crossEntropy(s suite) {
	spoiled := tolerance{opaque: true} // without Back, a backend leaves what it likes in the logits
	for i, c := range [][2]int{{7, 1031}, {2, 1}, {33, 37}, {2, 151_936}} {
		for _, limit := range []float32{0, 5} {
			rows, width := c[0], c[1]
			s.check(i == 0, shape(rows, width)+flag(limit > 0, "capped"), func(r *Rig) {
				const factor = 0.25
				// The twin adds a row's terms one by one, so its own error grows with the root of their number.
				tol := summed.times(max(math.Sqrt(float64(width))/64, 1))
				logits, targets := r.normals(rows*width, 2), r.Ints(append(r.picks(rows-1, width), int32(width-1)))
				loss := kernel.CrossEntropy{
					Logits: r.update(logits, width, spoiled), Targets: targets, Losses: r.output(rows, 1, tol.above(1)), Rows: rows, Width: width, Cap: limit,
				}
				back := loss
				back.Logits, back.Losses = r.update(logits, width, tol.above(factor/float64(width))), r.output(rows, 1, tol.above(1))
				back.Back, back.Factor = true, factor
				r.Run(&loss, &back)
			})
		}
	}
	s.check(thorough, "extremes", func(r *Rig) {
		logits := r.update([]float32{1e4, 1e4 - 1, -inf, -1e4, -1e4, -1e4, 0, nan, 1}, 3, spoiled)
		r.Run(&kernel.CrossEntropy{Logits: logits, Targets: r.Ints([]int32{1, 2, 0}), Losses: r.output(3, 1, single.withGaps()), Rows: 3, Width: 3})
	})
}

func limitBack(s suite) {
	for i, n := range lengths {
		s.check(i == 0, shape(n), func(r *Rig) {
			x := append(r.normals(n-1, 3), -2) // the limit itself passes the gradient
			r.Run(&kernel.LimitBack{X: r.Floats(x), Grad: r.Normal(n, 1), Out: r.Output(n), N: n, Limit: 2},
				&kernel.LimitBack{X: r.Floats(x), Grad: r.Normal(n, 1), Out: r.output(1, n, single.above(1)), N: n, Limit: 2, Soft: true})
		})
	}
}
