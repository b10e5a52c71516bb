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
	name: "qwen2_moe", arch: "qwen2moe",
	defaults: `{"vocab_size": 151936, "hidden_size": 2048, "num_hidden_layers": 24, "max_position_embeddings": 32768,
		"num_attention_heads": 16, "num_key_value_heads": 16, "rms_norm_eps": 1e-6, "sliding_window": 4096,
		"intermediate_size": 5632, "moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632,
		"num_experts": 60, "num_experts_per_tok": 4}`,
	layers: func(s *settings, t *table) []blueprint { return qwenSharedLayers(s, t, s.flag(normalize, false)) },
	decoder: func(s *settings) Decoder {
		d := plainDecoder(s, 1)
		if s.flag(useSlidingWindow, s.isGGUF()) {
			windowed := s.integer(key{hub: "max_window_layers"}, 28, maxSize)
			d.Attention.Windows = windows(s, func(layer int) bool { return layer%2 == 0 && layer < windowed })
		}
		return d
	},
}

var qwen3 = family{
	name: "qwen3_moe", arch: "qwen3moe",
	defaults: `{"vocab_size": 151936, "hidden_size": 2048, "num_hidden_layers": 24, "max_position_embeddings": 32768,
		"num_attention_heads": 32, "num_key_value_heads": 4, "rms_norm_eps": 1e-6, "sliding_window": 4096,
		"intermediate_size": 6144, "moe_intermediate_size": 768,
		"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": false}`,
	// Every published model normalises, and so a GGUF does not record it.
	layers: func(s *settings, t *table) []blueprint {
		return softmaxLayer(s, expertWidth, s.flag(normalize, true)).repeat(s, t)
	},
	decoder: func(s *settings) Decoder {
		d := plainDecoder(s, 1)
		if s.flag(useSlidingWindow, s.isGGUF()) {
			d.Attention.Windows = uniformWindows(s)
		}
		return d
	},
}

// qwen35 is also Qwen3.6.
var qwen35 = family{
	name: "qwen3_5_moe", arch: "qwen35moe",
	defaults: `{"vocab_size": 248320, "hidden_size": 2048, "num_hidden_layers": 40, "max_position_embeddings": 32768,
		"num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256, "rms_norm_eps": 1e-6,
		"linear_conv_kernel_dim": 4, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
		"linear_key_head_dim": 128, "linear_value_head_dim": 128,
		"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512, "num_experts": 256, "num_experts_per_tok": 8}`,
	layers: func(s *settings, t *table) []blueprint { return qwenSharedLayers(s, t, true) },
	decoder: func(s *settings) Decoder {
		d := plainDecoder(s, s.positive(rotaryShare, 0.25))
		d.DeltaNet = deltaNet(s)
		return d
	},
	fromHub: func(name string, vector []float32) {
		for i, x := range vector {
			switch {
			case strings.HasSuffix(name, "."+decayRate):
				vector[i] = -float32(math.Exp(float64(x)))
			case strings.HasSuffix(name, "_norm.weight") && !strings.HasSuffix(name, ".ssm_norm.weight"):
				vector[i] = x + 1
			}
		}
	},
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
		Tiled:      s.isGGUF(),
	}
	if s.isGGUF() {
		d.ValueDim /= d.ValueHeads
	}
	d.KeyDim, d.ValueDim = headSize(s, d.KeyDim), headSize(s, d.ValueDim)
	if d.ValueHeads%d.KeyHeads != 0 {
		s.fail(errors.Errorf("the delta net's %d value heads are no multiple of its %d key heads", d.ValueHeads, d.KeyHeads))
	}
	if name := s.word(activation, "silu"); activations[name] != moe.SiLU {
		refuse(s, activation, fmt.Sprintf("%q in a delta net", name))
	}
	return d
}
