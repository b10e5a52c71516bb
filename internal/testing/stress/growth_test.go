package stress

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/device/host"
	"github.com/sluice/sluice/examples/llm"
	"github.com/sluice/sluice/internal/format/gguf"
	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/testing/needs"
	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/internal/testing/variant"
	"github.com/sluice/sluice/moe/checkpoint"
	"github.com/sluice/sluice/ops"
)

// A job is a Qwen3-MoE of random weights, and the length of a prompt for it. The model is narrow, so
// that bookkeeping is a large part of what it costs.
type job struct{ layers, experts, topK, hidden, prompt int }

const vocabulary = 320

func (j job) save(t testing.TB) string {
	const width, head = 32, 32
	m, rng := variant.GGUF(t, "qwen3_moe"), rand.New(rand.NewPCG(1, 0))
	for key, n := range map[string]int{
		"block_count": j.layers, "expert_count": j.experts, "expert_used_count": j.topK, "embedding_length": j.hidden,
		"context_length": 1 << 16, "expert_feed_forward_length": width,
		"attention.head_count": 1, "attention.head_count_kv": 1, "attention.key_length": head, "attention.value_length": head,
	} {
		m.Metadata["qwen3moe."+key] = gguf.Uint(n)
	}
	clear(m.Tensors)
	add := func(name string, shape ...int) {
		x := variant.Floats(slices.Repeat([]float32{1}, shape[0]), shape...)
		if len(shape) > 1 {
			x.Type = quant.Q8_0
			x.Data = quant.Random(x.Type, elements(shape), rng)
		}
		m.Tensors[name+".weight"] = x
	}
	add("token_embd", vocabulary, j.hidden)
	add("output_norm", j.hidden)
	add("output", vocabulary, j.hidden)
	for i := range j.layers {
		add := func(name string, shape ...int) { add(fmt.Sprint("blk.", i, ".", name), shape...) }
		for _, name := range []string{"attn_q", "attn_k", "attn_v"} {
			add(name, head, j.hidden)
		}
		add("attn_norm", j.hidden)
		add("attn_q_norm", head)
		add("attn_k_norm", head)
		add("attn_output", j.hidden, head)
		add("ffn_norm", j.hidden)
		add("ffn_gate_inp", j.experts, j.hidden)
		add("ffn_gate_exps", j.experts, width, j.hidden)
		add("ffn_up_exps", j.experts, width, j.hidden)
		add("ffn_down_exps", j.experts, j.hidden, width)
	}
	return m.Save()
}

func elements(shape []int) int {
	n := 1
	for _, size := range shape {
		n *= size
	}
	return n
}

func randomIDs(seed uint64, n int) []int {
	rng, ids := rand.New(rand.NewPCG(seed, 0)), make([]int, n)
	for i := range ids {
		ids[i] = rng.IntN(vocabulary)
	}
	return ids
}

// do does the job with a quarter of the experts resident, and has measure run each of its phases.
func (j job) do(t testing.TB, path string, dev device.Device, measure func(phase string, run func())) (stats ops.Stats) {
	var s Scenario
	measure("load", func() {
		s.ckpt, s.rt = must(checkpoint.Open(path)), must(ops.NewRuntime(ops.Device(dev), ops.ExpertShare(0.25)))
		s.model = must(llm.Load(s.rt, s.ckpt, llm.Options{}))
	})
	measure("compile", func() { s.sequence = must(s.model.NewSequence()) })
	measure("prefill", func() { must(s.sequence.Append(t.Context(), randomIDs(1, j.prompt))) })
	measure("decode", func() {
		for _, id := range randomIDs(2, 16) {
			must(s.sequence.Append(t.Context(), []int{id}))
		}
	})
	stats = s.rt.Stats()
	measure("close", func() { check(t, s.Close()) })
	return stats
}

// A growth is a job, and the same with ten times as much of one thing.
type growth struct {
	name         string
	small, large job
}

func growths(base job) []growth {
	experts, layers, prompt := base, base, base
	experts.experts *= 10
	layers.layers *= 10
	prompt.prompt *= 10
	return []growth{{"experts", base, experts}, {"layers", base, layers}, {"prompt", base, prompt}}
}

// Counts stand in for time here, which BenchmarkGrowth measures.
func TestTenTimesTheJobCostsAtMostTenTimesAsMuch(t *testing.T) {
	needs.SteadyPools(t)
	costs := func(j job) map[string]int {
		path, costs := j.save(t), map[string]int{}
		j.do(t, path, devicetest.Watch(t, host.New()), func(phase string, run func()) { costs["Go bytes to "+phase] = reference.Allocated(run) })
		dev := devicetest.Watch(t, devicetest.Discrete(host.New())) // whose own bookkeeping is quadratic
		stats := j.do(t, path, dev, func(phase string, run func()) {
			before := dev.Calls()
			run()
			costs["device calls to "+phase] = dev.Calls() - before
		})
		costs["device bytes beside the arena"], costs["pinned bytes"] = stats.PeakDeviceBytes-stats.ArenaBytes, stats.PinnedBytes
		return costs
	}
	// What does not need to grow at all may at most double.
	flat := map[string][]string{
		"experts": {"Go bytes to compile", "Go bytes to decode", "device calls to decode", "device bytes beside the arena"},
		"prompt":  {"Go bytes to decode", "device calls to decode", "device calls to prefill"},
	}
	for _, g := range growths(job{layers: 4, experts: 32, topK: 4, hidden: 64, prompt: 128}) {
		small, large := costs(g.small), costs(g.large)
		for what, n := range small {
			limit := 12 // rounding and chance take the rest
			if slices.Contains(flat[g.name], what) {
				limit = 2
			}
			t.Logf("%s: %s go from %d to %d", g.name, what, n, large[what])
			if large[what] > limit*max(n, 10) {
				t.Errorf("%s: %s grow more than %d times", g.name, what, limit)
			}
		}
	}
}

// BenchmarkGrowth reports the time of each phase of a job, and its memory, at two sizes.
func BenchmarkGrowth(b *testing.B) {
	base := job{layers: 10, experts: 128, topK: 8, hidden: 64, prompt: 400}
	jobs := map[string]job{"base": base}
	for _, g := range growths(base) {
		jobs["10x-"+g.name] = g.large
	}
	for _, name := range slices.Sorted(maps.Keys(jobs)) {
		b.Run(name, func(b *testing.B) {
			path, dev, took := jobs[name].save(b), devicetest.Watch(b, host.New()), map[string]time.Duration{}
			var stats ops.Stats
			b.ReportAllocs()
			for b.Loop() {
				stats = jobs[name].do(b, path, dev, func(phase string, run func()) {
					start := time.Now()
					run()
					took[phase] += time.Since(start)
				})
			}
			for phase, d := range took {
				b.ReportMetric(1e3*d.Seconds()/float64(b.N), phase+"-ms")
			}
			b.ReportMetric(float64(stats.PeakDeviceBytes-stats.ArenaBytes)/1e6, "device-MB")
		})
	}
}
