package engine

import (
	"context"
	"iter"
	"math/rand/v2"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/examples/llm"
	"github.com/sluice/sluice/examples/llm/sample"
	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/moe/checkpoint"
	"github.com/sluice/sluice/ops"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// A rig says how to open an engine. Its models have no end token, so that replies have known lengths.
type rig struct {
	family   string // by default qwen3_moe
	opts     Options
	device   device.Device // by default the CPU
	runtime  []ops.Option
	likeAGPU bool                          // decoded rows are taken to have other bits than a prompt's
	tune     func(*scheduler)              // before it starts
	before   func(*scheduler, []llm.Entry) // each step, on the scheduler's goroutine
}

func (r rig) open(t *testing.T) *Engine {
	t.Helper()
	path := reference.Gopher(t)
	if r.family == "" {
		r.family = "qwen3_moe"
	}
	if r.family != "gopher-moe" {
		path = reference.Path(t, "models", r.family, "model.gguf")
	}
	ckpt := must(checkpoint.Open(path))
	where := ops.DeviceName("cpu")
	if r.device != nil {
		where = ops.Device(r.device)
	}
	rt := must(ops.NewRuntime(append([]ops.Option{where}, r.runtime...)...))
	files, s := must(Inspect(ckpt)), must(load(t.Context(), rt, ckpt, r.opts))
	files.ends, s.sameBits = nil, !r.likeAGPU
	s.stepper = func(ctx context.Context, entries []llm.Entry) {
		for i, e := range entries {
			j := s.stepped[i]
			if decoded := j.seq.Len()+len(e.IDs) > j.prompt; r.likeAGPU && (decoded == e.Prompt || decoded && len(e.IDs) > 1) {
				t.Errorf("after %d tokens of a prompt of %d, %d were read with Prompt %v", j.seq.Len(), j.prompt, len(e.IDs), e.Prompt)
			}
		}
		if held := s.held() + s.cache.bytes; held > s.memory || len(entries) > s.batch {
			t.Errorf("%d entries run with %d bytes of %d", len(entries), held, s.memory)
		}
		if r.before != nil {
			r.before(s, entries)
		}
		s.model.Step(ctx, entries)
	}
	if r.tune != nil {
		r.tune(s)
	}
	e := start(rt, files, s)
	e.owned = append(e.owned, ckpt, rt)
	t.Cleanup(func() { e.Close() })
	return e
}

func randomIDs(seed uint64, n int) []int {
	random, ids := rand.New(rand.NewPCG(seed, 0)), make([]int, n)
	for i := range ids {
		ids[i] = random.IntN(256)
	}
	return ids
}

func seeded(seed uint64, tokens int) Settings {
	return Settings{MaxTokens: tokens, Sampling: &sample.Config{Temperature: 1, TopK: 40, TopP: 1, Seed: seed}}
}

// A result is all the outputs of a reply.
type result struct {
	ids      []int
	logprobs []float64
	text     string
	Summary
	err error
}

func collect(reply iter.Seq2[Output, error]) (r result) {
	var text strings.Builder
	for out, err := range reply {
		if text.WriteString(out.Text); out.Token != nil {
			r.ids, r.logprobs = append(r.ids, out.Token.ID), append(r.logprobs, out.Token.Logprob)
		}
		if r.err = err; out.Summary != nil {
			r.Summary = *out.Summary
		}
	}
	r.text = text.String()
	return r
}

// alone generates a reply with no engine.
func alone(t *testing.T, e *Engine, prompt []int, s Settings) (r result) {
	seq, sampler := must(e.scheduler.model.NewSequence()), must(sample.New(*s.Sampling))
	defer seq.Close()
	sampler.Start(prompt)
	for next := prompt; len(prompt)+len(r.ids) < e.Context() && (s.MaxTokens == 0 || len(r.ids) < s.MaxTokens); {
		logits := must(seq.Append(t.Context(), next))
		next = []int{must(sampler.Next(logits))}
		logprob, _ := sample.Logprobs(logits, next[0], 0)
		r.ids, r.logprobs = append(r.ids, next[0]), append(r.logprobs, logprob)
	}
	return r
}

// same fails the test unless a reply is what it would be alone, down to the bits of any log-probabilities.
func same(t *testing.T, e *Engine, got result, prompt []int, s Settings) {
	t.Helper()
	want := alone(t, e, prompt, s)
	if got.err != nil || !slices.Equal(got.ids, want.ids) || s.Logprobs && !slices.Equal(got.logprobs, want.logprobs) {
		t.Errorf("got %v, %v; want %v, and the same log-probabilities", got.ids, got.err, want.ids)
	}
}

// ask generates a reply, and checks it with same.
func ask(t *testing.T, e *Engine, prompt []int, s Settings) result {
	t.Helper()
	got := collect(e.Generate(t.Context(), Prompt{IDs: prompt}, s))
	same(t, e, got, prompt, s)
	return got
}

// await returns the engine's figures once they are as wanted.
func await(e *Engine, wanted func(Stats) bool) Stats {
	for {
		if s := e.Stats(); wanted(s) {
			return s
		}
		runtime.Gosched()
	}
}

func idle(s Stats) bool { return s.Running+s.Waiting == 0 }

// together holds the first step back until n requests have come, and has every step wait for their callers.
func together(n int) func(*scheduler, []llm.Entry) {
	return func(s *scheduler, _ []llm.Entry) {
		s.pacer.decode = time.Hour
		for s.counts.Steps == 0 {
			s.mu.Lock()
			came := len(s.arrivals) + len(s.waiting) + len(s.running)
			s.mu.Unlock()
			if came >= n {
				return
			}
			runtime.Gosched()
		}
	}
}
