package llm

// gptOSS is a layer of gpt-oss, where each head has a learned sink to spend attention on.
func gptOSS(b block, x node) node {
	q, k, v := b.qkv(b.norm("attn_norm", x))
	sinks := b.vector("attn_sinks.weight", b.decoder.Attention.Heads)
	x = b.add(x, b.merge(b.attendWithSinks(q, k, v, sinks)))
	return b.add(x, b.experts(b.norm("ffn_norm", x)))
}
