package kerneltest

import "github.com/sluice/sluice/internal/kernel"

func streams(s suite) {
	for i, c := range []kernel.Streams{{Tokens: 7, Count: 3, Width: 67}, {Tokens: 1, Count: 4, Width: 2560}, {Tokens: 70, Count: 2, Width: 300}} {
		s.check(i == 0, shape(c.Tokens, c.Count, c.Width), func(r *Rig) {
			rows := c.Tokens * c.Count
			x, y := r.Normal(rows*c.Width, 1), r.Normal(c.Tokens*c.Width, 1)
			gates := r.Floats(append([]float32{0, -1e-9}, r.normals(rows-2, 2)...))
			r.Run(
				&kernel.StreamNorm{Streams: c, X: x, Weight: r.Normal(c.Count*c.Width, 1), Out: r.output(rows, c.Width, summed), Eps: 0.01},
				&kernel.MixStreams{Streams: c, X: x, Gates: r.Normal(rows*c.Width, 2), Out: r.output(c.Tokens, c.Width, single)},
				&kernel.Inject{Streams: c, Y: y, Out: r.output(rows, c.Width, exactly), Factor: 1},
				&kernel.Inject{Streams: c, X: x, Gates: gates, Y: y, Out: r.output(rows, c.Width, single), Factor: 2},
				&kernel.Inject{Streams: c, Gates: gates, Y: y, Out: r.output(rows, c.Width, single), Factor: 1, Root: true},
			)
		})
	}
}
