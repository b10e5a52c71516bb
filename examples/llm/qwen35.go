package llm

import (
	"github.com/sluice/sluice/moe/checkpoint"
	"github.com/sluice/sluice/ops"
)

// qwen35 is a layer of Qwen3.5-MoE or Qwen3.6-MoE.
func qwen35(b block, x node) node { return b.hybrid(x, block.deltaInputs) }

// A deltaProjection makes the inputs of a delta net, from matrices as one family stores them.
type deltaProjection func(b block, x node) (qkv, gate, decay, beta node)

// hybrid is a layer of a model in which most mix tokens with a gated delta net, whose state does not
// grow, and the rest with gated attention.
func (b block) hybrid(x node, project deltaProjection) node {
	if normed := b.norm("attn_norm", x); b.has("ssm_a") {
		x = b.add(x, b.gatedDeltaNet(project(b, normed)))
	} else {
		x = b.add(x, b.gatedAttention(normed, b.attend))
	}
	return b.add(x, b.experts(b.norm("ffn_norm", x)))
}

func (b block) gatedAttention(x node, attend func(q, k, v node) node) node {
	q, gate, k, v := b.gatedQKV(x)
	q, k = b.headNorms(q, k)
	heads := attend(q, k, v)
	return b.merge(b.op(func() (node, error) { return ops.SigmoidGate(heads, gate) }))
}

func (b block) deltaInputs(x node) (qkv, gate, decay, beta node) {
	heads, hidden := b.decoder.DeltaNet.ValueHeads, b.config.Hidden
	qkv, gate = b.deltaQKV(x)
	beta, decay = b.linearPair("ssm_beta_alpha", "ssm_beta", "ssm_alpha", x, heads, heads, hidden)
	return qkv, gate, decay, beta
}

func (b block) deltaQKV(x node) (qkv, gate node) {
	net, hidden := b.decoder.DeltaNet, b.config.Hidden
	return b.linearPair("attn_qkv_gate", "attn_qkv", "attn_gate", x, channels(net), net.ValueHeads*net.ValueDim, hidden)
}

func (b block) gatedDeltaNet(qkv, gate, decay, beta node) node {
	net, hidden := b.decoder.DeltaNet, b.config.Hidden
	width := net.ValueHeads * net.ValueDim
	config := ops.DeltaNetConfig{
		KeyHeads: net.KeyHeads, ValueHeads: net.ValueHeads, KeyDim: net.KeyDim, ValueDim: net.ValueDim, Tiled: net.Tiled,
		Conv:      b.vector("ssm_conv1d.weight", channels(net), net.Taps),
		Rate:      b.vector("ssm_a", net.ValueHeads),
		DecayBias: b.vector("ssm_dt.bias", net.ValueHeads),
	}
	b.needs(channels(net))
	b.keeps(width*net.KeyDim + (net.Taps-1)*channels(net))
	gated := ops.SiLUGate
	if net.SigmoidGate {
		gated = ops.SigmoidGate
	}
	heads := b.op(func() (node, error) { return ops.DeltaNet(qkv, decay, beta, b.sequences, config) })
	heads = b.normOver("ssm_norm", heads, net.ValueDim)
	return b.linear("ssm_out", b.op(func() (node, error) { return gated(heads, gate) }), hidden, width)
}

// channels returns how many values a token's queries, keys and values have together.
func channels(net checkpoint.DeltaNet) int {
	return 2*net.KeyHeads*net.KeyDim + net.ValueHeads*net.ValueDim
}
