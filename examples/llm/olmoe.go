package llm

import "github.com/sluice/sluice/ops"

// olmoe is a layer of OLMoE, which normalises queries and keys across all heads, and may clamp them.
func olmoe(b block, x node) node {
	qWidth, kvWidth := b.widths()
	q, k, v := b.qkv(b.norm("attn_norm", x))
	q, k = b.normOver("attn_q_norm", q, qWidth), b.normOver("attn_k_norm", k, kvWidth)
	x = b.add(x, b.merge(b.attend(b.clamp(q), b.clamp(k), b.clamp(v))))
	return b.add(x, b.experts(b.norm("ffn_norm", x)))
}

func (b block) clamp(x node) node {
	limit := b.decoder.Attention.Clamp
	if limit == 0 {
		return x
	}
	return b.op(func() (node, error) { return ops.Clamp(x, limit) })
}
