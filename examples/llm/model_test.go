package llm_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/examples/llm"
	"github.com/sluice/sluice/internal/format/gguf"
	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/internal/testing/variant"
	"github.com/sluice/sluice/ops"
)

var prompt = []int{5, 200, 17, 99, 3, 250, 41, 8, 120, 77, 31, 2}

func logitsOf(t *testing.T, path string) []float32 {
	return whole(t, load(t, path, onCPU, resident), prompt)
}

// mixedGopher gives gopher-moe random experts of width 640, whose types differ by layer and matrix.
// It returns that model, and the same one dequantised.
func mixedGopher(t *testing.T) (mixed, plain string) {
	m, rng := variant.ReadGGUF(t, reference.Gopher(t)), rand.New(rand.NewPCG(1, 2))
	const experts, hidden, width = 12, 256, 640
	m.Metadata["qwen3moe.expert_feed_forward_length"] = gguf.Uint(width)
	for i, types := range [][3]quant.Type{
		{quant.Q4_K, quant.Q6_K, quant.Q5_0}, {quant.Q2_K, quant.Q3_K, quant.Q8_0},
		{quant.Q5_K, quant.IQ4_XS, quant.IQ4_NL}, {quant.Q4_1, quant.F16, quant.MXFP4},
	} {
		for j, name := range []string{"gate", "up", "down"} {
			x := variant.Tensor{Type: types[j], Shape: []int{experts, width, hidden}, Data: quant.Random(types[j], experts*width*hidden, rng)}
			if name == "down" {
				x.Shape = []int{experts, hidden, width}
			}
			m.Tensors[fmt.Sprintf("blk.%d.ffn_%s_exps.weight", i, name)] = x
		}
	}
	mixed = m.Save()
	for name, x := range m.Tensors {
		m.Tensors[name] = variant.Floats(x.Values(), x.Shape...)
	}
	return mixed, m.Save()
}

func TestMixedTypesAndAnOddWidthMatchTheModelDequantised(t *testing.T) {
	if testing.Short() {
		t.Skip("writes a model of 100 MB")
	}
	mixed, plain := mixedGopher(t)
	want := logitsOf(t, plain)
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		m := load(t, mixed, ops.Device(dev), ops.Exact(), ops.ExpertShare(0.25))
		mustMatch(t, whole(t, m, prompt), want, m.Vocabulary(), "gopher-moe", dev.Info().Kind == device.CPU)
	})
}

func TestASplitGGUFAndFusedProjectionsGiveTheSameBits(t *testing.T) {
	for family, layer := range map[string]string{"glm4_moe": "blk.1.", "qwen3_5_moe": "blk.3."} {
		m := variant.GGUF(t, family)
		for _, suffix := range []string{".weight", ".bias"} {
			fused, ok := m.Tensors[layer+"attn_q"+suffix]
			if !ok {
				continue
			}
			fused = m.Take(layer + "attn_q" + suffix)
			for _, name := range []string{"attn_k", "attn_v"} {
				x := m.Take(layer + name + suffix)
				fused.Data, fused.Shape[0] = append(fused.Data, x.Data...), fused.Shape[0]+x.Shape[0]
			}
			m.Tensors[layer+"attn_qkv"+suffix] = fused
		}
		if !sameBits(logitsOf(t, m.SaveSplit(3)[2]), logitsOf(t, ggufOf(t, family))) {
			t.Errorf("%s: the logits differ", family)
		}
	}
}

func TestATiedHeadIsTheEmbedding(t *testing.T) {
	m := variant.Hub(t, "qwen3_moe")
	m.Tensors["lm_head.weight"] = m.Tensors["model.embed_tokens.weight"]
	want := logitsOf(t, m.Save())
	m.Take("lm_head.weight")
	m.Config["tie_word_embeddings"] = true
	if !sameBits(logitsOf(t, m.Save()), want) {
		t.Error("the logits differ")
	}
}

func TestASlidingWindowChangesOnlyThePositionsPastIt(t *testing.T) {
	m := variant.Hub(t, "mixtral")
	m.Config["sliding_window"] = 5
	got, full := logitsOf(t, m.Save()), logitsOf(t, reference.Path(t, "models", "mixtral", "hf"))
	for i := range prompt {
		if diff := reference.Error(got[i*320:][:320], full[i*320:][:320]); (diff <= 1e-5) != (i < 5) {
			t.Errorf("position %d differs by %.3g", i, diff)
		}
	}
}

func TestOLMoEClampsInBothFormats(t *testing.T) {
	hub, file := variant.Hub(t, "olmoe"), variant.GGUF(t, "olmoe")
	hub.Config["clip_qkv"], file.Metadata["olmoe.attention.clamp_kqv"] = 0.5, gguf.Float(0.5)
	got := logitsOf(t, hub.Save())
	mustMatch(t, got, logitsOf(t, file.Save()), 320, "olmoe", true)
	if diff := reference.Error(got, logitsOf(t, ggufOf(t, "olmoe"))); diff < 1e-2 {
		t.Errorf("clamping changes the logits by only %.3g", diff)
	}
}

// With its heads' norms, GLM differs from Qwen3 only in its settings and its routing.
func TestGLMNormalisesHeadsIfItHasTheWeights(t *testing.T) {
	m := variant.Hub(t, "qwen3_moe")
	want := logitsOf(t, m.Save())
	m.Config["model_type"], m.Config["use_qk_norm"], m.Config["partial_rotary_factor"] = "glm4_moe", true, 1
	m.Config["scoring_func"], m.Config["n_shared_experts"] = "softmax", 0
	if !sameBits(logitsOf(t, m.Save()), want) {
		t.Error("the logits differ")
	}
}

func TestAnyLayerMayBeDense(t *testing.T) {
	// Experts that are all alike, with weights that sum to one, are a dense layer.
	sparse, dense := variant.Hub(t, "qwen3_moe"), variant.Hub(t, "qwen3_moe")
	const prefix = "model.layers.1.mlp."
	for _, name := range []string{"gate_proj.weight", "up_proj.weight", "down_proj.weight"} {
		for expert := range 8 {
			own := fmt.Sprintf("%sexperts.%d.%s", prefix, expert, name)
			sparse.Tensors[own] = sparse.Tensors[prefix+"experts.0."+name]
			dense.Take(own)
		}
		dense.Tensors[prefix+name] = sparse.Tensors[prefix+"experts.0."+name]
	}
	dense.Take(prefix + "gate.weight")
	dense.Config["mlp_only_layers"], dense.Config["intermediate_size"] = []int{1}, 32
	mustMatch(t, logitsOf(t, dense.Save()), logitsOf(t, sparse.Save()), 320, "qwen3_moe", true)
}

func TestAModelThatCannotRunIsRefusedBeforeAnythingLoads(t *testing.T) {
	heads, headless, extra := variant.Hub(t, "qwen3_moe"), variant.Hub(t, "qwen3_moe"), variant.GGUF(t, "mixtral")
	heads.Config["num_key_value_heads"] = 1
	headless.Take("lm_head.weight")
	extra.Tensors["rope_freqs.weight"] = variant.Floats(make([]float32, 32), 32)
	for path, phrases := range map[string][]string{
		heads.Save():    {"model.layers.0.self_attn.k_proj.weight", "[128 64]", "[64 64]"},
		headless.Save(): {"lm_head.weight", "missing"},
		extra.Save():    {"rope_freqs.weight", "no place"},
	} {
		rt, ckpt := start(t, path, onCPU)
		_, err := llm.Load(rt, ckpt, llm.Options{})
		if reference.Refused(t, err, phrases...); rt.Stats().PeakDeviceBytes != 0 {
			t.Errorf("%d bytes were loaded before: %v", rt.Stats().PeakDeviceBytes, err)
		}
	}
}

func TestLoadingCanBeCancelled(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	rt, ckpt := start(t, ggufOf(t, "olmoe"), onCPU)
	if _, err := llm.LoadContext(ctx, rt, ckpt, llm.Options{}); !errors.Is(err, context.Canceled) {
		t.Errorf("the error is %v", err)
	}
}

func TestADescriptionCountsEveryDenseByteAndLoadsNone(t *testing.T) {
	rt, ckpt := start(t, ggufOf(t, "qwen3_5_moe"), onCPU, ops.ExpertShare(0.5))
	d, err := llm.Describe(rt, ckpt, llm.Options{Context: 1 << 20})
	check(t, err)
	dense, experts := 4*8, 0 // the rotary frequencies are not in the file
	for name, x := range variant.GGUF(t, "qwen3_5_moe").Tensors {
		if strings.Contains(name, "_exps") {
			experts += len(x.Data)
		} else {
			dense += len(x.Data)
		}
	}
	got := []int{d.DenseBytes, d.Plan.ExpertBytes, d.Context, rt.Stats().PeakDeviceBytes}
	if want := []int{dense, experts, 256, 0}; !slices.Equal(got, want) {
		t.Errorf("dense, expert, context and loaded sizes are %v, want %v", got, want)
	}
}
