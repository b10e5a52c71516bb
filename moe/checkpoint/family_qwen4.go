package checkpoint

import (
	"fmt"
	"slices"
	"strings"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/kernel"
)

// Streams holds the settings of hyper-connections, which widen the residual to several streams.
type Streams struct {
	Count int
	Rank  int // of the network that mixes them
	// Iterations is positive for DeepSeek's, which Sinkhorn's iteration balances, and which have no such network.
	Iterations int
	Eps        float32
	Averaged   bool // the head reads their mean, and not a learned mix
}

// Index holds the settings of sparse attention, in which a token sees only the groups of positions that a
// few small heads score best.
type Index struct {
	Heads, HeadDim  int
	GroupSize, Best int // Best counts groups
}

// qwen4 is Qwen3.5 with hyper-connections, sparse attention and a table of n-grams.
var qwen4 = family{
	name: "qwen4_exp", archs: []string{"qwen4exp"},
	defaults: `{"vocab_size": 248320, "hidden_size": 2048, "num_hidden_layers": 40, "max_position_embeddings": 32768,
		"num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256, "rms_norm_eps": 1e-6,
		"rope_theta": 10000, "partial_rotary_factor": 1, "hc_count": 4, "hc_lowrank": 320, "ple_conv_kernel_size": 4,
		"linear_conv_kernel_dim": 4, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
		"linear_key_head_dim": 128, "linear_value_head_dim": 128,
		"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512, "num_experts": 512, "num_experts_per_tok": 10}`,
	hubNames: qwen35.hubNames.
		with(hyperConnectionNames("attn_hyper_connection.", "hc_attn_")).
		with(hyperConnectionNames("mlp_hyper_connection.", "hc_ffn_")).
		with(hyperConnectionNames("hyper_connection_mixer.", "output_hc_")).
		with(renaming{
			"self_attn.indexer.index_qk_proj.": "indexer.qk_proj.",
			"self_attn.indexer.q_layernorm.":   "indexer.q_norm.", "self_attn.indexer.k_layernorm.": "indexer.k_norm.",
			"ple.key_proj.": "ple_key.", "ple.value_proj.": "ple_value.", "ple.conv1d.": "ple_conv1d.",
			"ple.norm_key.": "ple_norm_key.", "ple.norm_query.": "ple_norm_query.", "ple.norm_conv.": "ple_norm_conv.",
		}),
	decoderParts: []string{"hc_", "indexer.", "ple_"},
	layers: func(s *settings, t *table) []blueprint {
		t.claimNGrams(nGramLayers(s))
		return qwenSharedLayers(s, t, s.flag(normalize, true))
	},
	rope: ropeStyle{partial: true},
	decoder: func(s *settings, d *Decoder) {
		qwen35.decoder(s, d)
		gate := key{hub: "output_gate_type"}
		switch kind := s.word(gate, map[bool]string{false: "silu", true: "sigmoid"}[s.isGGUF()]); kind {
		case "sigmoid", "silu":
			d.DeltaNet.SigmoidGate = kind == "sigmoid"
		default:
			refuse(s, gate, fmt.Sprintf("%.64q", kind))
		}
		const mostStreams = 64
		d.Streams = Streams{Count: s.sizeUpTo(key{"hc_count", "hyper_connection.count"}, mostStreams), Rank: s.size(key{"hc_lowrank", "hyper_connection.low_rank"})}
		d.Index, d.NGramLayers = sparseIndex(s, d.Attention), nGramLayers(s)
	},
	fromHub: hybridFromHub,
}

func hyperConnectionNames(module, canonical string) renaming {
	return renaming{
		module + "hc_norm.": canonical + "norm.", module + "block_inject_weight.": canonical + "inject.",
		module + "input_mix_weight_down.": canonical + "down.", module + "input_mix_weight_up.": canonical + "up.",
	}
}

func sparseIndex(s *settings, a Attention) Index {
	const largestGroup = 1024
	x := Index{
		Heads:   s.sizeUpTo(key{"indexer_n_heads", "attention.indexer.head_count"}, kernel.MaxSelectHeads),
		HeadDim: headSize(s, s.size(key{"indexer_head_dim", "attention.indexer.key_length"}), kernel.MaxSparseDim),
	}
	headSize(s, a.HeadDim, kernel.MaxSparseDim)
	if rotated := 2 * len(a.Rope.Frequencies); rotated > x.HeadDim {
		s.fail(errors.Errorf("%d values cannot rotate within the index's heads of %d", rotated, x.HeadDim))
	}
	size, budget := key{"indexer_compress_ratio", "attention.compress_ratios"}, s.size(key{"indexer_budget", "attention.indexer.top_k"})
	s.require(size)
	sizes := slices.Compact(slices.DeleteFunc(s.integers(size), func(n int) bool { return n == 0 })) // a GGUF has one for each layer
	if len(sizes) != 1 || sizes[0] < 1 || sizes[0] > largestGroup || budget%sizes[0] != 0 {
		s.fail(errors.Errorf("%s must be one size, of at most %d, that divides the budget of %d", s.spell(size), largestGroup, budget))
		return x
	}
	x.GroupSize, x.Best = sizes[0], budget/sizes[0]
	return x
}

// nGramLayers returns the layers that have a table of n-grams. A config.json counts them from one.
func nGramLayers(s *settings) []int {
	k := key{"ple_layer_ids", "ple.layers"}
	if s.has(key{gguf: "ple.ngram_size"}) {
		s.require(k)
	}
	layers := slices.Compact(slices.Sorted(slices.Values(s.integers(k))))
	for i := range layers {
		if !s.isGGUF() {
			layers[i]--
		}
		if layers[i] < 0 || layers[i] >= s.layers() {
			s.fail(errors.Errorf("%s names a layer that the model lacks", s.spell(k)))
		}
	}
	if s.isGGUF() && len(layers) > 1 { // it has room for one table
		refuse(s, k, strings.Trim(fmt.Sprint(layers), "[]"))
	}
	return layers
}
