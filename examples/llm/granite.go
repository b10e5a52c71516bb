package llm

// granite is a layer of Granite-MoE, which scales down whatever it adds to the residual stream.
func granite(b block, x node) node {
	share := b.decoder.ResidualScale
	x = b.add(x, b.scale(b.merge(b.attend(b.qkv(b.norm("attn_norm", x)))), share))
	return b.add(x, b.scale(b.experts(b.norm("ffn_norm", x)), share))
}
