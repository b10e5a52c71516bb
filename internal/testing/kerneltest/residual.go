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

func balancedStreams(s suite) {
	for i, c := range []kernel.Streams{{Tokens: 7, Count: 3, Width: 67}, {Tokens: 1, Count: 4, Width: 4096}, {Tokens: 9, Count: 16, Width: 300}, {Tokens: 2, Count: 1, Width: 8}} {
		s.check(i == 0, shape(c.Tokens, c.Count, c.Width), func(r *Rig) {
			rows, all := c.Tokens*c.Count, (2+c.Count)*c.Count
			balance := func(width, parts int) *kernel.Balance {
				return &kernel.Balance{
					Logits: r.Normal(c.Tokens*width, 1), Base: r.Normal(width, 1), Scales: r.Normal(parts, 1), Out: r.output(c.Tokens, width, summed),
					Tokens: c.Tokens, Count: c.Count, Iterations: 1 + 6*i, Eps: 0.01, ReadOnly: parts == 1,
				}
			}
			x, weights := r.Normal(rows*c.Width, 1), r.Normal(c.Tokens*all, 1)
			r.Run(
				balance(all, 3), balance(c.Count, 1),
				&kernel.Blend{Streams: c, X: x, Weights: weights, Out: r.output(c.Tokens, c.Width, single), Stride: all},
				&kernel.Blend{Streams: c, X: x, Y: r.Normal(c.Tokens*c.Width, 1), Weights: weights, Out: r.output(rows, c.Width, single), Stride: all},
			)
		})
	}
}
