package checkpoint

// These families add experts to Llama, and their intermediate_size is the experts' width.

var mixtral = family{
	name: "mixtral", archs: []string{"llama"},
	defaults: `{"vocab_size": 32000, "hidden_size": 4096, "num_hidden_layers": 32, "max_position_embeddings": 131072,
		"num_attention_heads": 32, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
		"intermediate_size": 14336, "num_experts": 8, "num_experts_per_tok": 2}`,
	layers:  func(s *settings, t *table) []blueprint { return softmaxLayer(s, denseWidth, true).repeat(s, t) },
	rope:    ropeStyle{permuted: true},
	decoder: func(s *settings, d *Decoder) { d.Attention.Windows = uniformWindows(s) },
}

var granite = family{
	name: "granitemoe", archs: []string{"granitemoe"},
	defaults: `{"vocab_size": 32000, "hidden_size": 4096, "num_hidden_layers": 32, "max_position_embeddings": 2048,
		"num_attention_heads": 32, "rms_norm_eps": 1e-6, "rope_theta": 10000,
		"attention_multiplier": 1, "embedding_multiplier": 1, "residual_multiplier": 1, "logits_scaling": 1,
		"intermediate_size": 11008, "num_experts": 8, "num_experts_per_tok": 2}`,
	hubNames: renaming{
		"mlp.router.layer.": "ffn_gate_inp.", "mlp.router.": "ffn_gate_inp.",
		"mlp.input_linear.": "ffn_gate_up_exps.", "mlp.output_linear.": "ffn_down_exps.",
	},
	layers: func(s *settings, t *table) []blueprint {
		b := softmaxLayer(s, denseWidth, true)
		if width := s.optionalSize(sharedWidth, 0); width > 0 || s.isGGUF() && t.has("blk.0.ffn_down_shexp.weight") {
			b.share(width)
		}
		return b.repeat(s, t)
	},
	rope: ropeStyle{permuted: true},
	decoder: func(s *settings, d *Decoder) {
		d.Attention.Scale = float32(s.required(key{"attention_multiplier", "attention.scale"}))
		d.EmbeddingScale = float32(s.required(key{"embedding_multiplier", "embedding_scale"}))
		d.ResidualScale = float32(s.required(key{"residual_multiplier", "residual_scale"}))
		d.LogitScale = float32(1 / s.required(key{"logits_scaling", "logit_scale"}))
	},
}

var olmoe = family{
	name: "olmoe", archs: []string{"olmoe"},
	defaults: `{"vocab_size": 50304, "hidden_size": 2048, "num_hidden_layers": 16, "max_position_embeddings": 4096,
		"num_attention_heads": 16, "rms_norm_eps": 1e-5, "rope_theta": 10000,
		"intermediate_size": 2048, "num_experts": 64, "num_experts_per_tok": 8}`,
	layers: func(s *settings, t *table) []blueprint {
		return softmaxLayer(s, denseWidth, s.flag(normalize, false)).repeat(s, t)
	},
	decoder: func(s *settings, d *Decoder) {
		d.Attention.Clamp = float32(s.number(key{"clip_qkv", "attention.clamp_kqv"}, 0))
	},
}
