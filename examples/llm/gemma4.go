package llm

import (
	"math"
	"slices"
	"strconv"

	"github.com/sluice/sluice/ops"
)

// gemma4 is a layer of Gemma 4. A dense network runs beside the experts, and each part has a norm on
// either side.
func gemma4(b block, x node) node {
	x = b.add(x, b.norm("post_attention_norm", b.gemmaAttention(b.norm("attn_norm", x))))
	dense := b.norm("post_ffw_norm_1", b.denseNetwork(b.norm("ffn_norm", x)))
	routed := b.norm("post_ffw_norm_2", b.gemmaExperts(x))
	x = b.add(x, b.norm("post_ffw_norm", b.add(dense, routed)))
	return b.scale(x, b.weights.scalar(b.prefix+"layer_output_scale.weight"))
}

// gemmaAttention normalises its values too, with no weight.
func (b block) gemmaAttention(x node) node {
	a := b.attention()
	qWidth, kvWidth := b.widths()
	q, k := b.project("attn_q", x, allRows(qWidth)), b.project("attn_k", x, allRows(kvWidth))
	v := k
	if !a.KeysAsValues {
		v = b.project("attn_v", x, allRows(kvWidth))
	}
	v = b.normBy(b.weights.constant(strconv.Itoa(a.HeadDim)+" ones", slices.Repeat([]float32{1}, a.HeadDim)), v, b.decoder.NormEps)
	q, k = b.headNorms(q, k)
	return b.merge(b.attend(q, k, v))
}

func (b block) denseNetwork(x node) node {
	width, hidden := b.decoder.DenseWidth, b.config.Hidden
	gate, up := b.linear("ffn_gate", x, width, hidden), b.linear("ffn_up", x, width, hidden)
	b.needs(width)
	return b.linear("ffn_down", b.op(func() (node, error) { return ops.Gate(up, gate, b.layers[b.index].FFN.Activation) }), hidden, width)
}

// gemmaExperts gives the router and the experts different norms of x.
func (b block) gemmaExperts(x node) node {
	hidden := b.config.Hidden
	scale := b.weights.scaledVector(b.prefix+"ffn_gate_inp.scale", float32(1/math.Sqrt(float64(hidden))), hidden)
	logits := b.linear("ffn_gate_inp", b.normBy(scale, x, b.decoder.NormEps), b.layers[b.index].Experts, hidden)
	x = b.norm("pre_ffw_norm_2", x)
	return b.op(func() (node, error) { return ops.MoEFromLogits(x, logits, b.Model.experts[b.index]) })
}
