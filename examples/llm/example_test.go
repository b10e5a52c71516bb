package llm_test

import (
	"context"
	"fmt"
	"slices"

	"github.com/sluice/sluice/examples/llm"
	"github.com/sluice/sluice/moe/checkpoint"
	"github.com/sluice/sluice/ops"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// Greedy decoding, with a quarter of the experts resident.
func Example() {
	ckpt := must(checkpoint.Open("../internal/cli/gopher-moe.gguf"))
	defer ckpt.Close()
	rt := must(ops.NewRuntime(ops.ExpertShare(0.25)))
	defer rt.Close()
	model := must(llm.Load(rt, ckpt, llm.Options{}))
	seq := must(model.NewSequence())
	defer seq.Close()

	ids := []int{340, 1490, 50, 548, 541, 326, 513} // func BenchmarkSum(b *testing
	for range 3 {
		logits := must(seq.Append(context.Background(), ids))
		ids = []int{slices.Index(logits, slices.Max(logits))}
		fmt.Println(ids)
	}
	// Output:
	// [558]
	// [8]
	// [271]
}
