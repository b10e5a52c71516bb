package llm

import "github.com/sluice/sluice/ops"

// deepSeek4 is a layer of DeepSeek-V4: compressed attention and then experts, each between the residual's streams.
func deepSeek4(b block, x node) node {
	x = b.connectBalanced("hc_attn_", x, func(x node) node { return b.compressedAttention(b.norm("attn_norm", x)) })
	return b.connectBalanced("hc_ffn_", x, func(x node) node {
		if x = b.norm("ffn_norm", x); b.weights.ckpt.HasExpertTable(b.index) {
			return b.hashedExperts(x)
		}
		return b.experts(x)
	})
}

// hashedExperts is experts where a table chooses them by the token's id, and the router only weights them.
func (b block) hashedExperts(x node) node {
	l, ckpt := b.layers[b.index], b.weights.ckpt
	table := b.weights.get(b.prefix+"table of experts", func(w *weight) error {
		w.bytes, w.load = 4*b.config.Vocabulary*l.Router.TopK, func(rt *ops.Runtime) (*ops.Weight, error) {
			m, err := ckpt.ExpertTable(b.index)
			if err != nil {
				return nil, err
			}
			return rt.NewWeight(m, nil)
		}
		return nil
	})
	chosen := b.op(func() (node, error) { return ops.Embed(b.ids, table) })
	logits := b.linear("ffn_gate_inp", x, l.Experts, l.Hidden)
	logits = b.op(func() (node, error) { return ops.KeepColumns(logits, chosen) })
	return b.op(func() (node, error) { return ops.MoEFromLogits(x, logits, b.Model.experts[b.index]) })
}
