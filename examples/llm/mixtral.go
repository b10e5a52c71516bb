package llm

// mixtral is a layer of Mixtral: plain attention, then experts.
func mixtral(b block, x node) node {
	x = b.add(x, b.merge(b.attend(b.qkv(b.norm("attn_norm", x)))))
	return b.add(x, b.experts(b.norm("ffn_norm", x)))
}
