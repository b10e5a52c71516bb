package checkpoint

import (
	"fmt"
	"math"
	"strings"

	"github.com/sluice/sluice/moe"
)

// glm5 is DeepSeek-V3 with sparse attention, whose index some layers take from an earlier one.
var glm5 = family{
	name: "glm_moe_dsa", archs: []string{"glm-dsa"},
	defaults: `{"vocab_size": 154880, "hidden_size": 6144, "num_hidden_layers": 78, "max_position_embeddings": 202752,
		"num_attention_heads": 64, "rms_norm_eps": 1e-5, "rope_theta": 10000, "index_n_heads": 32, "index_head_dim": 128, "index_topk": 2048,
		"kv_lora_rank": 512, "q_lora_rank": 2048, "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256,
		"intermediate_size": 12288, "moe_intermediate_size": 2048, "num_experts": 256, "num_experts_per_tok": 8,
		"n_shared_experts": 1, "norm_topk_prob": true, "routed_scaling_factor": 2.5, "n_group": 1, "topk_group": 1}`,
	hubNames:     latentAttentionNames.with(sharedIndexNames),
	decoderParts: []string{"indexer."},
	layers:       glm4.layers,
	attention: func(s *settings, t *table, d *Decoder) {
		s.insist(key{hub: "rope_interleave"}, key{hub: "indexer_rope_interleave"}) // transformers ignores both
		latentAttention(s, t, d)
		sharedIndex(s, t, d, 1)
	},
}

// glm5Next has DeepSeek-V4's hyper-connections. Most of its layers have Kimi's delta attention, and the others
// glm5's, with an index of groups and with no rotation.
var glm5Next = family{
	name: "glm5_next", archs: []string{"glm5-next", "glm5next"},
	defaults: `{"vocab_size": 154880, "hidden_size": 4096, "num_hidden_layers": 45, "max_position_embeddings": 1048576,
		"num_attention_heads": 64, "rms_norm_eps": 1e-5, "index_n_heads": 32, "index_head_dim": 128, "index_topk": 2048, "index_kpool": 16,
		"kv_lora_rank": 512, "q_lora_rank": 1536, "qk_nope_head_dim": 256, "v_head_dim": 256,
		"linear_num_heads": 64, "linear_head_dim": 128, "linear_conv_kernel_dim": 4, "hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6,
		"intermediate_size": 12288, "moe_intermediate_size": 2048, "num_experts": 288, "num_experts_per_tok": 8, "swiglu_limit": 10,
		"n_shared_experts": 1, "norm_topk_prob": true, "routed_scaling_factor": 2.5, "n_group": 1, "topk_group": 1}`,
	hubNames: glm5.hubNames.with(deltaAttentionNames).with(renaming{
		"self_attn.indexer.index_kpool_compress_ape":  "indexer_compressor_ape.weight",
		"self_attn.indexer.index_kpool_compress_gate": "indexer_compressor_gate.weight",
	}).with(balancedNames("hc_attn_", "attn_hc.")).with(balancedNames("hc_ffn_", "ffn_hc.")),
	decoderParts: []string{"hc_", "indexer.", "indexer_compressor_"},
	layers: func(s *settings, t *table) []blueprint {
		all := glm4.layers(s, t)
		for i := range all {
			if shared := all[i].Shared; shared != nil {
				all[i].share(shared.FFN.Width) // one of its own, for a limit of its own
			}
			all[i].limit(s, i)
		}
		return all
	},
	attention: func(s *settings, t *table, d *Decoder) {
		const largestGroup = 1024
		if s.optionalSize(rotaryLength, 0) > 0 {
			refuse(s, rotaryLength, s.size(rotaryLength))
		}
		s.insist(key{"index_kpool_always_select_tail", "attention.indexer.kpool_select_tail"}, key{hub: "index_kpool_compress"}, key{hub: "mhc"})
		d.Attention, d.Latent = latentHeads(s, t, 0)
		d.Attention.Scale, d.Latent.NormEps = float32(1/math.Sqrt(float64(d.Latent.KeyDim))), d.NormEps
		sharedIndex(s, t, d, s.sizeUpTo(key{"index_kpool", "attention.indexer.kpool"}, largestGroup))
	},
	decoder: func(s *settings, d *Decoder) {
		if name := s.word(activation, "silu"); activations[name] != moe.SiLU {
			refuse(s, activation, fmt.Sprintf("%q in delta attention", name))
		}
		d.DeltaNet, d.Streams = deltaAttention(s), balancedStreams(s)
		d.Streams.Averaged = true
	},
	fromHub: func(name string, vector []float32) {
		if strings.HasSuffix(name, ".ssm_a") {
			hybridFromHub(name, vector)
		}
	},
}

// balancedNames has the makers' names for the tensors of a hyper-connection, and those of transformers' module.
func balancedNames(prefix, module string) renaming {
	names := renaming{}
	for _, part := range []string{"fn", "base", "scale"} {
		names[prefix+part], names[module+part] = prefix+part+weight, prefix+part+weight
	}
	return names
}

// insist refuses any of the flags that is there and false.
func (s *settings) insist(flags ...key) {
	for _, k := range flags {
		if !s.flag(k, true) {
			refuse(s, k, false)
		}
	}
}
