package replay

import (
	"cmp"
	"fmt"
	"io"
	"os"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/format/gguf"
	"github.com/sluice/sluice/internal/format/quant"
)

// A Shape is the sizes that a trace leaves open. A model replays at most Hidden tokens.
type Shape struct {
	Hidden, Width, Vocabulary int
	Heads, KVHeads, HeadDim   int
}

var (
	// Full is the shape of Qwen3-30B-A3B.
	Full = Shape{Hidden: 2048, Width: 768, Vocabulary: 151936, Heads: 32, KVHeads: 4, HeadDim: 128}
	// Small is quick on any CPU.
	Small = Shape{Hidden: 512, Width: 768, Vocabulary: 4096, Heads: 4, KVHeads: 2, HeadDim: 64}
)

const (
	blockValues = 256 // of Q4_K and Q6_K
	maxWidth    = 1 << 15
)

// Create writes a model that replays a trace to a new file. It leaves none behind if it fails.
func Create(path string, trace io.Reader, s Shape) error {
	if s.Width < blockValues || s.Width > maxWidth || s.Width%blockValues != 0 {
		return errors.Errorf("an expert's width is a multiple of %d up to %d, not %d", blockValues, maxWidth, s.Width)
	}
	routing, err := ReadRouting(trace, s.Hidden)
	if err != nil {
		return err
	}
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644)
	if err != nil {
		return err
	}
	if err = cmp.Or(newModel(routing, s).write(f), f.Sync(), f.Close()); err != nil {
		_ = os.Remove(path) // the first error says more
	}
	return err
}

// A model is the tensors of a file, each with the function that writes it.
type model struct {
	Routing
	Shape
	noise    noise
	tensors  []gguf.Tensor
	contents map[string]content
}

type content func(w io.Writer, t gguf.Tensor) error

func newModel(r Routing, s Shape) *model {
	m := &model{Routing: r, Shape: s, noise: newNoise(), contents: map[string]content{}}
	m.add("token_embd", quant.Q4_K, m.embedding, m.Vocabulary, m.Hidden)
	m.add("output_norm", quant.F32, ones, m.Hidden)
	m.add("output", quant.Q6_K, m.head, m.Vocabulary, m.Hidden)
	for layer := range m.Layers {
		m.addLayer(layer)
	}
	return m
}

func (m *model) add(name string, t quant.Type, c content, shape ...int) {
	m.tensors = append(m.tensors, gguf.Tensor{Name: name + ".weight", Type: t, Shape: shape})
	m.contents[name+".weight"] = c
}

func (m *model) addLayer(layer int) {
	block, random, sensitive := fmt.Sprintf("blk.%d.", layer), m.noise.tensor, m.sensitiveType(layer)
	queries, keys := m.Heads*m.HeadDim, m.KVHeads*m.HeadDim
	m.add(block+"attn_norm", quant.F32, ones, m.Hidden)
	m.add(block+"attn_q", quant.Q4_K, random, queries, m.Hidden)
	m.add(block+"attn_k", quant.Q4_K, random, keys, m.Hidden)
	m.add(block+"attn_v", sensitive, random, keys, m.Hidden)
	m.add(block+"attn_q_norm", quant.F32, ones, m.HeadDim)
	m.add(block+"attn_k_norm", quant.F32, ones, m.HeadDim)
	m.add(block+"attn_output", quant.Q4_K, random, m.Hidden, queries)
	m.add(block+"ffn_norm", quant.F32, ones, m.Hidden)
	m.add(block+"ffn_gate_inp", quant.F32, m.router(layer), m.Experts, m.Hidden)
	m.add(block+"ffn_gate_exps", quant.Q4_K, random, m.Experts, m.Width, m.Hidden)
	m.add(block+"ffn_up_exps", quant.Q4_K, random, m.Experts, m.Width, m.Hidden)
	m.add(block+"ffn_down_exps", sensitive, random, m.Experts, m.Hidden, m.Width)
}

// sensitiveType follows the mix Q4_K_M, which spends more bits on two matrices in the first and
// last eighth of the layers, and in every third between.
func (m *model) sensitiveType(layer int) quant.Type {
	if first := m.Layers / 8; layer < first || layer >= 7*m.Layers/8 || (layer-first)%3 == 2 {
		return quant.Q6_K
	}
	return quant.Q4_K
}

func (m *model) write(w io.Writer) error {
	const family = "qwen3moe"
	metadata := gguf.Metadata{
		"general.architecture": gguf.String(family),
		"general.name":         gguf.String("replay of " + m.Model),
		"tokenizer.ggml.model": gguf.String("none"),

		family + ".attention.layer_norm_rms_epsilon": gguf.Float(1e-6),
		family + ".rope.freq_base":                   gguf.Float(1e6),
	}
	for key, n := range map[string]int{
		"block_count": m.Layers, "context_length": 40960, "vocab_size": m.Vocabulary,
		"embedding_length": m.Hidden, "feed_forward_length": m.TopK * m.Width,
		"expert_count": m.Experts, "expert_used_count": m.TopK, "expert_feed_forward_length": m.Width,
		"attention.head_count": m.Heads, "attention.head_count_kv": m.KVHeads,
		"attention.key_length": m.HeadDim, "attention.value_length": m.HeadDim,
	} {
		metadata[family+"."+key] = gguf.Uint(n)
	}
	return gguf.Write(w, &gguf.Header{Metadata: metadata, Tensors: m.tensors}, func(t gguf.Tensor, w io.Writer) error {
		return m.contents[t.Name](w, t)
	})
}
