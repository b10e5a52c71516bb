package checkpoint

// miniMax2 is also MiniMax-M2.1 and M2.5.
var miniMax2 = family{
	name: "minimax_m2", archs: []string{"minimax-m2"},
	defaults: `{"vocab_size": 200064, "hidden_size": 3072, "num_hidden_layers": 62, "max_position_embeddings": 196608,
		"num_attention_heads": 48, "num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-6, "rope_theta": 5e6,
		"intermediate_size": 1536, "num_experts": 256, "num_experts_per_tok": 8}`,
	hubNames: renaming{"mlp.e_score_correction_bias": "exp_probs_b.bias"},
	layers: func(s *settings, t *table) []blueprint {
		b := softmaxLayer(s, denseWidth, true)
		b.Router.Scoring = scoring(s, t)
		return b.repeat(s, t)
	},
	rope:    ropeStyle{partial: true, countKey: "rotary_dim"},
	decoder: func(*settings, *Decoder) {},
}
