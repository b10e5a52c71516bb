package checkpoint

import "github.com/sluice/sluice/moe"

var gptOSS = family{
	name: "gpt_oss", arch: "gpt-oss",
	defaults: `{"vocab_size": 201088, "hidden_size": 2880, "num_hidden_layers": 36, "max_position_embeddings": 131072,
		"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "rms_norm_eps": 1e-5, "sliding_window": 128,
		"rope_theta": 150000,
		"rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096},
		"intermediate_size": 2880, "num_experts": 128, "num_experts_per_tok": 4}`,
	layers: func(s *settings, t *table) []blueprint {
		b := softmaxLayer(s, denseWidth, true)
		b.interleaved = !s.isGGUF()
		b.FFN.Biased, b.FFN.Activation = true, moe.ClampedSwiGLU
		b.FFN.Alpha = float32(s.positive(key{hub: "swiglu_alpha"}, 1.702))
		b.FFN.Limit = float32(s.positive(key{hub: "swiglu_limit"}, 7))
		return b.repeat(s, t)
	},
	decoder: func(s *settings) Decoder {
		d := plainDecoder(s, 1)
		d.Attention.Windows = windows(s, func(layer int) bool { return layer%2 == 0 })
		// A GGUF does not record that this family leaves the ends of YaRN's ramp unrounded.
		d.Attention.Rope = rope(s, d.Attention.HeadDim, 1, !s.isGGUF())
		return d
	},
}
