package checkpoint

import "strings"

// Suffixes of canonical names. The last two are the halves of an MXFP4 matrix on the hub.
const (
	weight = ".weight"
	bias   = ".bias"
	blocks = ".blocks"
	scales = ".scales"
)

var hubSuffixes = [][2]string{
	{".weight", weight}, {".bias", bias}, {"_bias", bias}, {"_blocks", blocks}, {"_scales", scales},
}

// hubStems maps transformers' names for modules to GGUF's.
var hubStems = map[string]string{
	"embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output",

	"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm",

	"self_attn.q_proj": "attn_q", "self_attn.k_proj": "attn_k", "self_attn.v_proj": "attn_v",
	"self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm",
	"self_attn.o_proj": "attn_output", "self_attn.sinks": "attn_sinks",

	"self_attn.q_a_proj": "attn_q_a", "self_attn.q_a_layernorm": "attn_q_a_norm", "self_attn.q_b_proj": "attn_q_b",
	"self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa", "self_attn.kv_a_layernorm": "attn_kv_a_norm",
	"self_attn.kv_b_proj": "attn_kv_b",

	"linear_attn.in_proj_qkv": "attn_qkv", "linear_attn.in_proj_z": "attn_gate",
	"linear_attn.in_proj_a": "ssm_alpha", "linear_attn.in_proj_b": "ssm_beta",
	"linear_attn.conv1d": "ssm_conv1d", "linear_attn.dt": "ssm_dt", "linear_attn.A_log": decayRate,
	"linear_attn.norm": "ssm_norm", "linear_attn.out_proj": "ssm_out",

	"mlp.gate": "ffn_gate_inp", "mlp.router": "ffn_gate_inp", "mlp.router.layer": "ffn_gate_inp",
	"mlp.gate.e_score_correction": "exp_probs_b", "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
	"mlp.input_linear": "ffn_gate_up_exps", "mlp.output_linear": "ffn_down_exps",
}

// decayRate is the one tensor that GGUF names without a suffix.
const decayRate = "ssm_a"

// hubProjections maps the last word in the name of a feed-forward matrix, and hubOwners the rest.
var (
	hubProjections = map[string]string{
		"gate_proj": "ffn_gate", "up_proj": "ffn_up", "down_proj": "ffn_down", "gate_up_proj": "ffn_gate_up",
		"w1": "ffn_gate", "w3": "ffn_up", "w2": "ffn_down",
	}
	hubOwners = map[string]string{
		"mlp": denseOwner, "mlp.experts": routedOwner, "mlp.shared_expert": sharedOwner, "mlp.shared_experts": sharedOwner,
	}
)

// canonical returns GGUF's name for a tensor that transformers saved. A name it does not know
// keeps its layer, so that it is refused there and not overlooked.
func canonical(name string) string {
	name = strings.TrimPrefix(strings.TrimPrefix(name, "model."), "language_model.")
	var prefix string
	if i, rest, ok := cutIndex(name, "layers."); ok {
		prefix, name = layerPrefix(i), strings.Replace(rest, "block_sparse_moe.", "mlp.", 1)
	}
	stem, suffix := name, weight
	for _, s := range hubSuffixes {
		if before, ok := strings.CutSuffix(name, s[0]); ok {
			stem, suffix = before, s[1]
			break
		}
	}
	switch stem, ok := canonicalStem(stem); {
	case !ok:
		return prefix + name
	case stem == decayRate:
		return prefix + stem
	default:
		return prefix + stem + suffix
	}
}

func canonicalStem(stem string) (string, bool) {
	if known, ok := hubStems[stem]; ok {
		return known, true
	}
	dot := strings.LastIndexByte(stem, '.')
	projection, ok := hubProjections[stem[dot+1:]]
	if !ok || dot < 0 {
		return "", false
	}
	if expert, rest, ok := cutIndex(stem, "mlp.experts."); ok && rest == stem[dot+1:] {
		return expertStem(projection, expert), true
	}
	owner, ok := hubOwners[stem[:dot]]
	return projection + owner, ok
}
