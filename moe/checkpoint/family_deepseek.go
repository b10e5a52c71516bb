package checkpoint

import (
	"fmt"

	"github.com/sluice/sluice/moe"
)

// These families route as DeepSeek does. All but GLM-4.5 also attend as it does.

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

const ollamaGLM4Lite = "glm4moelite"

// glm4Lite is GLM-4.7-Flash, whose GGUFs from llama.cpp are deepSeek3's.
var glm4Lite = family{
	name: "glm4_moe_lite", archs: []string{ollamaGLM4Lite},
	defaults: `{"vocab_size": 154880, "hidden_size": 2048, "num_hidden_layers": 47, "max_position_embeddings": 202752,
		"num_attention_heads": 20, "rms_norm_eps": 1e-5, "rope_theta": 10000,
		"kv_lora_rank": 512, "q_lora_rank": 768, "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256,
		"intermediate_size": 10240, "moe_intermediate_size": 1536, "num_experts": 64, "num_experts_per_tok": 4,
		"n_shared_experts": 1, "norm_topk_prob": true, "routed_scaling_factor": 1.8, "n_group": 1, "topk_group": 1}`,
	hubNames: latentAttentionNames, layers: groupedLayers, attention: latentAttention,
}

// deepSeek3 also stands for a GGUF of version 2, which differs only in its settings.
var deepSeek3 = family{
	name: "deepseek_v3", aliases: []string{"kimi_k2", "kimi_k25"}, archs: []string{"deepseek2"},
	defaults: `{"vocab_size": 129280, "hidden_size": 7168, "num_hidden_layers": 61, "max_position_embeddings": 4096,
		"num_attention_heads": 128, "rms_norm_eps": 1e-6, "rope_theta": 10000,
		"kv_lora_rank": 512, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
		"intermediate_size": 18432, "moe_intermediate_size": 2048, "num_experts": 256, "num_experts_per_tok": 8,
		"n_shared_experts": 1, "norm_topk_prob": true, "routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4}`,
	hubNames: latentAttentionNames, attention: latentAttention,
	// The converter writes expert_weights_norm only if it is true.
	layers: func(s *settings, t *table) []blueprint {
		if _, known := publishedGroups[routerShapeOf(s)]; !known {
			s.require(groupCount)
		}
		return groupedLayers(s, t)
	},
}

var deepSeek2 = family{
	name: "deepseek_v2",
	defaults: `{"vocab_size": 102400, "hidden_size": 4096, "num_hidden_layers": 32, "max_position_embeddings": 2048,
		"num_attention_heads": 32, "rms_norm_eps": 1e-6, "rope_theta": 10000,
		"kv_lora_rank": 512, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
		"intermediate_size": 11008, "moe_intermediate_size": 1407, "num_experts": 64,
		"n_shared_experts": 2, "routed_scaling_factor": 1, "scoring_func": "softmax", "topk_method": "greedy"}`,
	hubNames: latentAttentionNames, attention: latentAttention,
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

type routerShape struct{ hidden, experts, topK int }

func routerShapeOf(s *settings) routerShape {
	return routerShape{s.size(hiddenSize), s.size(expertCount), s.size(topK)}
}

// publishedGroups has the groups of the models that were converted before a GGUF recorded any.
var publishedGroups = map[routerShape]struct{ all, top int }{
	{2048, 64, 6}:  {1, 1}, // DeepSeek-V2-Lite, Coder-V2-Lite and Moonlight
	{5120, 160, 6}: {8, 3}, // DeepSeek-V2, V2.5 and Coder-V2
	{7168, 256, 8}: {8, 4}, // DeepSeek-V3, V3.1 and R1
	{7168, 384, 8}: {1, 1}, // Kimi-K2
}

// groups returns how many groups the experts are in, and from how many of them a token chooses.
func groups(s *settings) (all, top int) {
	if published, known := publishedGroups[routerShapeOf(s)]; known && s.isGGUF() && !s.has(groupCount) {
		return published.all, published.top
	}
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
	scoring, ok := map[string]moe.Scoring{
		"softmax": moe.Softmax, "1": moe.Softmax, "sigmoid": moe.Sigmoid, "2": moe.Sigmoid,
		"sqrtsoftplus": moe.SqrtSoftplus, "4": moe.SqrtSoftplus,
	}[name]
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
