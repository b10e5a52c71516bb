package llm

import (
	"github.com/sluice/sluice/moe/checkpoint"
	"github.com/sluice/sluice/ops"
)

// qwen35 is a layer of Qwen3.5-MoE or Qwen3.6-MoE. Most mix tokens with a gated delta net, whose
// state does not grow, and the rest with gated attention.
func qwen35(b block, x node) node {
	mix := b.gatedAttention
	if b.has("ssm_a") {
		mix = b.gatedDeltaNet
	}
	x = b.add(x, mix(b.norm("attn_norm", x)))
	return b.add(x, b.experts(b.norm("ffn_norm", x)))
}

func (b block) gatedAttention(x node) node {
	q, gate, k, v := b.gatedQKV(x)
	q, k = b.headNorms(q, k)
	heads := b.attend(q, k, v)
	return b.merge(b.op(func() (node, error) { return ops.SigmoidGate(heads, gate) }))
}

func (b block) gatedDeltaNet(x node) node {
	net, hidden := b.decoder.DeltaNet, b.config.Hidden
	width := net.ValueHeads * net.ValueDim
	config := ops.DeltaNetConfig{
		KeyHeads: net.KeyHeads, ValueHeads: net.ValueHeads, KeyDim: net.KeyDim, ValueDim: net.ValueDim, Tiled: net.Tiled,
		Conv:      b.vector("ssm_conv1d.weight", channels(net), net.Taps),
		Rate:      b.vector("ssm_a", net.ValueHeads),
		DecayBias: b.vector("ssm_dt.bias", net.ValueHeads),
	}
	qkv, gate := b.linear("attn_qkv", x, channels(net), hidden), b.linear("attn_gate", x, width, hidden)
	decay, beta := b.linear("ssm_alpha", x, net.ValueHeads, hidden), b.linear("ssm_beta", x, net.ValueHeads, hidden)

	heads := b.op(func() (node, error) { return ops.DeltaNet(qkv, decay, beta, b.batch, config) })
	heads = b.normOver("ssm_norm", heads, net.ValueDim)
	return b.linear("ssm_out", b.op(func() (node, error) { return ops.SiLUGate(heads, gate) }), hidden, width)
}

// channels returns how many values a token's queries, keys and values have together.
func channels(net checkpoint.DeltaNet) int {
	return 2*net.KeyHeads*net.KeyDim + net.ValueHeads*net.ValueDim
}
