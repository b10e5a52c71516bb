package checkpoint

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/format/gguf"
	"github.com/sluice/sluice/internal/kernel"
)

// ropeDivisors is how a GGUF slows some couples of a rotary embedding, or stops them.
const ropeDivisors = "rope_freqs.weight"

// gemma4 gives its router, its experts and a dense network each its own norm of the residual stream. So a
// layer is the routed experts alone, and the other two belong to the decoder.
var gemma4 = family{
	name: "gemma4", archs: []string{"gemma4"},
	defaults: `{"vocab_size": 262144, "hidden_size": 2304, "num_hidden_layers": 30, "max_position_embeddings": 131072,
		"num_attention_heads": 8, "rms_norm_eps": 1e-6, "sliding_window": 512, "tie_word_embeddings": true,
		"intermediate_size": 9216, "hidden_size_per_layer_input": 256,
		"rope_parameters": {"sliding_attention": {"rope_theta": 10000},
			"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}}`,
	hubNames: renaming{
		"post_attention_layernorm.": "post_attention_norm.", "layer_scalar": "layer_output_scale.weight",
		"pre_feedforward_layernorm.": "ffn_norm.", "pre_feedforward_layernorm_2.": "pre_ffw_norm_2.",
		"post_feedforward_layernorm.":   "post_ffw_norm.",
		"post_feedforward_layernorm_1.": "post_ffw_norm_1.", "post_feedforward_layernorm_2.": "post_ffw_norm_2.",
		"router.proj.": "ffn_gate_inp.", "router.scale": "ffn_gate_inp.scale", "router.per_expert_scale": expertScales,
	},
	ggufNames: renaming{
		"post_attention_norm.": "post_attention_norm.", "ffn_down_exps.scale": expertScales,
		"ffn_gate_inp.per_expert_scale": expertScales, // Ollama's
	},
	decoderParts: []string{"pre_", "post_", "layer_output_scale.", "ffn_gate_inp.", "ffn_gate.", "ffn_up.", "ffn_down."},
	layers: func(s *settings, t *table) []blueprint {
		b := softmaxLayer(s, expertWidth, true)
		s.insist(key{hub: "enable_moe_block"}) // or transformers would leave the experts out
		b.routerless, b.scaled = true, true
		b.Router.TopK = s.size(key{"top_k_experts", topK.gguf})
		b.FFN.Activation = readActivation(s, key{"hidden_activation", activation.gguf}, "gelu_pytorch_tanh")
		if k := (key{"hidden_size_per_layer_input", "embedding_length_per_layer_input"}); s.optionalSize(k, 0) > 0 {
			refuse(s, k, s.size(k))
		}
		if divisors := t.byName[ropeDivisors]; divisors != nil && s.isGGUF() {
			divisors.claimed = true
		}
		return slices.Repeat([]blueprint{b}, t.layers)
	},
	attention: gemmaAttention,
	decoder: func(s *settings, d *Decoder) {
		d.EmbeddingScale = float32(math.Sqrt(float64(s.size(hiddenSize))))
		d.LogitCap = float32(s.number(key{"final_logit_softcapping", "final_logit_softcapping"}, 0))
		d.DenseWidth = s.size(denseWidth)
	},
}

func gemmaAttention(s *settings, t *table, d *Decoder) {
	if k := (key{"num_kv_shared_layers", "attention.shared_kv_layers"}); s.optionalSize(k, 0) > 0 {
		refuse(s, k, s.size(k))
	}
	if k := (key{hub: "use_bidirectional_attention"}); s.word(k, "") == "all" {
		refuse(s, k, `"all"`)
	}
	if k := ropeKey("rope_type", ""); s.word(k, "default") != "default" { // a scaling for both types of layer
		refuse(s, k, fmt.Sprintf("%.64q", s.word(k, "")))
	}
	windows := gemmaWindows(s)
	global := gemmaHeads(s, t, windows, max(slices.Index(windows, 0), 0))
	d.Attention = gemmaHeads(s, t, windows, slices.Index(windows, slices.Max(windows)))
	d.Global = &global
}

func gemmaWindows(s *settings) []int {
	s.sizeUpTo(slidingWindow, math.MaxInt32)
	all := windows(s, func(layer int) bool { return s.isGGUF() || layer%6 < 5 })
	m, isGGUF := s.values.(gguf.Metadata)
	if !isGGUF {
		all[len(all)-1] = 0 // as transformers insists
		return all
	}
	k := key{gguf: "attention.sliding_window_pattern"}
	s.require(k)
	sliding, err := m.Bools(s.name(k))
	if s.fail(err); len(sliding) < len(all) {
		s.fail(errors.Errorf("%s has %d entries for %d layers", s.spell(k), len(sliding), len(all)))
		return all
	}
	for i := range all {
		if !sliding[i] {
			all[i] = 0
		}
	}
	return all
}

// gemmaHeads describes the attention of the layers that are like the given one. The sizes come from its
// tensors, as releases of transformers disagree on the keys.
func gemmaHeads(s *settings, t *table, windows []int, layer int) Attention {
	rows := func(module string) int {
		name := layerPrefix(layer) + module + weight
		if !t.has(name) {
			s.fail(t.missing(name))
		}
		n, _ := t.sizes(name)
		return n
	}
	a := Attention{Heads: s.size(headCount), Scale: 1, Windows: windows}
	a.HeadDim = headSize(s, rows("attn_q")/a.Heads, kernel.MaxHeadDim)
	a.KVHeads = max(rows("attn_k")/a.HeadDim, 1)
	a.checkGroups(s)
	if windows[layer] > 0 {
		a.Rope = gemmaRope(s, "sliding_attention.", "_swa", a.HeadDim)
		return a
	}
	a.KeysAsValues = s.flag(key{hub: "attention_k_eq_v"}, s.isGGUF() && !t.has(layerPrefix(layer)+"attn_v.weight"))
	if a.Rope = gemmaRope(s, "full_attention.", "", a.HeadDim); s.isGGUF() {
		s.fail(a.Rope.divide(t))
	}
	return a
}

// gemmaRope reads the rotation of one type of layer, whose keys have a prefix in a config.json and a suffix
// in a GGUF. A proportional one pairs the values of the whole head, and turns only the first couples.
func gemmaRope(s *settings, prefix, suffix string, headDim int) Rope {
	if k := ropeKey("", "dimension_count"+suffix); s.optionalSize(k, headDim) != headDim {
		refuse(s, k, s.size(k))
	}
	r := plainRope(s.required(ropeKey(prefix+"rope_theta", "freq_base"+suffix)), headDim)
	k := ropeKey(prefix+"rope_type", "scaling.type")
	switch kind := s.word(k, "default"); kind {
	case "default", "none":
	case "proportional":
		share := min(s.number(ropeKey(prefix+"partial_rotary_factor", ""), 1), 1)
		clear(r.Frequencies[int(share*float64(headDim))/2:])
		r.slow(s.positive(ropeKey(prefix+"factor", ""), 1))
	default:
		refuse(s, k, fmt.Sprintf("%.64q", kind))
	}
	return r
}

// divide applies a GGUF's ropeDivisors.
func (r *Rope) divide(t *table) error {
	const stopped = 1e30
	x, shapeErr := t.shaped(ropeDivisors, len(r.Frequencies))
	divisors, err := x.floats()
	for i, divisor := range divisors {
		if !(divisor > 0) {
			return errors.Errorf("tensor %q holds %v, but must be positive", ropeDivisors, divisor)
		}
		if r.Frequencies[i] /= divisor; divisor >= stopped {
			r.Frequencies[i] = 0
		}
	}
	return cmp.Or(shapeErr, err)
}
