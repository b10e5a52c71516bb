package checkpoint

import (
	"math"

	"github.com/sluice/sluice/internal/kernel"
)

// Latent holds the settings of latent attention, in which a token keeps one latent vector that every
// head's key and value are products of. The [Attention] beside it describes the rest of the keys, which
// rotates and which all heads share.
type Latent struct {
	Rank             int // the width of the latent vector
	QueryRank        int // of the vector that queries are made from; zero if they come straight from the input
	KeyDim, ValueDim int // of what each head makes of the latent vector
	NormEps          float32
}

var latentAttentionNames = renaming{
	"self_attn.q_a_proj.": "attn_q_a.", "self_attn.q_a_layernorm.": "attn_q_a_norm.", "self_attn.q_b_proj.": "attn_q_b.",
	"self_attn.kv_a_proj_with_mqa.": "attn_kv_a_mqa.", "self_attn.kv_a_layernorm.": "attn_kv_a_norm.",
	"self_attn.kv_b_proj.": "attn_kv_b.",
}

var (
	rotaryLength = key{"qk_rope_head_dim", "rope.dimension_count"}
	queryRank    = key{"q_lora_rank", "attention.q_lora_rank"}
)

func latentAttention(s *settings, t *table, d *Decoder) {
	a, l := latentHeads(s, t, headSize(s, s.size(rotaryLength), kernel.MaxLatentKey))
	if !t.has("blk.0.attn_q.weight") {
		l.QueryRank = s.size(queryRank)
	}

	style := ropeStyle{latent: true}
	a.Rope = style.read(s, a.HeadDim)
	a.Rope.Interleaved = s.flag(key{hub: "rope_interleave"}, true)
	gain := style.logitGain(s)
	a.Scale = float32(gain * gain / math.Sqrt(float64(l.KeyDim+a.HeadDim)))
	d.Attention, d.Latent = a, l
}

// latentHeads reads the sizes of heads whose keys have so many values that rotate.
func latentHeads(s *settings, t *table, rotary int) (Attention, Latent) {
	keyLength, valueLength := key{"qk_nope_head_dim", "attention.key_length_mla"}, key{"v_head_dim", "attention.value_length_mla"}
	// A GGUF from before llama.cpp cached the latent vector lacks those keys, and Ollama gives them the cache's sizes.
	if !s.has(keyLength) && t.has("blk.0.attn_kv_b.weight") || s.arch == ollamaGLM4Lite {
		keyLength.gguf, valueLength.gguf = "attention.key_length", "attention.value_length"
	}
	a := Attention{Heads: s.size(headCount), KVHeads: 1, HeadDim: rotary, Windows: make([]int, s.layers())}
	l := Latent{
		Rank:   headSize(s, s.size(key{"kv_lora_rank", "attention.kv_lora_rank"}), kernel.MaxHeadDim),
		KeyDim: s.size(keyLength), ValueDim: s.size(valueLength),
		NormEps: 1e-6, // in transformers and in DeepSeek's code, whatever the model's other norms have
	}
	if s.isGGUF() {
		l.KeyDim -= a.HeadDim
	}
	l.KeyDim = headSize(s, l.KeyDim, kernel.MaxHeadDim)
	return a, l
}
