package checkpoint_test

import (
	"bytes"
	"encoding/json"
	"maps"
	"math"
	"path/filepath"
	"reflect"
	"slices"
	"testing"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/format/gguf"
	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/internal/testing/variant"
	"github.com/sluice/sluice/moe"
	"github.com/sluice/sluice/moe/checkpoint"
)

type object = map[string]any

// configured saves a family's folder with some keys of its config.json replaced.
func configured(t *testing.T, family string, changes object) string {
	m := variant.Hub(t, family)
	maps.Copy(m.Config, changes)
	return m.Save()
}

func gemmaWith(t *testing.T, key string, value any) string {
	m := variant.Hub(t, "gemma4")
	m.Config["text_config"].(object)[key] = value
	return m.Save()
}

// annotated saves a family's GGUF with some keys of its metadata replaced.
func annotated(t *testing.T, family string, changes gguf.Metadata) string {
	m := variant.GGUF(t, family)
	maps.Copy(m.Metadata, changes)
	return m.Save()
}

func sameDecoder(t *testing.T, path, other string) {
	t.Helper()
	if got, want := decoder(t, path), decoder(t, other); !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v,\nwant %+v", got, want)
	}
}

func TestBothFormatsGiveTheSameDecoderButForTheOrderOfRows(t *testing.T) {
	for _, family := range reference.Families {
		got, want := decoder(t, reference.Path(t, "models", family, "model.gguf")), decoder(t, reference.Path(t, "models", family, "hf"))
		want.Attention.Rope.Interleaved = slices.Contains([]string{"mixtral", "granitemoe", "deepseek_v3", "deepseek_v4", "glm_moe_dsa"}, family)
		want.DeltaNet.Tiled = family == "qwen3_5_moe" || family == "qwen4_exp"
		if !reflect.DeepEqual(got, want) {
			t.Errorf("%s: the GGUF has %+v,\nand the folder %+v", family, got, want)
		}
	}
}

func TestAConfigSavedByAnEditorGivesTheSameModel(t *testing.T) {
	dir := configured(t, "qwen3_moe", object{"rope_scaling": nil, "mlp_only_layers": nil, "quantization_config": nil, "num_experts": nil})
	rewrite(t, filepath.Join(dir, "config.json"), func(text []byte) []byte {
		for old, replacement := range map[string]string{"\n": "\r\n", "1000000": "1e6", `"hidden_size": 64`: `"hidden_size": 6.4e1`} {
			text = bytes.ReplaceAll(text, []byte(old), []byte(replacement))
		}
		return append([]byte("\ufeff"), text...)
	})
	sameLayers(t, dir, "qwen3_moe")
	sameDecoder(t, dir, reference.Path(t, "models", "qwen3_moe", "hf"))
}

func TestAListOfIntegersMayHaveDecimalPoints(t *testing.T) {
	sameDecoder(t, configured(t, "deepseek_v4", object{
		"compress_ratios":     json.RawMessage("[0.0, 4.0, 1.28e2]"),
		"quantization_config": json.RawMessage(`{"quant_method": "fp8", "weight_block_size": [128.0, 128.0]}`),
	}), reference.Path(t, "models", "deepseek_v4", "hf"))
	_, err := open(t, configured(t, "deepseek_v4", object{"compress_ratios": []float64{0, 4.5, 128}})).Decoder()
	reference.Refused(t, err, "compress_ratios does not hold integers")
}

func TestAGemmaWhoseExpertsAreSwitchedOffIsRefused(t *testing.T) {
	_, err := checkpoint.Open(gemmaWith(t, "enable_moe_block", false))
	reference.Refused(t, err, "enable_moe_block = false")
}

func TestAConfigAsOnTheHubGivesTheSameModel(t *testing.T) {
	for _, family := range []string{"qwen3_moe", "gpt_oss", "glm4_moe", "granitemoe"} {
		m := variant.Hub(t, family)
		rope := m.Config["rope_parameters"].(object)
		m.Config["rope_theta"], m.Config["torch_dtype"], m.Config["rope_scaling"] = rope["rope_theta"], "bfloat16", nil
		if rope["rope_type"] == "yarn" {
			rope["type"], m.Config["rope_scaling"] = "yarn", rope
			delete(rope, "rope_type")
			delete(rope, "rope_theta")
		}
		delete(m.Config, "rope_parameters")
		delete(m.Config, "layer_types")
		sameDecoder(t, m.Save(), reference.Path(t, "models", family, "hf"))
	}
}

func TestATextOnlyQwen35IsTheSameModel(t *testing.T) {
	m := variant.Hub(t, "qwen3_5_moe")
	m.Config = m.Config["text_config"].(object)
	sameLayers(t, m.Save(), "qwen3_5_moe")
}

func TestKimiIsDeepSeekUnderAnotherName(t *testing.T) {
	sameDecoder(t, configured(t, "deepseek_v3", object{"model_type": "kimi_k2"}), reference.Path(t, "models", "deepseek_v3", "hf"))
}

func TestOnlySomeFamiliesNormaliseWhenTheirFilesDoNotSay(t *testing.T) {
	for family, want := range map[string]bool{"qwen3_moe": true, "qwen3_5_moe": true, "mixtral": true, "olmoe": false, "qwen2_moe": false} {
		if got := layer(t, open(t, reference.Path(t, "models", family, "model.gguf")), 0).Router.Normalize; got != want {
			t.Errorf("%s: Normalize is %v", family, got)
		}
	}
	for _, want := range []bool{false, true} {
		for _, family := range []string{"qwen3_moe", "qwen2_moe", "olmoe", "glm4_moe"} {
			if got := layer(t, open(t, configured(t, family, object{"norm_topk_prob": want})), 1).Router.Normalize; got != want {
				t.Errorf("%s: Normalize is %v against the config", family, got)
			}
		}
	}
}

func TestDeepSeeksRoutingVariantsAreTold(t *testing.T) {
	version2 := func(method string) string {
		return configured(t, "deepseek_v3", object{"model_type": "deepseek_v2", "scoring_func": nil, "norm_topk_prob": false, "topk_method": method})
	}
	for path, want := range map[string][3]int{
		reference.Path(t, "models", "deepseek_v3", "hf"): {int(moe.Sigmoid), 4, 2},
		version2("greedy"):               {int(moe.Softmax), 0, 0},
		version2("group_limited_greedy"): {int(moe.Softmax), 4, 1},
		annotated(t, "deepseek_v3", gguf.Metadata{"deepseek2.expert_gating_func": gguf.Uint(1)}): {int(moe.Softmax), 4, 1},
		annotated(t, "deepseek_v3", gguf.Metadata{"deepseek2.expert_gating_func": gguf.Uint(0)}): {int(moe.Sigmoid), 4, 2},
	} {
		if r := layer(t, open(t, path), 1).Router; [3]int{int(r.Scoring), r.Groups, r.GroupBest} != want || r.Scale != 2.5 {
			t.Errorf("the router is %+v, want scoring, groups and best %v", r, want)
		}
	}
}

func TestSlidingWindowsFallOnTheLayersThatTransformersPicks(t *testing.T) {
	for _, c := range []struct {
		family  string
		changes object
		want    []int
	}{
		{"mixtral", object{"sliding_window": 5}, []int{5, 5}},
		{"qwen3_moe", object{"sliding_window": 5}, []int{0, 0}},
		{"qwen3_moe", object{"sliding_window": 5, "use_sliding_window": true}, []int{5, 5}},
		{"qwen3_moe", object{"sliding_window": nil, "use_sliding_window": true}, []int{0, 0}},
		{"qwen2_moe", object{"sliding_window": 5, "use_sliding_window": true, "layer_types": nil}, []int{5, 0}},
		{"qwen2_moe", object{"sliding_window": 5, "use_sliding_window": true, "layer_types": nil, "max_window_layers": 0}, []int{0, 0}},
		{"gpt_oss", object{"layer_types": []string{"full_attention", "sliding_attention"}}, []int{0, 8}},
	} {
		if got := decoder(t, configured(t, c.family, c.changes)).Attention.Windows; !slices.Equal(got, c.want) {
			t.Errorf("%s with %v has windows %v, want %v", c.family, c.changes, got, c.want)
		}
	}
}

func TestRopeScalingIsTheSameInBothFormats(t *testing.T) {
	plain := decoder(t, reference.Path(t, "models", "qwen3_moe", "hf")).Attention.Rope.Frequencies
	// With base 1e6 and 32 couples, couple 2.66 turns 32 times in 635 positions, and couple 10.69 once.
	for kind, slowed := range map[string]func(i float64) float64{
		"linear": func(float64) float64 { return 1 },
		"yarn":   func(i float64) float64 { return min(max((i-2)/(11-2), 0), 1) },
	} {
		path := configured(t, "qwen3_moe", object{"rope_scaling": object{"rope_type": kind, "factor": 4, "original_max_position_embeddings": 635}})
		sameDecoder(t, path, annotated(t, "qwen3_moe", gguf.Metadata{
			"qwen3moe.rope.scaling.type": gguf.String(kind), "qwen3moe.rope.scaling.factor": gguf.Float(4),
			"qwen3moe.rope.scaling.original_context_length": gguf.Uint(635),
		}))
		rope := decoder(t, path).Attention.Rope
		for i, f := range rope.Frequencies {
			if got, want := float64(f/plain[i]), 1-0.75*slowed(float64(i)); !(math.Abs(got-want) <= 1e-6) {
				t.Errorf("%s scales couple %d by %v, want %v", kind, i, got, want)
			}
		}
		if want := map[string]float32{"linear": 1, "yarn": 1.1386294}[kind]; rope.Magnitude != want {
			t.Errorf("%s has magnitude %v, want %v", kind, rope.Magnitude, want)
		}
	}
}

func TestAttentionThatCannotRunLeavesTheLayersLoadable(t *testing.T) {
	for phrase, path := range map[string]string{
		"heads of 72":                 configured(t, "deepseek_v3", object{"qk_rope_head_dim": 72}),
		"shared_kv_layers":            annotated(t, "gemma4", gguf.Metadata{"gemma4.attention.shared_kv_layers": gguf.Uint(1)}),
		"use_bidirectional_attention": gemmaWith(t, "use_bidirectional_attention", "all"),
		"full_attention.rope_type":    gemmaWith(t, "rope_parameters", object{"full_attention": object{"rope_type": "yarn", "rope_theta": 1e6}}),
		"rope_scaling.rope_type":      gemmaWith(t, "rope_scaling", object{"rope_type": "yarn", "factor": 4}),
		"longrope":                    configured(t, "mixtral", object{"rope_scaling": object{"rope_type": "longrope"}}),
		"heads of 520":                configured(t, "mixtral", object{"head_dim": 520}),
		"chunked":                     configured(t, "gpt_oss", object{"layer_types": []string{"chunked", "full_attention"}}),
	} {
		c := open(t, path)
		layer(t, c, 1)
		_, err := c.Decoder()
		if reference.Refused(t, err, phrase); !errors.Is(err, checkpoint.ErrUnsupported) {
			t.Errorf("%v does not match ErrUnsupported", err)
		}
	}
}

func TestWhatIsNotSupportedIsRefusedAtOpenByName(t *testing.T) {
	small, eight := variant.GGUF(t, "olmoe"), variant.Hub(t, "olmoe")
	small.Tensors["blk.1.ffn_up_exps.weight"] = variant.Tensor{Type: 15, Shape: []int{8, 32, 256}}
	eight.Tensors["model.layers.1.self_attn.q_proj.weight"] = variant.Tensor{DType: "F8_E4M3", Shape: []int{64, 64}, Data: make([]byte, 4096)}
	eight.Config["quantization_config"] = object{"quant_method": "fp8"}
	for path, phrases := range map[string][]string{
		small.Save(): {"blk.1.ffn_up_exps.weight", "Q8_K"},
		eight.Save(): {"model.layers.1.self_attn.q_proj.weight", "F8_E4M3", "no scales"},
		configured(t, "olmoe", object{"quantization_config": object{"quant_method": "awq"}}): {"awq"},
		gemmaWith(t, "hidden_size_per_layer_input", 256):                                     {"hidden_size_per_layer_input"},
		configured(t, "olmoe", object{"model_type": "jamba"}):                                {"jamba", "qwen3_moe"},
		configured(t, "olmoe", object{"hidden_act": "mish"}):                                 {"hidden_act", "mish"},
		annotated(t, "olmoe", gguf.Metadata{"general.architecture": gguf.String("dbrx")}):    {"dbrx", "qwen3moe"},
		annotated(t, "mixtral", gguf.Metadata{"llama.expert_count": gguf.Uint(0)}):           {"without experts"},
	} {
		_, err := checkpoint.Open(path)
		if reference.Refused(t, err, phrases...); !errors.Is(err, checkpoint.ErrUnsupported) {
			t.Errorf("%v does not match ErrUnsupported", err)
		}
	}
}

func TestWhatContradictsTheConfigurationIsNamed(t *testing.T) {
	lacking, extra, mixed := variant.Hub(t, "mixtral"), variant.GGUF(t, "olmoe"), variant.Hub(t, "olmoe")
	lacking.Take("model.layers.1.block_sparse_moe.experts.5.w3.weight")
	extra.Tensors["blk.0.ffn_up_exps.scale"] = variant.Floats(make([]float32, 8), 8)
	x := mixed.Tensors["model.layers.0.mlp.experts.3.up_proj.weight"]
	x.Type = quant.F16
	mixed.Tensors["model.layers.0.mlp.experts.3.up_proj.weight"] = x
	for path, phrases := range map[string][]string{
		lacking.Save(): {`"model.layers.1.block_sparse_moe.experts.5.w3.weight" is missing`},
		extra.Save():   {"blk.0.ffn_up_exps.scale", "no place"},
		mixed.Save():   {"experts.3.up_proj.weight", "F16", "differ in type"},
		configured(t, "olmoe", object{"intermediate_size": 48}):                 {"experts.0.gate_proj.weight", "[32 64]", "[48 64]"},
		configured(t, "olmoe", object{"num_experts": 4}):                        {"mlp.gate.weight", "[8 64]", "[4 64]"},
		configured(t, "olmoe", object{"vocab_size": 300}):                       {"embed_tokens", "[320 64]", "[300 64]"},
		configured(t, "olmoe", object{"num_hidden_layers": 3}):                  {"model.layers.2.mlp.gate.weight"},
		configured(t, "olmoe", object{"num_hidden_layers": 1e12}):               {"num_hidden_layers", "1024"},
		configured(t, "olmoe", object{"num_experts_per_tok": 9}):                {"top-k is 9"},
		configured(t, "olmoe", object{"hidden_size": 63.5}):                     {"hidden_size", "whole number"},
		configured(t, "olmoe", object{"hidden_size": "64"}):                     {"hidden_size", "a number"},
		configured(t, "glm4_moe", object{"n_shared_experts": 0}):                {"shared_experts", "no place"},
		annotated(t, "olmoe", gguf.Metadata{"olmoe.block_count": gguf.Int(-1)}): {"olmoe.block_count", "-1"},
	} {
		refused(t, path, phrases...)
	}
}
