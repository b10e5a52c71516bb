package checkpoint

import (
	"maps"
	"regexp"
	"slices"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/format/gguf"
)

// A GGUF may say things that no family reads. Most are notes of its uploader. This file refuses the
// ones that change the result.

// transformKey matches a key by which a converter says that it rotated or permuted the weights. Only
// an engine that does the same to the activations can run them.
var transformKey = regexp.MustCompile(`(?i)(^|[._])(hadamard|f?wht|quarot|spinquant|rotat(ed|ions?)|permut(ed|ations?)|transform(s|ed)?)([._]|$)`)

// transformFile says so beside safetensors.
const transformFile = "hadamard_packing.json"

func transformed(by string) error {
	return errors.Wrapf(ErrUnsupported, "%s says that the weights are stored transformed", by)
}

func checkUntransformed(m gguf.Metadata) error {
	for _, key := range slices.Sorted(maps.Keys(m)) {
		if on, err := m.Bool(key); transformKey.MatchString(key) && (on || err != nil) {
			return transformed("key " + key)
		}
	}
	return nil
}

// effects lists settings of a GGUF, each with the value other than zero at which it does nothing.
type effects map[string]float64

var (
	layerEffects = effects{
		"expert_weights_scale": 1, "expert_gating_func": 1, "expert_group_count": 1, "router_logit_softcapping": 0,
		"swiglu_clamp": 0, "swiglu_clamp_exp": 0, "swiglu_clamp_shexp": 0,
	}
	decoderEffects = effects{
		"embedding_scale": 1, "residual_scale": 1, "logit_scale": 1, "attn_logit_softcapping": 0, "final_logit_softcapping": 0,
		"attention.scale": 0, "attention.clamp_kqv": 0, "attention.max_alibi_bias": 0, "attention.temperature_scale": 0,
		"attention.sliding_window": 0, "attention.sliding_window_pattern": 2,
		"rope.scaling.alpha": 0, "rope.scaling.yarn_log_multiplier": 0,
	}
)

// refuseUnread fails if a setting has an effect that the family never asked about.
func (s *settings) refuseUnread(e effects) {
	m, _ := s.values.(gguf.Metadata)
	for _, name := range slices.Sorted(maps.Keys(e)) {
		k := key{gguf: name}
		if s.asked[name] || !s.has(k) {
			continue
		}
		all, err := m.Floats(s.name(k)) // one for each layer, or one for all
		s.fail(err)
		if i := slices.IndexFunc(all, func(x float64) bool { return x != 0 && x != e[name] }); i >= 0 {
			refuse(s, k, float32(all[i]))
		}
	}
}
