package llm

// glm4 is a layer of GLM-4.5. The full model normalises its queries' and keys' heads, and Air does not.
func glm4(b block, x node) node {
	if b.has("attn_q_norm.weight") {
		return qwen3(b, x)
	}
	return mixtral(b, x)
}
