package llm_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/examples/llm"
	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/ops"
)

// A script is a prompt and the tokens that are decoded after it, with the logits after each that it gets
// alone. Those of the prompt's tokens come from reading it whole.
type script struct {
	ids    []int
	prompt int
	logits [][]float32
}

func newScript(t *testing.T, m *llm.Model, rng *rand.Rand, longest int) *script {
	s := &script{prompt: 1 + rng.IntN(min(longest, m.Context()-12))}
	for range s.prompt + 1 + rng.IntN(12) {
		s.ids = append(s.ids, rng.IntN(m.Vocabulary()))
	}
	seq := sequence(t, m)
	prompt := []llm.Entry{{Sequence: seq, IDs: s.ids[:s.prompt], Prompt: true}}
	prompt[0].AllLogits(func(rows []float32) error {
		s.logits = slices.AppendSeq(s.logits, slices.Chunk(slices.Clone(rows), m.Vocabulary()))
		return nil
	})
	m.Step(t.Context(), prompt)
	check(t, prompt[0].Err)
	for _, id := range s.ids[s.prompt:] {
		s.logits = append(s.logits, next(t, seq, id))
	}
	return s
}

// A reader is a sequence somewhere in a script.
type reader struct {
	*script
	*llm.Sequence
}

func (r reader) at() int { return len(r.IDs()) }

// entry returns what the reader reads next: a piece of its prompt, or one token.
func (r reader) entry(rng *rand.Rand) llm.Entry {
	e, n := llm.Entry{Sequence: r.Sequence, Prompt: r.at() < r.prompt, Best: rng.IntN(2) * (1 + rng.IntN(9))}, 1
	if e.Prompt && rng.IntN(4) > 0 {
		n += rng.IntN(r.prompt - r.at())
	}
	e.IDs = r.ids[r.at():][:n]
	return e
}

func (r reader) check(t *testing.T, e llm.Entry) {
	t.Helper()
	check(t, e.Err)
	got, want := e.Logits, r.logits[r.at()-1]
	if e.Best > 0 {
		for _, c := range e.Candidates {
			if got = append(got, c.Value); want[c.Index] != c.Value {
				t.Fatalf("candidate %v has the logit %v", c, want[c.Index])
			}
		}
		want = slices.Sorted(slices.Values(want))[len(want)-e.Best:]
		slices.Reverse(want)
	}
	if !sameBits(got, want) {
		t.Fatalf("reading %d tokens up to %d, with a prompt of %d, gave other bits than alone", len(e.IDs), r.at(), r.prompt)
	}
}

// shuffle steps readers in random company, while they join, fork, rewind and leave.
func shuffle(t *testing.T, m *llm.Model, scripts []*script, rng *rand.Rand, steps int) {
	var readers []reader
	for range steps {
		readers = slices.DeleteFunc(readers, func(r reader) bool { return r.at() == len(r.ids) && r.Close() == nil })
		for len(readers) < 5 {
			readers = append(readers, reader{scripts[rng.IntN(len(scripts))], sequence(t, m)})
		}
		switch r := readers[rng.IntN(len(readers))]; rng.IntN(8) {
		case 0:
			fork, err := r.Fork()
			check(t, err)
			t.Cleanup(func() { check(t, fork.Close()) })
			readers = append(readers, reader{r.script, fork})
		case 1:
			_, err := r.Rewind(rng.IntN(r.at() + 1))
			check(t, err)
		case 2:
			check(t, r.Snapshot())
		}
		rng.Shuffle(len(readers), func(i, j int) { readers[i], readers[j] = readers[j], readers[i] })
		var company []reader
		var entries []llm.Entry
		onlyDecoding := rng.IntN(2) == 0 // which is what a plan is for
		for _, r := range readers[rng.IntN(len(readers)):] {
			if !onlyDecoding || r.at() >= r.prompt {
				company, entries = append(company, r), append(entries, r.entry(rng))
			}
		}
		m.Step(t.Context(), entries)
		for i, r := range company {
			r.check(t, entries[i])
		}
	}
}

func TestASequenceGetsTheSameBitsInAnyBatchHoweverItIsCut(t *testing.T) {
	paths := map[string]string{"gopher": reference.Gopher(t)}
	for _, family := range reference.Families {
		paths[family] = ggufOf(t, family)
	}
	budgets := [][]ops.Option{
		{resident}, {oneSlot}, {ops.ExpertShare(0.6), ops.ShareMisses()}, {ops.ExpertShare(0.6), ops.NoShareMisses()},
		{ops.ExpertShare(0.4), ops.HostMemory(0)},
	}
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		for name, path := range paths {
			t.Run(name, func(t *testing.T) {
				rng := rand.New(rand.NewPCG(1, uint64(len(t.Name()))))
				alone := load(t, path, ops.Device(dev), resident)
				var scripts []*script
				for _, longest := range []int{3, 20, 70, 300} {
					scripts = append(scripts, newScript(t, alone, rng, longest))
				}
				tried := budgets
				if dev.Info().Kind == device.CPU { // time is short, and the families go round them
					tried = budgets[rng.IntN(len(budgets)):][:1]
				}
				for i, budget := range tried {
					t.Run(fmt.Sprint(i), func(t *testing.T) {
						shuffle(t, load(t, path, append(budget, ops.Device(dev))...), scripts, rng, 50)
					})
				}
			})
		}
	})
}

func TestOnTheCPUAPromptAndDecodingGiveTheSameBits(t *testing.T) {
	paths := []string{reference.Gopher(t)}
	for _, family := range []string{"gpt_oss", "qwen3_5_moe", "gemma4", "deepseek_v3", "deepseek_v4", "glm_moe_dsa", "glm5_next"} {
		paths = append(paths, ggufOf(t, family))
	}
	for _, path := range paths {
		m := load(t, path, onCPU)
		ids := rand.New(rand.NewPCG(1, 2)).Perm(70)
		if !sameBits(stepwise(t, sequence(t, m), ids), whole(t, m, ids)) {
			t.Errorf("they differ for %s", path)
		}
	}
}

func TestAnEntryFailsAlone(t *testing.T) {
	rt, ckpt := start(t, reference.Gopher(t), onCPU, resident)
	_, err := llm.Load(rt, ckpt, llm.Options{})
	check(t, err)
	m := load(t, reference.Gopher(t), onCPU, resident, ops.MemoryLimit(rt.Stats().Heap.HeldBytes+3<<20))
	want := next(t, sequence(t, m), 7)

	good, closed := sequence(t, m), sequence(t, m)
	check(t, closed.Close())
	entries := []llm.Entry{
		{Sequence: sequence(t, m), IDs: make([]int, m.Context())},
		{Sequence: sequence(t, m), IDs: []int{-1}},
		{Sequence: closed, IDs: []int{7}},
		{Sequence: sequence(t, m), IDs: []int{7}, Best: ops.MaxTopK + 1},
		{Sequence: good, IDs: []int{7}},
		{Sequence: good, IDs: []int{7}},
		{IDs: []int{7}},
	}
	m.Step(t.Context(), entries)
	for i, cause := range []string{"memory", "outside the vocabulary", "closed", "the most is", "", "earlier entry", "nil"} {
		if cause != "" {
			reference.Refused(t, entries[i].Err, cause)
		} else if check(t, entries[i].Err); !sameBits(entries[i].Logits, want) {
			t.Error("the others' failures changed the good entry's bits")
		}
	}
	if n := len(entries[0].Sequence.IDs()); n > 0 {
		t.Errorf("a failed entry left %d tokens", n)
	}
}

func TestACancelledStepLeavesEverySequenceAsItWas(t *testing.T) {
	m := load(t, ggufOf(t, "qwen3_5_moe"), onCPU)
	a, b := sequence(t, m), sequence(t, m)
	next(t, a, 1, 2, 3)
	twin, err := a.Fork()
	check(t, err)
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	entries := []llm.Entry{{Sequence: a, IDs: []int{4}}, {Sequence: b, IDs: []int{5, 6}}}
	m.Step(ctx, entries)
	if !errors.Is(entries[0].Err, context.Canceled) || !errors.Is(entries[1].Err, context.Canceled) || len(b.IDs()) > 0 {
		t.Errorf("got %v and %v", entries[0].Err, entries[1].Err)
	}
	if !sameBits(next(t, a, 4), next(t, twin, 4)) {
		t.Error("the cancelled step left a trace")
	}
}

func TestASteadyStepAllocatesNextToNothing(t *testing.T) {
	rt, ckpt := start(t, reference.Gopher(t), resident)
	m, err := llm.Load(rt, ckpt, llm.Options{})
	check(t, err)
	entries := make([]llm.Entry, 4)
	for i := range entries {
		entries[i] = llm.Entry{Sequence: sequence(t, m), IDs: []int{i}, Best: 1}
	}
	ctx := t.Context()
	m.Step(ctx, entries)
	before := rt.Stats()
	allocs := testing.AllocsPerRun(50, func() { m.Step(ctx, entries) })
	check(t, entries[0].Err)
	if after := rt.Stats(); allocs > 16 || after.Heap.Allocs > before.Heap.Allocs || after.DeviceBytes > before.DeviceBytes {
		t.Errorf("a step makes %v allocations in Go, and the heap went from %+v to %+v", allocs, before.Heap, after.Heap)
	}
}
