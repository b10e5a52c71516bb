package llm

// qwen3Next is a layer of Qwen3-Next. It has Qwen3.5's parts, and only stores the inputs of its delta
// nets otherwise: fused, with the rows that belong to each key head together.
func qwen3Next(b block, x node) node { return b.hybrid(x, block.groupedDeltaInputs) }

func (b block) groupedDeltaInputs(x node) (qkv, gate, decay, beta node) {
	net, hidden := b.decoder.DeltaNet, b.config.Hidden
	heads := net.ValueHeads / net.KeyHeads
	if b.has("ssm_in.weight") {
		fused := grouping{net.KeyHeads, []int{net.KeyDim, net.KeyDim, heads * net.ValueDim, heads * net.ValueDim}}
		qkv = b.linearRows("ssm_in", x, fused.rows("queries, keys and values", 0, 1, 2), hidden)
		gate = b.linearRows("ssm_in", x, fused.rows("gates", 3), hidden)
	} else { // llama.cpp's converter now takes those apart
		qkv, gate = b.deltaQKV(x)
	}
	rates := grouping{net.KeyHeads, []int{heads, heads}}
	return qkv, gate, b.linearRows("ssm_ba", x, rates.rows("decay", 1), hidden), b.linearRows("ssm_ba", x, rates.rows("beta", 0), hidden)
}
