package kerneltest

import "github.com/sluice/sluice/internal/kernel"

func channelDelta(s suite) {
	for i, c := range []struct {
		rows, heads, dim int
		floor, spread    float32
	}{
		{7, 2, 16, -5, 2}, {33, 3, 40, 0, 2}, {9, 64, 128, -5, 2}, {2, 1, 256, 0, 2}, {200, 2, 136, -0.1, 2}, {1, 1, 8, -5, 2},
		{33, 2, 16, -5, 100}, {33, 2, 16, 0, 100},
	} {
		s.check(i < 2, shape(c.rows, c.heads, c.dim, int(c.spread))+flag(c.floor < 0, "floor"), func(r *Rig) {
			var ops []kernel.Op
			var batch kernel.Batch
			for _, sequences := range steps(c.rows) {
				heads := rowCount(sequences) * c.heads
				batch = r.carried(batch, sequences, c.heads, c.dim*c.dim, tolerance{opaque: true})
				ops = append(ops, &kernel.ChannelDelta{
					Batch: batch, Offset: stateOffset, Heads: c.heads, Dim: c.dim, Floor: c.floor,
					Q: r.Normal(heads*c.dim, 1), K: r.Normal(heads*c.dim, 1), V: r.Normal(heads*c.dim, 1),
					Decay: r.Normal(heads*c.dim, c.spread), Beta: r.Normal(heads, c.spread),
					Rate: r.Uniform(c.heads, -0.5, -0.01), DecayBias: r.Normal(c.heads*c.dim, 1),
					Out: r.output(heads, c.dim, summed.above(1/float64(c.dim)).over(sequences)),
				})
			}
			r.Run(ops...)
		})
	}
}
