package llm

// deepSeek is a layer of DeepSeek-V2 and V3, Kimi-K2 and GLM-4.7-Flash: latent attention, then experts.
func deepSeek(b block, x node) node {
	x = b.add(x, b.latentAttention(b.norm("attn_norm", x)))
	return b.add(x, b.experts(b.norm("ffn_norm", x)))
}
