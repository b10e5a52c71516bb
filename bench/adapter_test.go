package bench_test

import (
	"flag"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/sluice/sluice/examples/llm"
	"github.com/sluice/sluice/moe/checkpoint"
	"github.com/sluice/sluice/moe/lora"
	"github.com/sluice/sluice/moe/train"
	"github.com/sluice/sluice/ops"
)

var stepTokensFlag = flag.Int("step-tokens", 4096, "the tokens in a step of TrainAdapters")

// newAdapters returns adapters of rank 16 for the replay model. They change nothing yet, so it keeps to its
// trace, and cost what any others would.
func newAdapters(b *testing.B, targets string) lora.Adapters {
	path, err := replayModel()
	check(b, err)
	ckpt, err := checkpoint.Open(path)
	check(b, err)
	defer ckpt.Close()
	base, err := llm.AdapterBase(ckpt)
	check(b, err)
	chosen, err := base.Select(strings.Split(targets, "+")...)
	check(b, err)
	return lora.New(chosen, 16, 32, 0)
}

// BenchmarkDecodeAdapted decodes with and without an adapter on attention.
func BenchmarkDecodeAdapted(b *testing.B) {
	for _, budget := range []struct {
		name  string
		share float64
	}{{"budget=25", 0.25}, {"budget=100", 1}} {
		for _, with := range []string{"none", "attention"} {
			b.Run(budget.name+"/with="+with, func(b *testing.B) {
				var loading llm.Options
				if with != "none" {
					loading.Adapters = newAdapters(b, with)
				}
				t := decode(b, loading, nil, ops.ExpertShare(budget.share))
				t.report(b)
			})
		}
	}
}

// BenchmarkTrainAdapters takes steps of AdamW at 12.5%, on examples of 1,024 random ids that all count.
func BenchmarkTrainAdapters(b *testing.B) {
	for _, with := range []string{"attention", "attention+experts"} {
		b.Run("with="+with, func(b *testing.B) {
			store, err := train.NewAdapters(*trainDir, train.AdamW{Rate: 1e-5, ClipNorm: 1}, newAdapters(b, with))
			check(b, err)
			b.Cleanup(func() { check(b, store.Close()) })
			s := openReplayAs(b, llm.Options{Context: 1024, TrainTokens: *stepTokensFlag, Adapters: store.Adapters()}, ops.ExpertShare(0.125))
			trainer, err := s.model.NewTrainer()
			check(b, err)
			defer trainer.Close()
			rng := rand.New(rand.NewPCG(1, 0))
			step := func() {
				var examples []llm.Example
				for ids := range slices.Chunk(s.randomPrompt(rng, *stepTokensFlag), 1024) {
					examples = append(examples, llm.Example{IDs: ids})
				}
				_, err := trainer.Backward(b.Context(), examples, nil)
				check(b, err, store.Step())
			}
			step() // which compiles the backward pass, and first touches the working file
			before := s.rt.Stats().Cache
			for b.Loop() {
				step()
			}
			var t tally
			t.add(s, b.N**stepTokensFlag, before)
			t.report(b)
		})
	}
}
