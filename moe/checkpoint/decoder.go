package checkpoint

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/kernel"
)

// Decoder holds the settings of a language model, beyond its [Config] and its layers. Whatever is
// optional and has weights, such as a bias or a norm, is there if its tensor is.
type Decoder struct {
	NormEps    float32
	TiedOutput bool // the embedding serves as "output.weight"
	// These multiply the embeddings, whatever is added to the residual stream, and the logits.
	EmbeddingScale, ResidualScale, LogitScale float32
	LogitCap                                  float32 // if positive, a logit x becomes LogitCap·tanh(x/LogitCap)
	DenseWidth                                int     // of a network that runs beside the experts, and is no part of their layer

	Attention   Attention
	Global      *Attention // optional: replaces Attention in the layers that have no window
	Latent      Latent     // zero unless the attention is latent
	Compressed  Compressed // zero unless it is compressed
	DeltaNet    DeltaNet   // for the layers that have a tensor "ssm_a", in place of attention
	Index       Index      // zero unless the attention is sparse
	OwnIndex    []bool     // optional: for each layer, whether it has an index, or else takes the last one's choice
	Streams     Streams    // zero without hyper-connections
	NGramLayers []int      // those that have [Checkpoint.NGrams]
}

// AttentionOf returns the attention of a layer.
func (d *Decoder) AttentionOf(layer int) Attention {
	if d.Global != nil && d.Attention.Windows[layer] == 0 {
		return *d.Global
	}
	return d.Attention
}

// Attention holds the settings of grouped-query attention.
type Attention struct {
	Heads, KVHeads, HeadDim int
	Scale                   float32 // of q·k
	Clamp                   float32 // if positive, the bound on queries, keys and values
	KeysAsValues            bool    // the keys' matrix makes the values too
	Windows                 []int   // for each layer, how many positions a token sees; zero for all
	Rope                    Rope
}

// DeltaNet holds the settings of a gated delta net.
type DeltaNet struct {
	KeyHeads, ValueHeads, KeyDim, ValueDim int
	Taps                                   int     // of the convolution
	SigmoidGate                            bool    // the result is gated by a sigmoid, not by SiLU
	Tiled                                  bool    // value head h has key head h mod KeyHeads, not h/(ValueHeads/KeyHeads)
	Floor                                  float32 // in Kimi's delta attention, if negative, the bound on the logarithm of a decay
}

// Decoder returns the settings that running the whole model takes. If Sluice cannot honour one of
// them, or the family's attention, the error matches [ErrUnsupported] and the layers still load.
func (c *Checkpoint) Decoder() (Decoder, error) {
	if c.family.decoder == nil && c.family.attention == nil {
		return Decoder{}, fmt.Errorf("running a whole %s model is %w, only loading its MoE layers", c.family.name, ErrUnsupported)
	}
	s := c.settings.reader()
	s.sizeUpTo(contextLength, math.MaxInt32)
	d := plainDecoder(s)
	if c.family.attention != nil {
		c.family.attention(s, &c.tensors, &d)
	} else {
		d.Attention = plainAttention(s, &c.tensors, c.family.rope)
	}
	if c.family.decoder != nil {
		c.family.decoder(s, &d)
	}
	d.TiedOutput = !c.Has(output) && s.flag(tiedOutput, s.isGGUF())
	if s.refuseUnread(decoderEffects); s.err != nil {
		return Decoder{}, errors.Wrap(s.err, c.path)
	}
	return d, nil
}

// plainDecoder reads what all families have.
func plainDecoder(s *settings) Decoder {
	if causal := (key{"is_causal", "attention.causal"}); !s.flag(causal, true) {
		refuse(s, causal, false)
	}
	return Decoder{
		NormEps:        float32(s.required(key{"rms_norm_eps", "attention.layer_norm_rms_epsilon"})),
		EmbeddingScale: 1, ResidualScale: 1, LogitScale: 1,
	}
}

// plainAttention reads attention that is the same in every layer. Where a GGUF leaves out the size or the
// number of its heads, its tensors tell.
func plainAttention(s *settings, t *table, style ropeStyle) Attention {
	a := Attention{Heads: s.size(headCount), Windows: make([]int, s.layers())}
	var qWidth, kvWidth int
	if s.isGGUF() {
		_, qWidth = t.layerSizes("attn_output.weight")
		if kvWidth, _ = t.layerSizes("attn_k.weight"); kvWidth == 0 {
			s.require(kvHeadCount)
		}
	}
	a.HeadDim = headSize(s, s.optionalSize(key{"head_dim", "attention.key_length"}, cmp.Or(qWidth, s.size(hiddenSize))/a.Heads), kernel.MaxHeadDim)
	a.KVHeads = s.optionalSize(kvHeadCount, cmp.Or(kvWidth/a.HeadDim, a.Heads))
	a.checkGroups(s)
	if k := (key{gguf: "attention.value_length"}); s.optionalSize(k, a.HeadDim) != a.HeadDim {
		refuse(s, k, s.size(k))
	}
	a.Scale = float32(1 / math.Sqrt(float64(a.HeadDim)))
	a.Rope = style.read(s, a.HeadDim)
	return a
}

func (a Attention) checkGroups(s *settings) {
	if a.Heads%a.KVHeads != 0 {
		s.fail(errors.Errorf("the %d attention heads are no multiple of the %d key-value heads", a.Heads, a.KVHeads))
	}
}

// headSize returns n if kernels with that limit serve heads of so many values.
func headSize(s *settings, n, limit int) int {
	if n < 8 || n > limit || n%8 != 0 {
		s.fail(fmt.Errorf("heads of %d values are %w, only multiples of 8 up to %d", n, ErrUnsupported, limit))
		return 8
	}
	return n
}

// uniformWindows gives every layer the sliding window, if there is one.
func uniformWindows(s *settings) []int {
	return slices.Repeat([]int{s.integer(slidingWindow, 0, math.MaxInt32)}, s.layers())
}

// windows gives the sliding window to the layers that layer_types says, or failing that, sliding does.
func windows(s *settings, sliding func(layer int) bool) []int {
	all, k := uniformWindows(s), key{hub: "layer_types"}
	types := s.words(k)
	if types != nil && len(types) < len(all) {
		s.fail(errors.Errorf("%s has %d entries for %d layers", k.hub, len(types), len(all)))
		return all
	}
	for i := range all {
		switch {
		case types == nil && !sliding(i), types != nil && types[i] == "full_attention":
			all[i] = 0
		case types != nil && types[i] != "sliding_attention":
			refuse(s, k, fmt.Sprintf("%.64q", types[i]))
		}
	}
	return all
}
