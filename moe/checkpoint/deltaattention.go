package checkpoint

import (
	"math"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/kernel"
)

var deltaAttentionNames = renaming{
	"self_attn.q_conv1d.": "ssm_conv1d_q.", "self_attn.k_conv1d.": "ssm_conv1d_k.", "self_attn.v_conv1d.": "ssm_conv1d_v.",
	"self_attn.f_a_proj.": "ssm_f_a.", "self_attn.f_b_proj.": "ssm_f_b.", "self_attn.g_a_proj.": "ssm_g_a.", "self_attn.g_b_proj.": "ssm_g_b.",
	"self_attn.b_proj.": "ssm_beta.", "self_attn.A_log": "ssm_a", "self_attn.dt_bias": "ssm_dt.bias", "self_attn.o_norm.": "ssm_norm.",

	// As transformers' module has them, which a trainer may save.
	"self_attn.conv1d.": "ssm_conv1d.", "self_attn.forget_gate.f_a_proj.": "ssm_f_a.", "self_attn.forget_gate.f_b_proj.": "ssm_f_b.",
	"self_attn.forget_gate.A_log": "ssm_a", "self_attn.forget_gate.dt_bias": "ssm_dt.bias",
}

// deltaAttention reads Kimi's. In a config.json, what linear_attn_config holds takes precedence.
func deltaAttention(s *settings) DeltaNet {
	const usualFloor = -5
	config, _ := s.values.(object)
	nested, err := config.child("linear_attn_config")
	s.fail(err)
	inner := (&settings{values: nested}).reader()
	size := func(name string, k key, limit int) int {
		if inner.has(key{hub: name}) {
			return inner.sizeUpTo(key{hub: name}, limit)
		}
		return s.sizeUpTo(k, limit)
	}
	heads := size("num_heads", key{"linear_num_heads", headCount.gguf}, maxSize)
	dim := headSize(s, size("head_dim", key{"linear_head_dim", "kda.head_dim"}, maxSize), kernel.MaxDeltaDim)
	d := DeltaNet{
		KeyHeads: heads, ValueHeads: heads, KeyDim: dim, ValueDim: dim, SigmoidGate: true,
		Taps: size("short_conv_kernel_size", key{"linear_conv_kernel_dim", "ssm.conv_kernel"}, kernel.MaxConv),
	}

	from, floor := s, key{"linear_lower_bound", "kda.gate_lower_bound"}
	_, written := config[floor.hub] // perhaps as null, which is no floor
	if _, ok := nested["gate_lower_bound"]; ok {
		from, floor, written = inner, key{hub: "gate_lower_bound"}, true
	}
	switch {
	case from.has(floor):
		if d.Floor = float32(get(from, floor, usualFloor, from.values.Float)); !(d.Floor < 0 && d.Floor >= -math.MaxFloat32) {
			s.fail(errors.Errorf("%s is %v, but must be finite and negative", from.spell(floor), d.Floor))
		}
	case s.isGGUF():
		s.require(floor)
	case !written, nested != nil && inner.flag(key{hub: "safe_gate"}, true):
		d.Floor = usualFloor
	}
	s.fail(inner.err)
	return d
}
