package llm_test

import (
	"maps"
	"strings"
	"testing"

	"github.com/sluice/sluice/examples/llm"
	"github.com/sluice/sluice/internal/format/gguf"
	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/internal/testing/variant"
)

func TestGLM5MaySayInAnyWayWhichLayersShareAnIndex(t *testing.T) {
	want := logitsOf(t, reference.Path(t, "models", "glm_moe_dsa", "hf"))
	for _, settings := range []map[string]any{
		{"index_topk_pattern": "FFS"},
		{"index_topk_pattern": []string{"full", "full", "shared"}},
		{"index_topk_freq": 4},
		{"index_topk_freq": 2, "index_skip_topk_offset": 2},
	} {
		m := variant.Hub(t, "glm_moe_dsa")
		delete(m.Config, "indexer_types")
		maps.Copy(m.Config, settings)
		if !sameBits(logitsOf(t, m.Save()), want) {
			t.Errorf("with %v the logits differ", settings)
		}
	}
}

func TestALayerThatSharesAnIndexIgnoresACopyOfItsTensors(t *testing.T) {
	m := variant.GGUF(t, "glm_moe_dsa")
	for name, x := range maps.Clone(m.Tensors) {
		if rest, ok := strings.CutPrefix(name, "blk.1.indexer."); ok {
			m.Tensors["blk.2.indexer."+rest] = x
		}
	}
	if !sameBits(logitsOf(t, m.Save()), logitsOf(t, ggufOf(t, "glm_moe_dsa"))) {
		t.Error("the logits differ")
	}
}

func TestGLM5sEarlierGGUFsGiveTheSameLogits(t *testing.T) {
	for family, names := range map[string][2]string{"glm_moe_dsa": {"glm-dsa", "glm-dsa"}, "glm5_next": {"glm5-next", "glm5next"}} {
		m := variant.GGUF(t, family)
		earlier := gguf.Metadata{}
		for key, v := range m.Metadata {
			if !strings.HasSuffix(key, "indexer.types") && !strings.HasSuffix(key, "select_tail") {
				earlier[strings.Replace(key, names[0], names[1], 1)] = v
			}
		}
		earlier["general.architecture"], m.Metadata = gguf.String(names[1]), earlier
		if !sameBits(logitsOf(t, m.Save()), logitsOf(t, ggufOf(t, family))) {
			t.Errorf("the logits of %s differ", family)
		}
	}
}

func TestGLM5FlashMayBeSavedAsTransformersHoldsIt(t *testing.T) {
	m := variant.Hub(t, "glm5_next")
	for _, layer := range []string{"0", "2"} {
		attention := "model.language_model.layers." + layer + ".self_attn."
		for _, name := range []string{"A_log", "dt_bias", "f_a_proj.weight", "f_b_proj.weight"} {
			m.Tensors[attention+"forget_gate."+name] = m.Take(attention + name)
		}
		var taps []float32
		for _, part := range []string{"q", "k", "v"} {
			taps = append(taps, m.Take(attention+part+"_conv1d.weight").Values()...)
		}
		m.Tensors[attention+"conv1d.weight"] = variant.Floats(taps, len(taps)/4, 1, 4)
	}
	if !sameBits(logitsOf(t, m.Save()), logitsOf(t, reference.Path(t, "models", "glm5_next", "hf"))) {
		t.Error("the logits differ")
	}
}

func TestAGLM5WithBadSettingsIsRefused(t *testing.T) {
	for _, c := range []struct {
		family, key string
		value       any
		phrase      string
	}{
		{"glm_moe_dsa", "indexer_types", []string{"full"}, "1 entries for 3 layers"},
		{"glm_moe_dsa", "indexer_types", []string{"shared", "full", "shared"}, "no layer before it"},
		{"glm_moe_dsa", "indexer_types", []string{"full", "half", "full"}, `"half"`},
		{"glm_moe_dsa", "indexer_types", []string{"full", "full", "full"}, "layers.2.self_attn.indexer"},
		{"glm_moe_dsa", "indexer_rope_interleave", false, "indexer_rope_interleave"},
		{"glm_moe_dsa", "index_head_dim", 8, "16 values cannot rotate"},
		{"glm5_next", "indexer_types", []string{"full", "shared", "full"}, "layer 1 shares"},
		{"glm5_next", "index_kpool", 3, "no multiple of the group size"},
		{"glm5_next", "index_kpool_always_select_tail", false, "select_tail"},
		{"glm5_next", "qk_rope_head_dim", 16, "qk_rope_head_dim"},
		{"glm5_next", "linear_attn_config", map[string]any{"gate_lower_bound": 1}, "linear_attn_config.gate_lower_bound"},
		{"glm5_next", "linear_attn_config", map[string]any{"head_dim": 512}, "heads of 512"},
	} {
		m := variant.Hub(t, c.family)
		config := m.Config
		if text, ok := config["text_config"].(map[string]any); ok {
			config = text
		}
		config[c.key] = c.value
		rt, ckpt := start(t, m.Save(), onCPU)
		_, err := llm.Load(rt, ckpt, llm.Options{})
		reference.Refused(t, err, c.phrase)
	}
}
