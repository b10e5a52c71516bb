package llm

// qwen2 is a layer of Qwen2-MoE and Qwen1.5-MoE. It is drawn as Mixtral's is: the biases and the
// gated shared expert that set it apart come with the weights.
func qwen2(b block, x node) node { return mixtral(b, x) }
