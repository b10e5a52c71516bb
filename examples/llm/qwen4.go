package llm

// qwen4 is a layer of Qwen4. It has Qwen3.5's parts, but its residual is several streams, its attention is
// sparse, and a layer may first recall what a table holds for the last few tokens.
func qwen4(b block, x node) node {
	x = b.recallNGrams(x)
	x = b.connect("hc_attn_", x, func(x node) node {
		if b.has("ssm_a") {
			return b.gatedDeltaNet(b.deltaInputs(x))
		}
		return b.gatedAttention(x, func(q, k, v node) node { return b.attendSparsely(q, k, v, x) })
	})
	return b.connect("hc_ffn_", x, b.experts)
}
