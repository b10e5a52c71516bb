package checkpoint

import (
	"fmt"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/format/gguf"
	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/moe"
)

// deepSeek4 has hyper-connections and compressed attention, and its first layers choose experts by a table.
var deepSeek4 = family{
	name: "deepseek_v4", archs: []string{"deepseek4"},
	defaults: `{"vocab_size": 129280, "hidden_size": 4096, "num_hidden_layers": 43, "max_position_embeddings": 1048576,
		"num_attention_heads": 64, "head_dim": 512, "q_lora_rank": 1024, "o_groups": 8, "o_lora_rank": 1024, "sliding_window": 128,
		"rms_norm_eps": 1e-6, "rope_theta": 10000, "compress_rope_theta": 160000, "hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6,
		"index_n_heads": 64, "index_head_dim": 128, "index_topk": 512, "num_hash_layers": 3, "swiglu_limit": 10,
		"moe_intermediate_size": 2048, "num_experts": 256, "num_experts_per_tok": 6, "n_shared_experts": 1,
		"scoring_func": "sqrtsoftplus", "routed_scaling_factor": 1.5}`,
	hubNames:     deepSeek4Names(),
	decoderParts: []string{"hc_", "indexer.", "indexer_compressor_", "ffn_gate_inp.weight"},
	layers:       deepSeek4Layers,
	attention:    compressedAttention,
	decoder:      func(s *settings, d *Decoder) { d.Streams = balancedStreams(s) },
}

// deepSeek4Names has DeepSeek's own names, and those of transformers.
func deepSeek4Names() renaming {
	names := renaming{
		"embed.": "token_embd.", "head.": "output.", "mlp.gate.bias": "exp_probs_b.bias", "mlp.gate.tid2eid": expertTable,
	}
	both := func(own, transformers, canonical string) {
		names["attn."+own], names["self_attn."+transformers] = canonical, canonical
	}
	both("wq_a.", "q_a_proj.", "attn_q_a.")
	both("q_norm.", "q_a_norm.", "attn_q_a_norm.")
	both("wq_b.", "q_b_proj.", "attn_q_b.")
	both("wkv.", "kv_proj.", "attn_kv.")
	both("kv_norm.", "kv_norm.", "attn_kv_a_norm.")
	names["attn.norm."] = "attn_kv_a_norm." // as transformers saves it
	both("wo_a.", "o_a_proj.", "attn_output_a.")
	both("wo_b.", "o_b_proj.", "attn_output_b.")
	both("attn_sink", "sinks", "attn_sinks.weight")
	both("indexer.wq_b.", "compressor.indexer.q_b_proj.", "indexer.attn_q_b.")
	both("indexer.weights_proj.", "compressor.indexer.scorer.weights_proj.", "indexer.proj.")
	for _, c := range [][3]string{{"compressor.", "compressor.", "attn_compressor_"}, {"indexer.compressor.", "compressor.indexer.", "indexer_compressor_"}} {
		both(c[0]+"wkv.", c[1]+"kv_proj.", c[2]+"kv.")
		both(c[0]+"wgate.", c[1]+"gate_proj.", c[2]+"gate.")
		both(c[0]+"norm.", c[1]+"kv_norm.", c[2]+"norm.")
		both(c[0]+"ape", c[1]+"position_bias", c[2]+"ape.weight")
	}
	for _, c := range [][3]string{{"hc_attn_", "attn_hc.", "hc_attn_"}, {"hc_ffn_", "ffn_hc.", "hc_ffn_"}, {"hc_head_", "hc_head.hc_", "output_hc_"}} {
		for _, part := range []string{"fn", "base", "scale"} {
			names[c[0]+part], names[c[1]+part] = c[2]+part+weight, c[2]+part+weight
		}
	}
	return names
}

func deepSeek4Layers(s *settings, t *table) []blueprint {
	b := softmaxLayer(s, expertWidth, !s.isGGUF() || s.flag(normalize, true)) // transformers ignores the key
	s.require(key{"scoring_func", "expert_gating_func"})
	if b.Router.Scoring = scoring(s, t); b.Router.Scoring == moe.Softmax && !b.Router.Normalize {
		refuse(s, normalize, false)
	}
	b.Router.Scale = float32(s.required(key{"routed_scaling_factor", "expert_weights_scale"}))
	shared := s.integer(key{"n_shared_experts", "expert_shared_count"}, 1, maxSize)
	all := make([]blueprint, t.layers)
	for i, hashed := range hashedLayers(s) {
		l := b
		if shared > 0 {
			l.share(shared * b.FFN.Width)
		}
		l.limit(s, i)
		if l.routerless = hashed; hashed {
			s.fail(t.claimExpertTable(i, l.Router.TopK))
		}
		all[i] = l
	}
	return all
}

// hashedLayers reports of each layer whether a table chooses its experts.
func hashedLayers(s *settings) []bool {
	count, kinds := key{"num_hash_layers", "hash_layer_count"}, key{hub: "mlp_layer_types"}
	s.require(count)
	hashed, types := make([]bool, s.layers()), s.words(kinds)
	if types != nil && len(types) < len(hashed) {
		s.fail(errors.Errorf("%s has %d entries for %d layers", kinds.hub, len(types), len(hashed)))
		return hashed
	}
	for i := range hashed {
		if types == nil {
			hashed[i] = i < s.integer(count, 0, maxLayers)
		} else if hashed[i] = types[i] == "hash_moe"; !hashed[i] && types[i] != "moe" {
			refuse(s, kinds, fmt.Sprintf("%.64q", types[i]))
		}
	}
	return hashed
}

// limit clamps the activations of layer i, unless their limit is zero. A GGUF has one for each layer.
func (b *blueprint) limit(s *settings, i int) {
	clamp := func(f *moe.FFN, k key) {
		var limit float64
		if m, ok := s.values.(gguf.Metadata); !ok {
			limit = s.number(k, 0)
		} else if limits := get(s, k, nil, m.Floats); len(limits) == 1 || len(limits) > i {
			limit = limits[min(i, len(limits)-1)]
		} else {
			s.fail(errors.Errorf("%s has no value for layer %d", s.spell(k), i))
		}
		if limit != 0 && f.Activation != moe.SiLU {
			refuse(s, activation, s.word(activation, ""))
		} else if limit != 0 {
			f.Activation, f.Limit = moe.ClampedSiLU, float32(limit)
		}
	}
	routed, shared := key{"swiglu_limit", "swiglu_clamp_exp"}, key{"swiglu_limit", "swiglu_clamp_shexp"}
	if s.require(routed); !s.has(shared) {
		shared = routed
	}
	if b.Experts > 0 {
		clamp(&b.FFN, routed)
	}
	if b.Shared != nil {
		clamp(&b.Shared.FFN, shared)
	}
}

func balancedStreams(s *settings) Streams {
	const mostIterations = 1000
	return Streams{
		Count:      s.sizeUpTo(key{"hc_mult", "hyper_connection.count"}, kernel.MaxBalancedStreams),
		Iterations: s.sizeUpTo(key{"hc_sinkhorn_iters", "hyper_connection.sinkhorn_iterations"}, mostIterations),
		Eps:        float32(s.required(key{"hc_eps", "hyper_connection.epsilon"})),
	}
}
