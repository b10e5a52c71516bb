package checkpoint_test

import (
	"maps"
	"strings"
	"testing"

	"github.com/sluice/sluice/examples/llm"
	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/internal/testing/variant"
	"github.com/sluice/sluice/moe/checkpoint"
	"github.com/sluice/sluice/ops"
)

func TestAFolderThatATrainerSavedAgainIsTheSameModel(t *testing.T) {
	for _, c := range []struct {
		family string
		pairs  []string
	}{
		{"qwen3_5_moe", []string{"language_model.", "language_model.language_model.language_model.", "visual.", "language_model.visual."}},
		{"qwen3_5_moe", []string{"model.language_model.", "language_model.model.", "lm_head", "language_model.lm_head"}},
		{"qwen3_5_moe", []string{"language_model.", ""}},
		{"olmoe", []string{"model.", "module._orig_mod.model.", "lm_head", "module._orig_mod.lm_head"}},
		{"olmoe", []string{"model.", "base_model.model.model.", ".mlp.", "._checkpoint_wrapped_module.mlp."}},
		{"mixtral", []string{"block_sparse_moe", "mlp"}},
		{"granitemoe", []string{"model.", ""}},
		{"granitemoe", []string{"model.embed_tokens", "lm_head"}},
		{"granitemoe", []string{"input_linear.weight", "experts.gate_up_proj", "output_linear.weight", "experts.down_proj", "router.layer", "router"}},
	} {
		sameLogits(t, renamed(variant.Hub(t, c.family), c.pairs...).Save(), c.family+"/hf")
	}
}

func loadError(t *testing.T, path string) error {
	c, err := checkpoint.Open(path)
	if err != nil {
		return err
	}
	defer c.Close()
	rt, err := ops.NewRuntime(ops.DeviceName("cpu"))
	check(t, err)
	defer func() { check(t, rt.Close()) }()
	_, err = llm.Describe(rt, c, llm.Options{})
	return err
}

func TestATensorThatNoLayerHasIsNamedAsItsFolderWould(t *testing.T) {
	for family, names := range map[string][]string{
		"olmoe":      {"lm_head.weight", "model.embed_tokens.weight", "model.norm.weight", "model.layers.0.self_attn.k_norm.weight"},
		"mixtral":    {"model.layers.0.block_sparse_moe.gate.weight"},
		"gpt_oss":    {"model.layers.0.self_attn.sinks", "model.layers.0.mlp.router.weight"},
		"granitemoe": {"model.layers.0.block_sparse_moe.output_linear.weight"},
		"qwen3_5_moe": {
			"model.language_model.norm.weight", "model.language_model.layers.0.linear_attn.dt_bias",
			"model.language_model.layers.0.mlp.shared_expert.up_proj.weight",
		},
	} {
		for _, name := range names {
			m := variant.Hub(t, family)
			m.Take(name)
			_, module, inLayer := strings.Cut(name, "layers.0")
			maps.DeleteFunc(m.Tensors, func(other string, _ variant.Tensor) bool { return inLayer && strings.HasSuffix(other, module) })
			reference.Refused(t, loadError(t, m.Save()), `"`+name+`" is missing`)
		}
	}
}

func TestANameThatIsNotKnownIsShown(t *testing.T) {
	adapted := variant.Hub(t, "olmoe")
	adapted.Tensors["model.layers.1.self_attn.q_proj.lora_A.weight"] = variant.Floats(make([]float32, 64), 1, 64)
	for phrase, m := range map[string]*variant.Model{
		`has "actor.layers.0.mlp.gate.weight"`: renamed(variant.Hub(t, "olmoe"), "model.", "actor."),
		`has "h.`:                              renamed(variant.Hub(t, "granitemoe"), "model.", "h.", "layers", "block"),
		`has "model.layers.0.self_attn.q_proj.base_layer.weight"`: renamed(variant.Hub(t, "olmoe"), "q_proj", "q_proj.base_layer"),
		`"model.layers.1.self_attn.q_proj.lora_A.weight" has no`:  adapted,
	} {
		reference.Refused(t, loadError(t, m.Save()), phrase)
	}
}

func TestErrorsSpellKeysAsTheConfigurationDoes(t *testing.T) {
	nested, lacking := variant.Hub(t, "qwen3_5_moe"), variant.Hub(t, "qwen3_moe")
	nested.Config["text_config"].(object)["rope_parameters"].(object)["rope_theta"] = "high"
	delete(lacking.Config, "num_key_value_heads")
	for phrase, path := range map[string]string{
		"text_config.rope_parameters.rope_theta": nested.Save(),
		"lacks num_key_value_heads":              lacking.Save(),
		"num_local_experts is -1":                configured(t, "mixtral", object{"num_local_experts": -1}),
		`rope_scaling.type = "su"`:               configured(t, "mixtral", object{"rope_scaling": object{"type": "su"}}),
		"rope_scaling.rope_type is missing":      configured(t, "mixtral", object{"rope_scaling": object{"factor": 4}}),
		"rope_scaling.factor is missing":         configured(t, "mixtral", object{"rope_scaling": object{"type": "yarn"}}),
		"rope_parameters.full_attention":         configured(t, "mixtral", object{"rope_parameters": object{"full_attention": object{}}}),
	} {
		reference.Refused(t, loadError(t, path), phrase)
	}
}
