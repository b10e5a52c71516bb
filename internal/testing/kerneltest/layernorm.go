package kerneltest

import "github.com/sluice/sluice/internal/kernel"

func layerNorm(s suite) {
	for i, c := range []struct{ rows, width int }{{7, 24}, {1, 128}, {33, 129}, {300, 256}, {2, 1}} {
		s.check(i < 2, shape(c.rows, c.width), func(r *Rig) {
			r.Run(&kernel.LayerNorm{
				X: r.Uniform(c.rows*c.width, -1, 3), Weight: r.Normal(c.width, 1), Bias: r.Normal(c.width, 1),
				Out: r.output(c.rows, c.width, summed), Rows: c.rows, Width: c.width, Eps: 1e-6,
			})
		})
	}
}
