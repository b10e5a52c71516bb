package llm

import "github.com/sluice/sluice/moe/checkpoint"

// qwen3Next is a layer of Qwen3-Next. It has Qwen3.5's parts, and only stores the inputs of its delta
// nets otherwise: fused, with the rows that belong to each key head together.
func qwen3Next(b block, x node) node { return b.hybrid(x, block.groupedDeltaInputs) }

func (b block) groupedDeltaInputs(x node) (qkv, gate, decay, beta node) {
	net, hidden := b.decoder.DeltaNet, b.config.Hidden
	heads := net.ValueHeads / net.KeyHeads
	if b.has("ssm_in.weight") {
		fused := deltaGroups(net)
		qkv = b.linearRows("ssm_in", x, fused.rows("queries, keys and values", 0, 1, 2), hidden)
		gate = b.linearRows("ssm_in", x, fused.rows("gates", 3), hidden)
	} else { // llama.cpp's converter now takes those apart
		qkv, gate = b.deltaQKV(x)
	}
	rates := grouping{net.KeyHeads, []int{heads, heads}}
	return qkv, gate, b.linearRows("ssm_ba", x, rates.rows("decay", 1), hidden), b.linearRows("ssm_ba", x, rates.rows("beta", 0), hidden)
}

// deltaGroups has the queries, keys, values and gates of each key head.
func deltaGroups(net checkpoint.DeltaNet) grouping {
	values := net.ValueHeads / net.KeyHeads * net.ValueDim
	return grouping{net.KeyHeads, []int{net.KeyDim, net.KeyDim, values, values}}
}
