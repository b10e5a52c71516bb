package checkpoint

// These families add experts to Llama, and their intermediate_size is the experts' width. llama.cpp
// converts the first two as it does Llama, moving the rows of each rotary couple side by side.

var mixtral = family{
	name: "mixtral", arch: "llama",
	defaults: `{"vocab_size": 32000, "hidden_size": 4096, "num_hidden_layers": 32, "max_position_embeddings": 131072,
		"num_attention_heads": 32, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
		"intermediate_size": 14336, "num_experts": 8, "num_experts_per_tok": 2}`,
	layers: func(s *settings, t *table) []blueprint { return softmaxLayer(s, denseWidth, true).repeat(s, t) },
	decoder: func(s *settings) Decoder {
		d := plainDecoder(s, 1)
		d.Attention.Rope.Interleaved = s.isGGUF()
		d.Attention.Windows = uniformWindows(s)
		return d
	},
}

var granite = family{
	name: "granitemoe", arch: "granitemoe",
	defaults: `{"vocab_size": 32000, "hidden_size": 4096, "num_hidden_layers": 32, "max_position_embeddings": 2048,
		"num_attention_heads": 32, "rms_norm_eps": 1e-6, "attention_multiplier": 1,
		"intermediate_size": 11008, "num_experts": 8, "num_experts_per_tok": 2}`,
	layers: func(s *settings, t *table) []blueprint {
		b := softmaxLayer(s, denseWidth, true)
		if width := s.optionalSize(sharedWidth, 0); width > 0 {
			b.share(width)
		}
		return b.repeat(s, t)
	},
	decoder: func(s *settings) Decoder {
		d := plainDecoder(s, 1)
		d.Attention.Rope.Interleaved = s.isGGUF()
		d.Attention.Scale = float32(s.positive(key{"attention_multiplier", "attention.scale"}, float64(d.Attention.Scale)))
		d.EmbeddingScale = float32(s.positive(key{"embedding_multiplier", "embedding_scale"}, 1))
		d.ResidualScale = float32(s.positive(key{"residual_multiplier", "residual_scale"}, 1))
		d.LogitScale = float32(1 / s.positive(key{"logits_scaling", "logit_scale"}, 1))
		return d
	},
}

var olmoe = family{
	name: "olmoe", arch: "olmoe",
	defaults: `{"vocab_size": 50304, "hidden_size": 2048, "num_hidden_layers": 16, "max_position_embeddings": 4096,
		"num_attention_heads": 16, "rms_norm_eps": 1e-5,
		"intermediate_size": 2048, "num_experts": 64, "num_experts_per_tok": 8}`,
	layers: func(s *settings, t *table) []blueprint {
		return softmaxLayer(s, denseWidth, s.flag(normalize, false)).repeat(s, t)
	},
	decoder: func(s *settings) Decoder {
		d := plainDecoder(s, 1)
		d.Attention.Clamp = float32(s.number(key{"clip_qkv", "attention.clamp_kqv"}, 0))
		return d
	},
}
