package checkpoint

import (
	"fmt"
	"math"
	"strings"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/moe"
)

var useSlidingWindow = key{hub: "use_sliding_window"}

var qwen2 = family{
	name: "qwen2_moe", archs: []string{"qwen2moe"},
	defaults: `{"vocab_size": 151936, "hidden_size": 2048, "num_hidden_layers": 24, "max_position_embeddings": 32768,
		"num_attention_heads": 16, "num_key_value_heads": 16, "rms_norm_eps": 1e-6, "rope_theta": 10000, "sliding_window": 4096,
		"intermediate_size": 5632, "moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632,
		"num_experts": 60, "num_experts_per_tok": 4}`,
	layers: func(s *settings, t *table) []blueprint { return qwenSharedLayers(s, t, s.flag(normalize, false)) },
	decoder: func(s *settings, d *Decoder) {
		if s.flag(useSlidingWindow, s.isGGUF()) {
			windowed := s.integer(key{hub: "max_window_layers"}, 28, maxSize)
			d.Attention.Windows = windows(s, func(layer int) bool { return layer%2 == 0 && layer < windowed })
		}
	},
}

var qwen3 = family{
	name: "qwen3_moe", archs: []string{"qwen3moe"},
	defaults: `{"vocab_size": 151936, "hidden_size": 2048, "num_hidden_layers": 24, "max_position_embeddings": 32768,
		"num_attention_heads": 32, "num_key_value_heads": 4, "rms_norm_eps": 1e-6, "rope_theta": 10000, "sliding_window": 4096,
		"intermediate_size": 6144, "moe_intermediate_size": 768,
		"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": false}`,
	// Every published model normalises, and only Ollama's converter records it.
	layers: func(s *settings, t *table) []blueprint {
		return softmaxLayer(s, expertWidth, s.flag(normalize, s.flag(key{gguf: "norm_top_k_prob"}, true))).repeat(s, t)
	},
	decoder: func(s *settings, d *Decoder) {
		if s.flag(useSlidingWindow, s.isGGUF()) {
			d.Attention.Windows = uniformWindows(s)
		}
	},
}

// qwen35 is also Qwen3.6.
var qwen35 = family{
	name: "qwen3_5_moe", archs: []string{"qwen35moe"},
	defaults: `{"vocab_size": 248320, "hidden_size": 2048, "num_hidden_layers": 40, "max_position_embeddings": 32768,
		"num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256, "rms_norm_eps": 1e-6,
		"rope_theta": 10000, "partial_rotary_factor": 0.25,
		"linear_conv_kernel_dim": 4, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
		"linear_key_head_dim": 128, "linear_value_head_dim": 128,
		"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512, "num_experts": 256, "num_experts_per_tok": 8}`,
	hubNames: deltaNetNames.with(renaming{
		"linear_attn.in_proj_qkv.": "attn_qkv.", "linear_attn.in_proj_z.": "attn_gate.",
		"linear_attn.in_proj_a.": "ssm_alpha.", "linear_attn.in_proj_b.": "ssm_beta.",
	}),
	ggufNames: renaming{"ssm_dt": "ssm_dt.bias"}, // Ollama's
	layers:    func(s *settings, t *table) []blueprint { return qwenSharedLayers(s, t, true) },
	rope:      ropeStyle{partial: true},
	decoder: func(s *settings, d *Decoder) {
		d.DeltaNet = deltaNet(s)
		d.DeltaNet.Tiled = s.flag(key{gguf: "ssm.v_head_reordered"}, s.isGGUF())
	},
	fromHub: hybridFromHub,
}

// qwen3Next is also Qwen3-Coder-Next.
var qwen3Next = family{
	name: "qwen3_next", archs: []string{"qwen3next"},
	defaults: `{"vocab_size": 151936, "hidden_size": 2048, "num_hidden_layers": 48, "max_position_embeddings": 32768,
		"num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256, "rms_norm_eps": 1e-6,
		"rope_theta": 10000, "partial_rotary_factor": 0.25,
		"linear_conv_kernel_dim": 4, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
		"linear_key_head_dim": 128, "linear_value_head_dim": 128, "intermediate_size": 5632,
		"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512, "num_experts": 512, "num_experts_per_tok": 10}`,
	hubNames:  deltaNetNames.with(renaming{"linear_attn.in_proj_qkvz.": "ssm_in.", "linear_attn.in_proj_ba.": "ssm_ba."}),
	ggufNames: qwen35.ggufNames,
	layers: func(s *settings, t *table) []blueprint {
		return qwenSharedLayers(s, t, s.flag(normalize, s.flag(key{gguf: "norm_top_k_prob"}, true)))
	},
	rope:    ropeStyle{partial: true},
	decoder: func(s *settings, d *Decoder) { d.DeltaNet = deltaNet(s) },
	fromHub: hybridFromHub,
}

var deltaNetNames = renaming{
	"linear_attn.conv1d.": "ssm_conv1d.", "linear_attn.dt_bias": "ssm_dt.bias", "linear_attn.A_log": "ssm_a",
	"linear_attn.norm.": "ssm_norm.", "linear_attn.out_proj.": "ssm_out.",
}

// hybridFromHub is for the families with delta nets. transformers saves the logarithms of their rates,
// and their other norms less one.
func hybridFromHub(name string, vector []float32) {
	for i, x := range vector {
		switch {
		case strings.HasSuffix(name, ".ssm_a"):
			vector[i] = -float32(math.Exp(float64(x)))
		case strings.HasSuffix(name, "_norm.weight") && !strings.HasSuffix(name, ".ssm_norm.weight"), strings.Contains(name, ".ple_norm_"):
			vector[i] = x + 1
		}
	}
}

// qwenSharedLayers describes layers with a gated shared expert. Early GGUFs do not give its width.
func qwenSharedLayers(s *settings, t *table, normalized bool) []blueprint {
	b := softmaxLayer(s, expertWidth, normalized)
	b.gatedShared = true
	if width := s.optionalSize(sharedWidth, 0); width > 0 || !s.has(sharedWidth) {
		b.share(width)
	}
	return b.repeat(s, t)
}

func deltaNet(s *settings) DeltaNet {
	d := DeltaNet{
		KeyHeads:   s.size(key{"linear_num_key_heads", "ssm.group_count"}),
		ValueHeads: s.size(key{"linear_num_value_heads", "ssm.time_step_rank"}),
		KeyDim:     s.size(key{"linear_key_head_dim", "ssm.state_size"}),
		ValueDim:   s.size(key{"linear_value_head_dim", "ssm.inner_size"}),
		Taps:       s.sizeUpTo(key{"linear_conv_kernel_dim", "ssm.conv_kernel"}, kernel.MaxConv),
	}
	if s.isGGUF() {
		d.ValueDim /= d.ValueHeads
	}
	d.KeyDim, d.ValueDim = headSize(s, d.KeyDim, kernel.MaxDeltaDim), headSize(s, d.ValueDim, kernel.MaxDeltaDim)
	if d.ValueHeads%d.KeyHeads != 0 {
		s.fail(errors.Errorf("the delta net's %d value heads are no multiple of its %d key heads", d.ValueHeads, d.KeyHeads))
	}
	if name := s.word(activation, "silu"); activations[name] != moe.SiLU {
		refuse(s, activation, fmt.Sprintf("%q in a delta net", name))
	}
	return d
}
