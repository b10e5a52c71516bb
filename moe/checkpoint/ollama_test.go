package checkpoint_test

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/sluice/sluice/internal/format/gguf"
	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/internal/testing/variant"
	"github.com/sluice/sluice/moe"
)

func TestOllamasQwen35IsTheSameModel(t *testing.T) {
	m := renamed(variant.GGUF(t, "qwen3_5_moe"), "ssm_dt.bias", "ssm_dt")
	maps.Copy(m.Metadata, gguf.Metadata{
		"qwen35moe.attention.head_count_kv": gguf.List([]int{0, 0, 0, 2}, gguf.Uint),
		"qwen35moe.feed_forward_length":     gguf.Uint(0),
		"qwen35moe.ssm.v_head_reordered":    gguf.Bool(true),
		"qwen35moe.rope.mrope_interleaved":  gguf.Bool(true),
		"qwen35moe.vision.block_count":      gguf.Uint(1),
	})
	for _, name := range []string{"v.blk.0.attn_q.weight", "mtp.layers.0.mlp.experts.0.up_proj.weight"} {
		m.Tensors[name] = variant.Floats([]float32{1}, 1)
	}
	sameLogits(t, m.Save(), "qwen3_5_moe/model.gguf")

	m.Metadata["qwen35moe.ssm.v_head_reordered"] = gguf.Bool(false)
	if decoder(t, m.Save()).DeltaNet.Tiled {
		t.Error("value heads that were not reordered are tiled")
	}
	m.Metadata["qwen35moe.attention.head_count_kv"] = gguf.List([]int{0, 1, 0, 2}, gguf.Uint)
	refused(t, m.Save(), "qwen35moe.attention.head_count_kv is 1 in one layer and 2 in another")
}

func TestOllamasQwen3SaysWhetherItNormalises(t *testing.T) {
	path := annotated(t, "qwen3_moe", gguf.Metadata{"qwen3moe.norm_top_k_prob": gguf.Bool(false)})
	if layer(t, open(t, path), 0).Router.Normalize {
		t.Error("it normalises")
	}
}

func TestOllamasGemmaIsTheSameModel(t *testing.T) {
	m := renamed(variant.GGUF(t, "gemma4"), "ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale")
	delete(m.Metadata, "gemma4.expert_feed_forward_length")
	for _, name := range []string{"v.blk.0.attn_q.weight", "a.blk.0.attn_q.weight", "mm.input_projection.weight"} {
		m.Tensors[name] = variant.Floats([]float32{1}, 1)
	}
	sameLogits(t, m.Save(), "gemma4/model.gguf")
}

func TestOllamasGLM47FlashHasItsHeadsSizesInOtherKeys(t *testing.T) {
	m := variant.GGUF(t, "deepseek_v3")
	for key, size := range map[string]int{"key_length": 48, "value_length": 32, "key_length_mla": 576, "value_length_mla": 512} {
		m.Metadata["deepseek2.attention."+key] = gguf.Uint(size)
	}
	renameArchitecture(m, "deepseek2", "glm4moelite")
	sameLogits(t, m.Save(), "deepseek_v3/model.gguf")
}

func renameArchitecture(m *variant.Model, from, to string) {
	for key, v := range maps.Clone(m.Metadata) {
		delete(m.Metadata, key)
		m.Metadata[strings.Replace(key, from, to, 1)] = v
	}
	m.Metadata["general.architecture"] = gguf.String(to)
}

// ollamaGPTOSS returns gpt-oss with Ollama's names and keys, and queries, keys and values in one matrix.
func ollamaGPTOSS(t *testing.T) *variant.Model {
	m := renamed(variant.GGUF(t, "gpt_oss"), "attn_output", "attn_out", "attn_sinks.weight", "attn_sinks", "post_attention_norm", "ffn_norm")
	for _, key := range []string{"expert_feed_forward_length", "rope.scaling.type", "rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow"} {
		delete(m.Metadata, "gpt-oss."+key)
	}
	renameArchitecture(m, "gpt-oss", "gptoss")
	for i := range 2 {
		for _, suffix := range []string{"weight", "bias"} {
			name := func(module string) string { return fmt.Sprintf("blk.%d.attn_%s.%s", i, module, suffix) }
			q, k, v := m.Take(name("q")), m.Take(name("k")), m.Take(name("v"))
			q.Shape[0], q.Data = q.Shape[0]+2*k.Shape[0], slices.Concat(q.Data, k.Data, v.Data)
			m.Tensors[name("qkv")] = q
		}
	}
	return m
}

// firstOllamaMatrix makes a tensor of Ollama's first MXFP4 from the hub's codes and exponents.
func firstOllamaMatrix(codes, exponents variant.Tensor) variant.Tensor {
	x := variant.Tensor{Type: gguf.OllamaMXFP4, Shape: []int{codes.Shape[0], codes.Shape[1], codes.Shape[2] * 32}}
	for i, exponent := range exponents.Data {
		x.Data = append(append(x.Data, exponent), codes.Data[16*i:][:16]...)
	}
	return x
}

func TestEachOfOllamasLayoutsOfGPTOSSIsTheSameModel(t *testing.T) {
	const same = "gpt_oss/model.gguf"
	m, hub := ollamaGPTOSS(t), variant.Hub(t, "gpt_oss")
	sameLogits(t, m.Save(), same)

	for i := range 2 {
		ours, theirs := fmt.Sprintf("blk.%d.ffn_", i), fmt.Sprintf("model.layers.%d.mlp.experts.", i)
		fused := join(2, m.Take(ours+"gate_exps.weight"), m.Take(ours+"up_exps.weight"))
		fused.Shape = []int{8, 64, 64} // each row of gate, and then that of up
		m.Tensors[ours+"gate_up_exps.weight"] = fused
		m.Take(ours + "gate_exps.bias")
		m.Take(ours + "up_exps.bias")
		m.Tensors[ours+"gate_up_exps.bias"] = hub.Take(theirs + "gate_up_proj_bias")
		m.Tensors[ours+"down_exps.bias"] = hub.Take(theirs + "down_proj_bias")
	}
	sameLogits(t, m.Save(), same)

	for i := range 2 {
		for _, projection := range []string{"gate_up", "down"} {
			theirs := fmt.Sprintf("model.layers.%d.mlp.experts.%s_proj", i, projection)
			m.Tensors[fmt.Sprintf("blk.%d.ffn_%s_exps.weight", i, projection)] = firstOllamaMatrix(hub.Take(theirs+"_blocks"), hub.Take(theirs+"_scales"))
		}
	}
	path := m.Save()
	sameLogits(t, path, same)
	rewrite(t, path, func(file []byte) []byte { return file[:len(file)/2] })
	refused(t, path, "cut short")

	m.Tensors["blk.0.attn_out.weight"] = variant.Tensor{Type: gguf.OllamaMXFP4, Shape: []int{64, 256}, Data: make([]byte, 64*8*17)}
	refused(t, m.Save(), "blk.0.attn_out.weight", "type 4")
}

func TestAnyRangeOfInterleavedRowsIsRead(t *testing.T) {
	const hidden, width = 64, 4096 // several bands
	m, rng := ollamaGPTOSS(t), rand.New(rand.NewPCG(1, 2))
	values := make([]float32, 2*width*hidden)
	for i := range values {
		values[i] = float32(i)
	}
	m.Tensors = map[string]variant.Tensor{
		"blk.0.ffn_gate_inp.weight":     variant.Floats(values[:hidden], 1, hidden),
		"blk.0.ffn_gate_up_exps.weight": variant.Floats(values, 1, 2*width, hidden),
		"blk.0.ffn_gate_up_exps.bias":   variant.Floats(values[:2*width], 1, 2*width),
		"blk.0.ffn_down_exps.weight":    variant.Floats(values[:width*hidden], 1, hidden, width),
		"blk.0.ffn_down_exps.bias":      variant.Floats(values[:hidden], 1, hidden),
	}
	for key, n := range map[string]int{"block_count": 1, "expert_count": 1, "expert_used_count": 1, "feed_forward_length": width} {
		m.Metadata["gptoss."+key] = gguf.Uint(n)
	}
	source := layer(t, open(t, m.Save()), 0).Source
	for range 20 {
		first := rng.IntN(width * hidden)
		got := variant.Tensor{Type: quant.F32, Shape: []int{rng.IntN(width*hidden - first)}}
		got.Data = make([]byte, 4*got.Shape[0])
		check(t, source.ReadExpert(0, moe.Up, 4*first, got.Data))
		for i, x := range got.Values() {
			if row, col := (first+i)/hidden, (first+i)%hidden; x != float32((2*row+1)*hidden+col) {
				t.Fatalf("row %d of up has value %v of the fused matrix in column %d", row, x, col)
			}
		}
	}
}

func TestAModelOpensFromOllamasStore(t *testing.T) {
	store, digest := t.TempDir(), strings.Repeat("ab", 32)
	blob, manifest := filepath.Join(store, "blobs", "sha256-"+digest), filepath.Join(store, "manifests", "host", "library", "olmoe", "7b")
	put(t, blob, contents(t, reference.Path(t, "models", "olmoe", "model.gguf")))
	listing := func(kind, digest string) []byte {
		const layer = `{"mediaType": "application/vnd.ollama.image.%s", "digest": "sha256:%s"}`
		return fmt.Appendf(nil, `{"layers": [`+layer+`,`+layer+`]}`, kind, "0", "model", digest)
	}
	put(t, manifest, listing("template", digest))
	for _, path := range []string{blob, manifest, filepath.Dir(manifest), store} {
		sameLayers(t, path, "olmoe")
	}
	if c := open(t, manifest); c.Path() != blob || !slices.Equal(c.Files(), []string{blob, manifest}) {
		t.Errorf("the model is said to be in %s, and to read %q", c.Path(), c.Files())
	}

	put(t, manifest+"-tuned", listing("adapter", digest))
	refused(t, manifest+"-tuned", "adapter")
	refused(t, store, "2 models", filepath.Join("olmoe", "7b-tuned"))
	put(t, manifest, listing("template", "/../../elsewhere"))
	refused(t, manifest, "names no GGUF")
}
