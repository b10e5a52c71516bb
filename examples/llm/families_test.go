package llm_test

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/examples/llm"
	"github.com/sluice/sluice/internal/format/gguf"
	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/internal/testing/variant"
	"github.com/sluice/sluice/moe/checkpoint"
	"github.com/sluice/sluice/ops"
)

func TestTheFamiliesThatOpenAreThoseWithAGraph(t *testing.T) {
	m := variant.Hub(t, "olmoe")
	m.Config["model_type"] = "unknown"
	_, err := checkpoint.Open(m.Save())
	reference.Refused(t, err, ", only ")
	_, offered, _ := strings.Cut(err.Error(), ", only ")
	// Kimi opens as DeepSeek-V3, and a training save has layers alone.
	want := append(llm.Families(), "kimi_k2", "kimi_k25", "sluice")
	if got := slices.Sorted(strings.SplitSeq(offered, ", ")); !slices.Equal(got, slices.Sorted(slices.Values(want))) {
		t.Errorf("package checkpoint opens %q, want %q", got, want)
	}
}

func TestOlderQwen3NextGGUFsKeepTheDeltaNetsInputsFused(t *testing.T) {
	m := variant.GGUF(t, "qwen3_next")
	m.Take("blk.0.attn_qkv.weight")
	m.Take("blk.0.attn_gate.weight")
	m.Tensors["blk.0.ssm_in.weight"] = variant.Hub(t, "qwen3_next").Take("model.layers.0.linear_attn.in_proj_qkvz.weight")
	if !sameBits(logitsOf(t, m.Save()), logitsOf(t, ggufOf(t, "qwen3_next"))) {
		t.Error("the logits differ")
	}
}

// olderDeepSeek returns the GGUF as it was written while llama.cpp still cached each head's keys and values.
func olderDeepSeek(t *testing.T) *variant.Model {
	m, hub := variant.GGUF(t, "deepseek_v3"), variant.Hub(t, "deepseek_v3")
	for i := range 2 {
		m.Take(fmt.Sprintf("blk.%d.attn_k_b.weight", i))
		m.Take(fmt.Sprintf("blk.%d.attn_v_b.weight", i))
		m.Tensors[fmt.Sprintf("blk.%d.attn_kv_b.weight", i)] = hub.Take(fmt.Sprintf("model.layers.%d.self_attn.kv_b_proj.weight", i))
	}
	for _, key := range []string{"deepseek2.attention.key_length", "deepseek2.attention.value_length"} {
		m.Metadata[key] = m.Metadata[key+"_mla"]
		delete(m.Metadata, key+"_mla")
	}
	m.Metadata["deepseek2.attention.head_count_kv"] = gguf.Uint(4)
	return m
}

func TestDeepSeeksGGUFsMayHoldTheHeadsMatricesJoinedApartOrBoth(t *testing.T) {
	joined, both := olderDeepSeek(t), variant.GGUF(t, "deepseek_v3")
	maps.Copy(both.Tensors, joined.Tensors)
	want := logitsOf(t, ggufOf(t, "deepseek_v3"))
	if !sameBits(logitsOf(t, joined.Save()), want) || !sameBits(logitsOf(t, both.Save()), want) {
		t.Error("the logits differ")
	}
}

func TestTheHeadsMatricesMayBeQuantised(t *testing.T) {
	m, rng := olderDeepSeek(t), rand.New(rand.NewPCG(1, 2))
	const name = "blk.1.attn_kv_b.weight"
	x := variant.Tensor{Type: quant.Q4_0, Shape: []int{256, 32}, Data: quant.Random(quant.Q4_0, 256*32, rng)}
	m.Tensors[name] = variant.Floats(x.Values(), x.Shape...)
	want := logitsOf(t, m.Save())
	m.Tensors[name] = x
	path := m.Save()
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		mustMatch(t, whole(t, load(t, path, ops.Device(dev)), prompt), want, 320, "deepseek_v3", dev.Info().Kind == device.CPU)
	})
}

func TestDeepSeeksYaRNIsTheSameInBothFormats(t *testing.T) {
	hub, file := variant.Hub(t, "deepseek_v3"), variant.GGUF(t, "deepseek_v3")
	hub.Config["rope_scaling"] = map[string]any{
		"type": "yarn", "factor": 40, "original_max_position_embeddings": 64, "mscale": 0.707, "mscale_all_dim": 0.707,
	}
	maps.Copy(file.Metadata, gguf.Metadata{
		"deepseek2.rope.scaling.type": gguf.String("yarn"), "deepseek2.rope.scaling.factor": gguf.Float(40),
		"deepseek2.rope.scaling.original_context_length": gguf.Uint(64), "deepseek2.rope.scaling.yarn_log_multiplier": gguf.Float(0.0707),
	})
	got := logitsOf(t, file.Save())
	mustMatch(t, got, logitsOf(t, hub.Save()), 320, "deepseek_v3", true)
	if diff := reference.Error(got, logitsOf(t, ggufOf(t, "deepseek_v3"))); diff < 1e-2 {
		t.Errorf("YaRN changes the logits by only %.3g", diff)
	}
}

func TestEachTokenAddsToTheCacheOnlyWhatItsFamilyKeeps(t *testing.T) {
	for family, values := range map[string]int{
		"deepseek_v3": 2 * (32 + 16),    // a latent vector and a rotary key, in both layers
		"gemma4":      2 * 32,           // one key and one value, in the layer without a window
		"qwen3_next":  2 * 32,           // likewise, in the layer that is no delta net
		"qwen4_exp":   2*32 + 16/4,      // and an index key for every four tokens
		"glm_moe_dsa": 3*(32+16) + 2*64, // and an index key in the two layers that have an index
		"glm5_next":   32 + 16/4,        // no rotary key, and only in the layer without delta attention
	} {
		m := variant.Hub(t, family)
		config := m.Config
		if text, ok := config["text_config"].(map[string]any); ok {
			config = text
		}
		config["max_position_embeddings"] = 1 << 20
		rt, ckpt := start(t, m.Save(), onCPU)
		short, long := must(llm.Describe(rt, ckpt, llm.Options{Context: 1 << 16})), must(llm.Describe(rt, ckpt, llm.Options{Context: 1 << 17}))
		if got := (long.KVBytes - short.KVBytes) >> 16; got != 4*values {
			t.Errorf("a token of %s takes %d bytes, want %d", family, got, 4*values)
		}
	}
}
