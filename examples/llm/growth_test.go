package llm_test

import (
	"testing"

	"github.com/sluice/sluice/examples/llm"
	"github.com/sluice/sluice/internal/testing/variant"
)

func TestASequenceGrowsOnTheDeviceAsALongOneIsPlannedTo(t *testing.T) {
	const tokens, long = 256, 1 << 16  // long is past every window and chunk
	const rounding = tokens / 64 * 255 // of the pages, to the heap's alignment
	for _, family := range []string{
		"qwen3_next", "gemma4", "minimax_m2", "deepseek_v3", "qwen4_exp", "glm_moe_dsa", "glm5_next", "deepseek_v4",
	} {
		v := variant.Hub(t, family)
		config := v.Config
		if text, ok := config["text_config"].(map[string]any); ok {
			config = text
		}
		config["max_position_embeddings"] = 2 * long
		rt, ckpt := start(t, v.Save(), onCPU, resident)
		kv, s := must(llm.MeasureKV(rt, ckpt)), sequence(t, must(llm.Load(rt, ckpt, llm.Options{})))
		held := func() int {
			next(t, s, make([]int, tokens)...)
			return rt.Stats().Heap.LiveBytes
		}
		before := held()
		if got, want := held()-before, kv.Bytes(long+tokens)-kv.Bytes(long); got < want || got > want+rounding {
			t.Errorf("%d more tokens of %s take %d bytes, but are planned to take %d", tokens, family, got, want)
		}
	}
}
