package checkpoint

import (
	"fmt"

	"github.com/sluice/sluice/moe"
)

// These families route as DeepSeek does. Sluice has no latent attention, so only GLM has a decoder.

var glm4 = family{
	name: "glm4_moe", archs: []string{"glm4moe"},
	defaults: `{"vocab_size": 151552, "hidden_size": 4096, "num_hidden_layers": 46, "max_position_embeddings": 131072,
		"num_attention_heads": 96, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 10000, "partial_rotary_factor": 0.5,
		"intermediate_size": 10944, "moe_intermediate_size": 1408, "num_experts": 128, "num_experts_per_tok": 8,
		"n_shared_experts": 1, "norm_topk_prob": true, "routed_scaling_factor": 1, "n_group": 1, "topk_group": 1}`,
	// No published model has groups, and the converter once left them out.
	layers: func(s *settings, t *table) []blueprint {
		s.require(normalize)
		return groupedLayers(s, t)
	},
	rope:    ropeStyle{partial: true},
	decoder: func(*settings, *Decoder) {},
}

var (
	groupCount    = key{"n_group", "expert_group_count"}
	topGroupCount = key{"topk_group", "expert_group_used_count"}
)

var latentAttentionNames = renaming{
	"self_attn.q_a_proj.": "attn_q_a.", "self_attn.q_a_layernorm.": "attn_q_a_norm.", "self_attn.q_b_proj.": "attn_q_b.",
	"self_attn.kv_a_proj_with_mqa.": "attn_kv_a_mqa.", "self_attn.kv_a_layernorm.": "attn_kv_a_norm.",
	"self_attn.kv_b_proj.": "attn_kv_b.",
}

// deepSeek3 also stands for a GGUF of version 2, which differs only in its settings.
var deepSeek3 = family{
	name: "deepseek_v3", archs: []string{"deepseek2"},
	defaults: `{"vocab_size": 129280, "hidden_size": 7168, "num_hidden_layers": 61, "max_position_embeddings": 4096,
		"intermediate_size": 18432, "moe_intermediate_size": 2048, "num_experts": 256, "num_experts_per_tok": 8,
		"n_shared_experts": 1, "norm_topk_prob": true, "routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4}`,
	hubNames: latentAttentionNames,
	// The converter writes expert_weights_norm only if it is true.
	layers: func(s *settings, t *table) []blueprint {
		s.require(groupCount)
		return groupedLayers(s, t)
	},
}

var deepSeek2 = family{
	name: "deepseek_v2",
	defaults: `{"vocab_size": 102400, "hidden_size": 4096, "num_hidden_layers": 32, "max_position_embeddings": 2048,
		"intermediate_size": 11008, "moe_intermediate_size": 1407, "num_experts": 64,
		"n_shared_experts": 2, "routed_scaling_factor": 1, "scoring_func": "softmax", "topk_method": "greedy"}`,
	hubNames: latentAttentionNames,
	layers: func(s *settings, t *table) []blueprint {
		if s.flag(normalize, false) { // DeepSeek's code then drops the scale, and transformers' ignores the key
			refuse(s, normalize, true)
		}
		return groupedLayers(s, t)
	},
}

func groupedLayers(s *settings, t *table) []blueprint {
	b := softmaxLayer(s, expertWidth, s.flag(normalize, false))
	r := &b.Router
	r.Scoring = scoring(s, t)
	scale, sharedCount := key{"routed_scaling_factor", "expert_weights_scale"}, key{"n_shared_experts", "expert_shared_count"}
	s.require(scale)
	s.require(sharedCount)
	if s.isGGUF() {
		r.Scale = float32(s.number(scale, 1)) // zero is none, as in a moe.Router
	} else {
		r.Scale = float32(s.positive(scale, 1))
	}

	if best := groupBest(s, r.Scoring); best > 0 {
		if all, top := groups(s); all > 1 && top != all {
			r.Groups, r.TopGroups, r.GroupBest = all, top, best
		}
	}
	if shared := s.integer(sharedCount, 0, maxSize); shared > 0 {
		b.share(shared * b.FFN.Width)
	}
	return b.repeat(s, t)
}

// groups returns how many groups the experts are in, and from how many of them a token chooses.
func groups(s *settings) (all, top int) {
	all, top = s.optionalSize(groupCount, 1), s.optionalSize(topGroupCount, 1)
	if all > 1 || top > 1 {
		return s.size(groupCount), s.size(topGroupCount)
	}
	return 1, 1
}

func scoring(s *settings, t *table) moe.Scoring {
	k := key{"scoring_func", "expert_gating_func"}
	var name string
	switch {
	case !s.isGGUF():
		name = s.word(k, "sigmoid")
	case s.optionalSize(k, 0) > 0:
		name = fmt.Sprint(s.size(k))
	case t.has(layerPrefix(t.layers-1) + "exp_probs_b.bias"): // unstated, and only sigmoid routers have one
		return moe.Sigmoid
	default:
		return moe.Softmax
	}
	scoring, ok := map[string]moe.Scoring{"softmax": moe.Softmax, "1": moe.Softmax, "sigmoid": moe.Sigmoid, "2": moe.Sigmoid}[name]
	if !ok {
		refuse(s, k, fmt.Sprintf("%.64q", name))
	}
	return scoring
}

// groupBest returns how many of its best experts a group is ranked by, or zero to ignore groups.
func groupBest(s *settings, scoring moe.Scoring) int {
	k, usual := key{hub: "topk_method"}, "noaux_tc"
	if scoring == moe.Softmax {
		usual = "group_limited_greedy"
	}
	method := s.word(k, usual)
	best, ok := map[string]int{"greedy": 0, "group_limited_greedy": 1, "noaux_tc": 2}[method]
	if !ok {
		refuse(s, k, fmt.Sprintf("%.64q", method))
	}
	return best
}
