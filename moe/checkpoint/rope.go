package checkpoint

import (
	"cmp"
	"fmt"
	"math"

	"github.com/pkg/errors"
)

// Rope is a rotary embedding, with any scaling for long contexts already applied.
type Rope struct {
	Frequencies []float32 // in radians a position, for each couple that turns; the rest of a head does not
	Magnitude   float32   // multiplies the couples
	Interleaved bool      // couple i is values 2i and 2i+1, not i and i+len(Frequencies)
}

func ropeKey(hub, gguf string) key {
	if hub != "" {
		hub = "rope_parameters." + hub
	}
	if gguf != "" {
		gguf = "rope." + gguf
	}
	return key{hub, gguf}
}

var (
	ropeBase        = ropeKey("rope_theta", "freq_base")
	ropeShare       = ropeKey("partial_rotary_factor", "")
	ropeType        = ropeKey("rope_type", "scaling.type")
	ropeFactor      = ropeKey("factor", "scaling.factor")
	originalContext = ropeKey("original_max_position_embeddings", "scaling.original_context_length")
)

// A ropeStyle is what a family's rotary embedding is like, beyond what its files say.
type ropeStyle struct {
	partial bool // only a part of each head turns
	// countKey is a key of config.json that may say how many values do, in place of their share.
	countKey string
	// permuted is for families whose GGUFs have the rows of each couple side by side, as Llama's do.
	permuted bool
	// yarn is for a family that always has YaRN, with the ends of its ramp unrounded. Its GGUFs need
	// not say either.
	yarn bool
	// latent is for DeepSeek's attention, where YaRN scales whole logits: see logitGain.
	latent bool
}

func (style ropeStyle) read(s *settings, headDim int) Rope {
	count, share := ropeKey("", "dimension_count"), 1.0
	switch {
	case style.partial && s.isGGUF():
		s.size(count)
	case style.countKey != "" && !s.has(ropeShare):
		count.hub = style.countKey
	case style.partial:
		share = s.required(ropeShare)
	}
	dims := s.optionalSize(count, int(float64(headDim)*min(share, 2)))
	if dims < 2 || dims > headDim || dims%2 != 0 {
		s.fail(errors.Errorf("%d values cannot rotate in couples within a head of %d", dims, headDim))
		return Rope{}
	}
	base := s.required(ropeBase)
	if windowed := ropeKey("", "freq_base_swa"); s.number(windowed, base) != base {
		refuse(s, windowed, s.number(windowed, base))
	}
	if byLayer := ropeKey("full_attention", ""); s.has(byLayer) {
		s.fail(errors.Wrapf(ErrUnsupported, "%s, a rotation for one type of layer", s.spell(byLayer)))
	}
	r := plainRope(base, dims)
	r.Interleaved = style.permuted && s.isGGUF()

	switch kind := style.scaling(s); kind {
	case "default", "none", "dynamic": // dynamic scaling starts only beyond the context
		r.slow(cmp.Or(s.number(ropeKey("", "scale_linear"), 1), 1)) // how the first GGUFs said "linear"
	case "linear":
		r.slow(s.required(ropeFactor))
	case "yarn":
		r.applyYaRN(s, base, s.flag(ropeKey("truncate", "scaling.yarn_truncate"), !style.yarn || !s.isGGUF()))
		r.Magnitude = float32(s.positive(ropeKey("attention_factor", "scaling.yarn_attn_factor"), style.yarnMagnitude(s)))
	default:
		refuse(s, ropeType, fmt.Sprintf("%.64q", kind))
	}
	r.Magnitude *= float32(s.positive(ropeKey("", "scaling.attn_factor"), 1))
	return r
}

func plainRope(base float64, dims int) Rope {
	r := Rope{Frequencies: make([]float32, dims/2), Magnitude: 1}
	for i := range r.Frequencies {
		// Round where transformers does: far into a context, the last bit is a visible angle.
		r.Frequencies[i] = 1 / float32(math.Pow(base, float64(float32(2*i)/float32(dims))))
	}
	return r
}

// scaling returns the type of scaling. A factor alone does not tell linear scaling from YaRN.
func (style ropeStyle) scaling(s *settings) string {
	if style.yarn && s.isGGUF() {
		return s.word(ropeType, "yarn")
	}
	if factor := s.number(ropeFactor, 0); factor != 0 && factor != 1 {
		s.require(ropeType)
	}
	return s.word(ropeType, "default")
}

func (r *Rope) slow(factor float64) {
	for i := range r.Frequencies {
		r.Frequencies[i] /= float32(factor)
	}
}

// yarnStretch returns the context that the model was trained on, and how many times YaRN stretches it.
// transformers works either out from the other; a GGUF has both.
func yarnStretch(s *settings) (original, factor float64) {
	if s.isGGUF() {
		return s.required(originalContext), s.required(ropeFactor)
	}
	context := s.required(contextLength)
	original = s.positive(key{hub: "original_max_position_embeddings"}, s.positive(originalContext, context))
	if original == context {
		return original, s.required(ropeFactor)
	}
	return original, s.positive(ropeFactor, context/original)
}

// yarnContext returns the context that YaRN gives, or zero. Model cards have users add YaRN and leave
// the stated context alone. Bad settings are left for the decoder to report.
func (style ropeStyle) yarnContext(s *settings) int {
	if style.scaling(s) != "yarn" {
		return 0
	}
	original, factor := yarnStretch(s)
	if s.err != nil {
		return 0
	}
	return int(min(original*factor, math.MaxInt32))
}

// applyYaRN slows the couples that turned few times in the original context, leaves alone those
// that turned many times, and ramps between the two.
func (r *Rope) applyYaRN(s *settings, base float64, rounded bool) {
	original, factor := yarnStretch(s)
	if k := ropeKey("", "scaling.yarn_ext_factor"); s.number(k, 1) != 1 {
		refuse(s, k, s.number(k, 1))
	}
	if base <= 1 {
		s.fail(errors.Errorf("YaRN needs a rotary base above 1, not %v", base))
	}

	couples := float64(len(r.Frequencies))
	turning := func(times float64) float64 { return couples * math.Log(original/(2*math.Pi*times)) / math.Log(base) }
	low := turning(s.positive(ropeKey("beta_fast", "scaling.yarn_beta_fast"), 32))
	high := turning(s.positive(ropeKey("beta_slow", "scaling.yarn_beta_slow"), 1))
	if rounded {
		low, high = math.Floor(low), math.Ceil(high)
	}
	if low, high = max(low, 0), min(high, 2*couples-1); low == high {
		high += 0.001
	}
	for i, f := range r.Frequencies {
		slowed := min(max((float64(i)-low)/(high-low), 0), 1)
		r.Frequencies[i] = float32(float64(f) * (1 - slowed + slowed/factor))
	}
}

// mscales returns the weights of YaRN's gain for the rotated values and for all. A GGUF has a tenth of the
// second, and the published models have the two equal.
func (style ropeStyle) mscales(s *settings) (rotated, all float64) {
	if s.isGGUF() && style.latent {
		all = 10 * s.number(ropeKey("", "scaling.yarn_log_multiplier"), 0)
		return all, all
	}
	return s.number(ropeKey("mscale", ""), 0), s.number(ropeKey("mscale_all_dim", ""), 0)
}

func yarnGain(factor, weight float64) float64 { return 1 + 0.1*weight*math.Log(max(factor, 1)) }

func (style ropeStyle) yarnMagnitude(s *settings) float64 {
	_, factor := yarnStretch(s)
	if rotated, all := style.mscales(s); rotated > 0 && all > 0 {
		return yarnGain(factor, rotated) / yarnGain(factor, all)
	}
	return yarnGain(factor, 1)
}

// logitGain returns what a scaled rotation multiplies whole queries and keys by, in latent attention.
func (style ropeStyle) logitGain(s *settings) float64 {
	_, all := style.mscales(s)
	if kind := style.scaling(s); kind == "default" || kind == "none" || all == 0 {
		return 1
	}
	return yarnGain(s.required(ropeFactor), all)
}
