package llm

import (
	"strings"

	"github.com/sluice/sluice/ops"
)

// deltaAttention is Kimi's: a gated delta net in which each channel of a key decays at its own pace.
func (b block) deltaAttention(x node) node {
	net, hidden := b.decoder.DeltaNet, b.config.Hidden
	heads, dim, width := net.KeyHeads, net.KeyDim, net.KeyHeads*net.KeyDim
	taps := func(part string) *ops.Weight {
		if fused := "ssm_conv1d.weight"; b.has(fused) {
			return b.weights.vectorPart(b.prefix+fused, strings.Index("qkv", part), 3, 3*width, net.Taps)
		}
		return b.vector("ssm_conv1d_"+part+".weight", width, net.Taps)
	}
	convolved := func(part string) node {
		y, conv := b.linear("attn_"+part, x, width, hidden), ops.ConvConfig{Weight: taps(part)}
		return b.op(func() (node, error) { return ops.CausalConv(y, b.sequences, conv) })
	}
	lowRank := func(module string) node {
		return b.linear(module+"_b", b.linear(module+"_a", x, dim, hidden), width, dim)
	}

	q, k, v := convolved("q"), convolved("k"), convolved("v")
	decay, gate, beta := lowRank("ssm_f"), lowRank("ssm_g"), b.linear("ssm_beta", x, heads, hidden)
	config := ops.DeltaAttentionConfig{
		Heads: heads, HeadDim: dim, Rate: b.vector("ssm_a", heads), DecayBias: b.vector("ssm_dt.bias", width), Floor: net.Floor,
	}
	b.needs(channels(net))
	b.keeps(width*dim + (net.Taps-1)*channels(net))
	y := b.normOver("ssm_norm", b.op(func() (node, error) { return ops.DeltaAttention(q, k, v, decay, beta, b.sequences, config) }), dim)
	return b.linear("attn_output", b.op(func() (node, error) { return ops.SigmoidGate(y, gate) }), hidden, width)
}
