package llm

// qwen3 is a layer of Qwen3-MoE, which normalises each head of its queries and keys.
func qwen3(b block, x node) node {
	q, k, v := b.qkv(b.norm("attn_norm", x))
	q, k = b.headNorms(q, k)
	x = b.add(x, b.merge(b.attend(q, k, v)))
	return b.add(x, b.experts(b.norm("ffn_norm", x)))
}
