package checkpoint_test

import (
	"bytes"
	"maps"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/format/gguf"
	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/internal/testing/variant"
	"github.com/sluice/sluice/moe/checkpoint"
)

// A reading is all that a checkpoint's settings decide.
type reading struct {
	config  checkpoint.Config
	layers  []string
	decoder checkpoint.Decoder
}

func read(t *testing.T, path string) (reading, error) {
	c, err := checkpoint.Open(path)
	if err != nil {
		return reading{}, err
	}
	defer c.Close()
	r := reading{config: c.Config(), layers: summary(t, c)}
	r.decoder, err = c.Decoder()
	return r, err
}

func TestAGGUFWithoutAKeyIsTheSameModelOrNamesIt(t *testing.T) {
	certain := []string{
		"qwen3moe.attention.key_length", "qwen3moe.attention.head_count_kv", "llama.rope.dimension_count",
		"gpt-oss.rope.scaling.type", "gpt-oss.rope.scaling.yarn_beta_fast", "glm4moe.expert_gating_func",
	}
	for _, family := range reference.Families {
		m := variant.GGUF(t, family)
		want, err := read(t, m.Save())
		check(t, err)
		for key, v := range maps.Clone(m.Metadata) {
			// The converter says "none" by leaving out the last two.
			if strings.HasPrefix(key, "tokenizer.") || key == "general.name" ||
				key == "deepseek2.expert_weights_norm" || key == "gemma4.final_logit_softcapping" {
				continue
			}
			delete(m.Metadata, key)
			switch got, err := read(t, m.Save()); {
			case err != nil && slices.Contains(certain, key):
				t.Errorf("%s is certain, but: %v", key, err)
			case err != nil:
				reference.Refused(t, err, key, "missing")
			case !reflect.DeepEqual(got, want):
				t.Errorf("without %s, the model is %+v,\nnot %+v", key, got, want)
			}
			m.Metadata[key] = v
		}
	}
}

func TestOnlyGLMIsKnownToHaveNoGroupsAtAnySizeWhenItsGGUFDoesNotSay(t *testing.T) {
	ungrouped := func(family, arch string) string {
		m := variant.GGUF(t, family)
		delete(m.Metadata, arch+".expert_group_count")
		delete(m.Metadata, arch+".expert_group_used_count")
		return m.Save()
	}
	if groups := layer(t, open(t, ungrouped("glm4_moe", "glm4moe")), 1).Router.Groups; groups != 0 {
		t.Errorf("there are %d groups", groups)
	}
	refused(t, ungrouped("deepseek_v3", "deepseek2"), "deepseek2.expert_group_count is missing")
}

func TestAnOlderGGUFWithAPublishedDeepSeeksShapeHasItsGroups(t *testing.T) {
	for _, c := range []struct{ hidden, experts, topK, groups, top int }{{2048, 64, 6, 0, 0}, {5120, 160, 6, 8, 3}} {
		m := variant.GGUF(t, "deepseek_v3")
		delete(m.Metadata, "deepseek2.expert_group_count")
		delete(m.Metadata, "deepseek2.expert_group_used_count")
		for key, n := range map[string]int{
			"block_count": 1, "embedding_length": c.hidden, "expert_count": c.experts, "expert_used_count": c.topK,
			"expert_feed_forward_length": 1, "expert_shared_count": 0,
		} {
			m.Metadata["deepseek2."+key] = gguf.Uint(n)
		}
		clear(m.Tensors)
		zeros := variant.Floats(make([]float32, c.experts*c.hidden), c.experts, c.hidden)
		for _, name := range []string{"gate_inp", "gate_exps", "up_exps", "down_exps"} {
			m.Tensors["blk.0.ffn_"+name+".weight"] = zeros
		}
		if r := layer(t, open(t, m.Save()), 0).Router; r.Groups != c.groups || r.TopGroups != c.top {
			t.Errorf("%d experts have %d of %d groups, want %d of %d", c.experts, r.TopGroups, r.Groups, c.top, c.groups)
		}
	}
}

func TestAPredictionLayerIsNeverRunAsAnOrdinaryOne(t *testing.T) {
	m := variant.GGUF(t, "glm4_moe")
	delete(m.Metadata, "glm4moe.nextn_predict_layers")
	m.Tensors["blk.1.nextn.enorm.weight"] = variant.Floats(make([]float32, 64), 64)
	refused(t, m.Save(), "blk.1.nextn.enorm.weight", "glm4moe.nextn_predict_layers")
}

func TestRotaryScalingInAGGUFNeedsAllItsKeys(t *testing.T) {
	const prefix = "qwen3moe.rope.scaling."
	yarn := gguf.Metadata{prefix + "type": gguf.String("yarn"), prefix + "factor": gguf.Float(4), prefix + "original_context_length": gguf.Uint(64)}
	for key := range yarn {
		rest := maps.Clone(yarn)
		delete(rest, key)
		reference.Refused(t, runError(annotated(t, "qwen3_moe", rest)), key+" is missing")
	}
	sameDecoder(t, annotated(t, "qwen3_moe", gguf.Metadata{"qwen3moe.rope.scale_linear": gguf.Float(4)}),
		configured(t, "qwen3_moe", object{"rope_scaling": object{"type": "linear", "factor": 4}}))
}

func TestYaRNLengthensTheContext(t *testing.T) {
	scaled := func(scaling object) string { return configured(t, "qwen3_moe", object{"rope_scaling": scaling}) }
	nested := variant.Hub(t, "qwen3_5_moe")
	maps.Copy(nested.Config["text_config"].(object)["rope_parameters"].(object), object{"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 256})
	for path, want := range map[string]int{
		scaled(object{"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 200}): 800,
		scaled(object{"type": "yarn", "factor": 2}):                                               512,
		scaled(object{"type": "yarn", "factor": 2, "original_max_position_embeddings": 100}):      256,
		scaled(object{"type": "dynamic", "factor": 2}):                                            256,
		nested.Save(): 1024,
		annotated(t, "qwen3_moe", gguf.Metadata{
			"qwen3moe.rope.scaling.type": gguf.String("yarn"), "qwen3moe.rope.scaling.factor": gguf.Float(4),
			"qwen3moe.rope.scaling.original_context_length": gguf.Uint(200),
		}): 800,
	} {
		if got := open(t, path).Config().Context; got != want {
			t.Errorf("the context is %d, want %d", got, want)
		}
	}
}

func TestAKeyThatChangesTheResultIsNeverIgnored(t *testing.T) {
	for key, v := range (gguf.Metadata{
		"prism.hadamard.version": gguf.Uint(1), "quarot.seed": gguf.Uint(0), "general.weights_rotated": gguf.Bool(true),
		"olmoe.weight_transform": gguf.String("fwht"), "olmoe.final_logit_softcapping": gguf.Float(30),
		"olmoe.attention.sliding_window": gguf.Uint(4), "olmoe.attention.causal": gguf.Bool(false),
		"olmoe.expert_gating_func": gguf.Uint(2), "olmoe.swiglu_clamp_exp": gguf.List([]float32{0, 7}, gguf.Float),
	}) {
		err := runError(annotated(t, "olmoe", gguf.Metadata{key: v}))
		if reference.Refused(t, err, key); !errors.Is(err, checkpoint.ErrUnsupported) {
			t.Errorf("%v does not match ErrUnsupported", err)
		}
	}
	dir := copyHub(t, "olmoe")
	put(t, filepath.Join(dir, "hadamard_packing.json"), []byte("{}"))
	refused(t, dir, "hadamard_packing.json", "transformed")
}

func TestAKeyThatChangesNothingIsIgnored(t *testing.T) {
	sameLogits(t, annotated(t, "olmoe", gguf.Metadata{
		"quantize.imatrix.file": gguf.String("hadamard.dat"), "uploader.convert_date": gguf.String("today"),
		"general.transformers_version": gguf.String("5"), "fork.hadamard": gguf.Bool(false),
		"olmoe.final_logit_softcapping": gguf.Float(0), "olmoe.expert_weights_scale": gguf.Float(1),
	}), "olmoe/model.gguf")

	dir := copyHub(t, "olmoe")
	rewrite(t, filepath.Join(dir, "config.json"), func(text []byte) []byte {
		return bytes.Replace(text, []byte("{"), []byte(`{"time_step_limit": [0.0, Infinity], "best_loss": NaN,`), 1)
	})
	sameLogits(t, dir, "olmoe/hf")
}
