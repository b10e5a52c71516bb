package llm_test

import (
	"slices"
	"testing"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/examples/llm"
	"github.com/sluice/sluice/internal/format/gguf"
	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/internal/testing/variant"
	"github.com/sluice/sluice/ops"
)

// greedy reads ids, and returns the n likeliest tokens after them.
func greedy(t *testing.T, s *llm.Sequence, ids []int, n int) (text []int) {
	t.Helper()
	for range n {
		logits := next(t, s, ids...)
		ids = []int{slices.Index(logits, slices.Max(logits))}
		text = append(text, ids...)
	}
	return text
}

func TestCleanupAfterALongPromptReturnsMemoryAndLeavesTheTextAlone(t *testing.T) {
	if testing.Short() {
		t.Skip("reads 8,000 tokens")
	}
	gopher := variant.ReadGGUF(t, reference.Gopher(t))
	gopher.Metadata["qwen3moe.context_length"] = gguf.Uint(4096)
	path, code := gopher.Save(), reference.Expected(t, "gopher-moe").Ints("ids")
	long := slices.Repeat(code, 2000/len(code))

	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		converse := func(opts ...ops.Option) (text []int, moved int, stats ops.Stats) {
			rt, ckpt := start(t, path, append(opts, ops.Device(dev), ops.ExpertShare(0.25))...)
			m, err := llm.Load(rt, ckpt, llm.Options{})
			check(t, err)
			s := sequence(t, m)
			for _, prompt := range [][]int{code[:5], code, code, long} {
				text = append(text, greedy(t, s, prompt, 4)...)
			}
			moved, err = rt.Cleanup()
			check(t, err)
			stats = rt.Stats()
			return append(text, greedy(t, s, code[:5], 8)...), moved, stats
		}
		want, _, fixed := converse(ops.NoRelocation())
		got, moved, stats := converse()
		t.Logf("moved %d bytes; %d held, against %d without relocation", moved, stats.Heap.HeldBytes, fixed.Heap.HeldBytes)
		if shape := stats.Heap.Shape; moved == 0 || shape.OutdatedPages != shape.OutdatedGuarded || stats.DeviceBytes >= fixed.DeviceBytes {
			t.Errorf("cleanup moved %d bytes and left %+v, against %+v without relocation", moved, stats.Heap, fixed.Heap)
		}
		if !slices.Equal(got, want) {
			t.Errorf("the text is %v, and without relocation %v", got, want)
		}
	})
}
