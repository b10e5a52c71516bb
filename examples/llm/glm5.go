package llm

// glm5 is a layer of GLM-5: latent attention over the positions that an index chooses, then experts.
func glm5(b block, x node) node {
	x = b.add(x, b.indexedLatentAttention(b.norm("attn_norm", x)))
	return b.add(x, b.experts(b.norm("ffn_norm", x)))
}

// glm5Next is a layer of GLM-5.3-Flash. Its residual is several streams, and most layers have delta attention.
func glm5Next(b block, x node) node {
	attention := b.indexedLatentAttention
	if b.has("ssm_a") {
		attention = b.deltaAttention
	}
	x = b.connectBalanced("hc_attn_", x, func(x node) node { return attention(b.norm("attn_norm", x)) })
	return b.connectBalanced("hc_ffn_", x, func(x node) node { return b.experts(b.norm("ffn_norm", x)) })
}
