package llm

import "github.com/sluice/sluice/ops"

// With hyper-connections the residual is several streams. Each part of a layer reads a mix of them, and
// adds its result to all.

func (b block) residual() ops.Residual {
	return ops.Residual{Streams: b.decoder.Streams.Count, Width: b.config.Hidden}
}

func (b block) streamValues() int { return b.decoder.Streams.Count * b.config.Hidden }

// streamNorm normalises each stream, and multiplies it by a factor.
func (b block) streamNorm(module string, x node, factor float32) node {
	w := b.weights.scaledVector(b.prefix+module+".weight", factor, b.streamValues())
	return b.op(func() (node, error) { return b.residual().Norm(x, w, b.decoder.NormEps) })
}

// connect puts a part between the streams. Its modules' names start with prefix.
func (b block) connect(prefix string, x node, part func(node) node) node {
	s := b.decoder.Streams
	normed := b.meanNorm(prefix, x)
	low, gates := b.linearPair(prefix+"down_inject", prefix+"down", prefix+"inject", normed, s.Rank, s.Count, b.streamValues())
	y := part(b.mix(prefix, normed, low))
	return b.op(func() (node, error) { return b.residual().Add(x, y, gates) })
}

// joinStreams is what comes before the head, in place of a norm.
func (b block) joinStreams(x node) node {
	const prefix = "output_hc_"
	normed := b.meanNorm(prefix, x)
	return b.mix(prefix, normed, b.linear(prefix+"down", normed, b.decoder.Streams.Rank, b.streamValues()))
}

// meanNorm divides by the number of streams too, as everything that reads it would.
func (b block) meanNorm(prefix string, x node) node {
	return b.streamNorm(prefix+"norm", x, 1/float32(b.decoder.Streams.Count))
}

func (b block) mix(prefix string, normed, low node) node {
	low = b.op(func() (node, error) { return ops.SiLU(low) })
	gates := b.linear(prefix+"up", low, b.streamValues(), b.decoder.Streams.Rank)
	return b.op(func() (node, error) { return b.residual().Mix(normed, gates) })
}
