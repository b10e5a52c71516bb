package checkpoint

import (
	"fmt"
	"slices"
	"strings"

	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/moe"
)

// A family says how to read the settings of one architecture, and what it calls its tensors, in both
// formats. Tensors are then found by their canonical names, the same way for all.
type family struct {
	name    string   // the model_type in a config.json
	aliases []string // the model_types of other models that differ only in their settings
	archs   []string // the general.architecture in a GGUF: llama.cpp's, then any other converter's
	// defaults is a JSON object of what transformers assumes for keys that a config.json lacks.
	defaults string

	hubNames, ggufNames renaming // beyond those that all families have
	decoderParts        []string // how the names start of a layer's tensors that only the decoder reads, beyond the usual

	layers    func(s *settings, t *table) []blueprint
	rope      ropeStyle
	attention func(s *settings, t *table, d *Decoder) // optional: replaces the usual attention and rope
	decoder   func(s *settings, d *Decoder)           // optional: completes a plain decoder
	fromHub   func(name string, vector []float32)     // optional: rewrites a vector as a GGUF would hold it
}

var families = []*family{
	&qwen3, &qwen35, &qwen3Next, &qwen4, &gptOSS, &gemma4, &glm4, &glm4Lite, &miniMax2, &deepSeek3, &deepSeek2,
	&deepSeek4,
	&qwen2, &mixtral, &olmoe, &granite, &glm5, &glm5Next, &sluice,
}

func findFamily(name string, spellings func(*family) []string) (*family, error) {
	var known []string
	for _, f := range families {
		if slices.Contains(spellings(f), name) {
			return f, nil
		}
		known = append(known, spellings(f)...)
	}
	return nil, fmt.Errorf("architecture %.64q is %w, only %s", name, ErrUnsupported, strings.Join(known, ", "))
}

// A blueprint is a layer as its settings describe it, without sources, weights or types. A width
// of zero is taken from the tensors.
type blueprint struct {
	moe.Layer
	gatedShared bool
	interleaved bool // see stack
	transposed  bool // see stack
	routerless  bool // its routing comes from the graph
	scaled      bool // each expert has a scale
}

var activations = map[string]moe.Activation{
	"silu": moe.SiLU, "swish": moe.SiLU, "relu": moe.ReLU,
	"gelu": moe.GELU, "gelu_new": moe.GELUTanh, "gelu_pytorch_tanh": moe.GELUTanh,
}

func readActivation(s *settings, k key, fallback string) moe.Activation {
	name := s.word(k, fallback)
	act, ok := activations[name]
	if !ok {
		refuse(s, k, fmt.Sprintf("%.64q", name))
	}
	return act
}

// softmaxLayer returns the commonest sort of layer, for families to adjust.
func softmaxLayer(s *settings, width key, normalized bool) blueprint {
	act := readActivation(s, activation, "silu")
	if !s.has(expertCount) || s.number(expertCount, 0) == 0 {
		s.fail(fmt.Errorf("%s is missing or zero: a model without experts is %w", s.spell(expertCount), ErrUnsupported))
	}
	return blueprint{Layer: moe.Layer{
		Hidden:  s.size(hiddenSize),
		Experts: s.sizeUpTo(expertCount, kernel.MaxExperts),
		FFN:     moe.FFN{Width: s.optionalSize(width, 0), Activation: act},
		Router:  moe.Router{TopK: s.size(topK), Normalize: normalized},
	}}
}

// share gives the layer a shared expert like its routed ones.
func (b *blueprint) share(width int) {
	b.Shared = &moe.Shared{FFN: moe.FFN{Width: width, Activation: b.FFN.Activation}}
}

// repeat returns a blueprint for every layer: b, or a dense one where the tensors are those of one.
// Going by the tensors covers first_k_dense_replace, decoder_sparse_step and mlp_only_layers alike,
// the last two of which a GGUF does not record.
func (b blueprint) repeat(s *settings, t *table) []blueprint {
	all := slices.Repeat([]blueprint{b}, t.layers)
	for i := range all {
		if !t.has(layerPrefix(i)+"ffn_gate_inp.weight") && t.has(layerPrefix(i)+"ffn_down.weight") {
			all[i] = blueprint{Layer: moe.Layer{Hidden: b.Hidden}}
			all[i].Shared = &moe.Shared{FFN: moe.FFN{Width: s.optionalSize(denseWidth, 0), Activation: b.FFN.Activation}}
		}
	}
	return all
}
