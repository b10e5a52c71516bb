package llm

// A family is how one architecture is built.
type family struct {
	layer   func(b block, x node) node
	network networkNames // zero unless all its ops have gradients
}

// networkNames are those that transformers gives a layer's feed-forward part, which adapters go by.
type networkNames struct {
	experts, router, shared string
	interleaved             bool // the experts' gate and up rows alternate
}

var (
	qwenNetwork  = networkNames{experts: "mlp.experts", router: "mlp.gate", shared: "mlp.shared_expert"}
	otherNetwork = networkNames{experts: "mlp.experts", router: "mlp.gate", shared: "mlp.shared_experts"}
)

// families gives each family that package checkpoint lists its graph, which that package lies below. The keys are
// those of checkpoint.Config.Family.
var families = map[string]family{
	"deepseek_v2":   {deepSeek, otherNetwork},
	"deepseek_v3":   {deepSeek, otherNetwork},
	"deepseek_v4":   {layer: deepSeek4},
	"gemma4":        {gemma4, networkNames{experts: "experts"}},
	"glm4_moe":      {glm4, otherNetwork},
	"glm4_moe_lite": {deepSeek, otherNetwork},
	"glm5_next":     {layer: glm5Next},
	"glm_moe_dsa":   {layer: glm5},
	"gpt_oss":       {gptOSS, networkNames{experts: "mlp.experts", router: "mlp.router", interleaved: true}},
	"granitemoe":    {granite, networkNames{experts: "block_sparse_moe.experts", router: "block_sparse_moe.router"}},
	"minimax_m2":    {miniMax2, otherNetwork},
	"mixtral":       {mixtral, otherNetwork},
	"olmoe":         {olmoe, otherNetwork},
	"qwen2_moe":     {qwen2, qwenNetwork},
	"qwen3_5_moe":   {qwen35, qwenNetwork},
	"qwen3_moe":     {qwen3, qwenNetwork},
	"qwen3_next":    {qwen3Next, qwenNetwork},
	"qwen4_exp":     {layer: qwen4},
}
