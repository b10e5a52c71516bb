package checkpoint

import (
	"math"

	"github.com/sluice/sluice/moe"
)

// ollamaGPTOSS is the architecture of the files that Ollama publishes. Where those fuse gate and up,
// they keep the hub's order of rows.
const ollamaGPTOSS = "gptoss"

var gptOSS = family{
	name: "gpt_oss", archs: []string{"gpt-oss", ollamaGPTOSS},
	defaults: `{"vocab_size": 201088, "hidden_size": 2880, "num_hidden_layers": 36, "max_position_embeddings": 131072,
		"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "rms_norm_eps": 1e-5, "sliding_window": 128,
		"rope_theta": 150000,
		"rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096},
		"intermediate_size": 2880, "num_experts": 128, "num_experts_per_tok": 4}`,
	hubNames:  renaming{"self_attn.sinks": "attn_sinks.weight", "mlp.router.": "ffn_gate_inp."},
	ggufNames: renaming{"attn_sinks": "attn_sinks.weight", "attn_out.": "attn_output."}, // Ollama's
	layers: func(s *settings, t *table) []blueprint {
		b := softmaxLayer(s, denseWidth, true)
		b.interleaved, b.transposed = !s.isGGUF() || s.arch == ollamaGPTOSS, !s.isGGUF()
		b.FFN.Biased, b.FFN.Activation = true, moe.ClampedSwiGLU
		b.FFN.Alpha = float32(s.positive(key{hub: "swiglu_alpha"}, 1.702))
		b.FFN.Limit = float32(s.positive(key{hub: "swiglu_limit"}, 7))
		return b.repeat(s, t)
	},
	rope: ropeStyle{yarn: true},
	decoder: func(s *settings, d *Decoder) {
		if s.isGGUF() {
			s.sizeUpTo(slidingWindow, math.MaxInt32)
		}
		d.Attention.Windows = windows(s, func(layer int) bool { return layer%2 == 0 })
	},
}
