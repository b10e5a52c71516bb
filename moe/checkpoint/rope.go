package checkpoint

import (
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
	rotaryShare = ropeKey("partial_rotary_factor", "")
	ropeFactor  = ropeKey("factor", "scaling.factor")
)

// rope reads the rotary embedding for the given share of a head. rounded is the fallback for
// whether YaRN rounds the ends of its ramp.
func rope(s *settings, headDim int, share float64, rounded bool) Rope {
	dims := s.optionalSize(ropeKey("", "dimension_count"), int(float64(headDim)*min(share, 2)))
	if dims < 2 || dims > headDim || dims%2 != 0 {
		s.fail(errors.Errorf("%d values cannot rotate in couples within a head of %d", dims, headDim))
		return Rope{}
	}
	base := s.positive(ropeKey("rope_theta", "freq_base"), 10000)
	r := Rope{Frequencies: make([]float32, dims/2), Magnitude: 1}
	for i := range r.Frequencies {
		// Round where transformers does: far into a context, the last bit is a visible angle.
		r.Frequencies[i] = 1 / float32(math.Pow(base, float64(float32(2*i)/float32(dims))))
	}

	k, usual := ropeKey("rope_type", "scaling.type"), "default"
	if s.isGGUF() && s.number(ropeFactor, 0) > 0 {
		usual = "linear"
	}
	switch kind := s.word(k, usual); kind {
	case "default", "none", "dynamic": // dynamic scaling starts only beyond the context
	case "linear":
		factor := float32(s.positive(ropeFactor, 0))
		for i := range r.Frequencies {
			r.Frequencies[i] /= factor
		}
	case "yarn":
		r.applyYaRN(s, base, s.flag(ropeKey("truncate", "scaling.yarn_truncate"), rounded))
	default:
		refuse(s, k, fmt.Sprintf("%.64q", kind))
	}
	r.Magnitude *= float32(s.positive(ropeKey("", "scaling.attn_factor"), 1))
	return r
}

// applyYaRN slows the couples that turned few times in the original context, leaves alone those
// that turned many times, and ramps between the two.
func (r *Rope) applyYaRN(s *settings, base float64, rounded bool) {
	context := s.positive(contextLength, 0)
	original := s.positive(ropeKey("original_max_position_embeddings", "scaling.original_context_length"), context)
	original = s.positive(key{hub: "original_max_position_embeddings"}, original)
	factor := s.positive(ropeFactor, context/original)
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
	r.Magnitude = float32(s.positive(ropeKey("attention_factor", "scaling.yarn_attn_factor"), yarnMagnitude(s, factor)))
}

func yarnMagnitude(s *settings, factor float64) float64 {
	gain := func(weight float64) float64 { return 1 + 0.1*weight*math.Log(max(factor, 1)) }
	own, all := s.number(ropeKey("mscale", ""), 0), s.number(ropeKey("mscale_all_dim", ""), 0)
	if own > 0 && all > 0 {
		return gain(own) / gain(all)
	}
	return gain(1)
}
