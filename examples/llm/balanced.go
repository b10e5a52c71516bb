package llm

import "github.com/sluice/sluice/ops"

// connectBalanced is connect for DeepSeek's hyper-connections, which also mix the streams with each other.
func (b block) connectBalanced(prefix string, x node, part func(node) node) node {
	n := b.decoder.Streams.Count
	weights := b.balance(prefix, x, (2+n)*n, 3)
	y := part(b.op(func() (node, error) { return b.residual().Read(x, weights) }))
	return b.op(func() (node, error) { return b.residual().Write(x, y, weights) })
}

// joinBalanced is what comes before the head.
func (b block) joinBalanced(x node) node {
	if s := b.decoder.Streams; s.Averaged {
		gates := b.scale(x, 0) // which let half of each stream through
		half := b.op(func() (node, error) { return b.residual().Mix(x, gates) })
		return b.norm("output_norm", b.scale(half, 2/float32(s.Count)))
	}
	weights := b.balance("output_hc_", x, b.decoder.Streams.Count, 1)
	return b.norm("output_norm", b.op(func() (node, error) { return b.residual().Read(x, weights) }))
}

// balance returns so many weights, in so many parts.
func (b block) balance(prefix string, x node, weights, parts int) node {
	s := b.decoder.Streams
	logits := b.linear(prefix+"fn", b.bareNorm(x, b.streamValues()), weights, b.streamValues())
	config := ops.BalanceConfig{
		Scales: b.vector(prefix+"scale.weight", parts), Base: b.vector(prefix+"base.weight", weights),
		Iterations: s.Iterations, Eps: s.Eps, ReadOnly: parts == 1,
	}
	return b.op(func() (node, error) { return b.residual().Balance(logits, config) })
}
