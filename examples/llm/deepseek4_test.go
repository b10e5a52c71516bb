package llm_test

import (
	"encoding/binary"
	"slices"
	"testing"

	"github.com/sluice/sluice/examples/llm"
	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/internal/testing/variant"
)

func TestDeepSeek4KeepsOnlyItsGroupsOfALongContext(t *testing.T) {
	m := variant.Hub(t, "deepseek_v4")
	m.Config["max_position_embeddings"] = 1 << 20
	rt, ckpt := start(t, m.Save(), onCPU)
	short, long := must(llm.Describe(rt, ckpt, llm.Options{Context: 1 << 16})), must(llm.Describe(rt, ckpt, llm.Options{Context: 1 << 17}))
	// A page of 64 tokens has 16 rows and their index keys in one layer, and room for one row in another.
	if got, want := (long.KVBytes-short.KVBytes)>>10, 4*(16*(32+64)+32); got != want {
		t.Errorf("a page takes %d bytes, want %d", got, want)
	}
}

func TestDeepSeek4OpensAsTransformersSavesIt(t *testing.T) {
	m := variant.Hub(t, "deepseek_v4")
	want := logitsOf(t, m.Save())
	for own, saved := range map[string]string{
		"embed.weight": "model.embed_tokens.weight", "hc_head_fn": "model.hc_head.hc_fn",
		"layers.1.attn.kv_norm.weight": "model.layers.1.attn.norm.weight",
	} {
		m.Tensors[saved] = m.Take(own)
	}
	if !sameBits(logitsOf(t, m.Save()), want) {
		t.Error("the logits differ")
	}
}

func TestADeepSeek4WhosePartsDisagreeIsRefused(t *testing.T) {
	configured := func(key string, value any) string {
		m := variant.Hub(t, "deepseek_v4")
		m.Config[key] = value
		return m.Save()
	}
	routed := func(first, second uint64) string {
		const name = "layers.0.ffn.gate.tid2eid"
		m := variant.Hub(t, "deepseek_v4")
		table := m.Take(name)
		table.Data = slices.Clone(table.Data)
		binary.LittleEndian.PutUint64(table.Data[16:], first)
		binary.LittleEndian.PutUint64(table.Data[24:], second)
		m.Tensors[name] = table
		return m.Save()
	}
	for path, phrase := range map[string]string{
		routed(2, 6): "token 1 the experts [2 6]",
		routed(3, 3): "token 1 the experts [3 3]",
		configured("compress_ratios", []int{0, 4}):      "2 entries for 3 layers",
		configured("compress_ratios", []int{0, 0, 128}): "has no place",
		configured("compress_ratios", []int{0, 4, 64}):  "compressor.ape",
		configured("o_groups", 3):                       "3 equal groups",
		configured("qk_rope_head_dim", 48):              "48 values cannot rotate",
		configured("hc_mult", 17):                       "hc_mult",
	} {
		rt, ckpt := start(t, path, onCPU)
		_, err := llm.Load(rt, ckpt, llm.Options{})
		reference.Refused(t, err, phrase)
	}
}
