package engine

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/device/host"
	"github.com/sluice/sluice/examples/llm"
	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/ops"
)

// crowd makes n requests at once, whose prompts start alike, and checks each with same.
func crowd(t *testing.T, e *Engine, n, tokens int) {
	results, prompts, settings := make([]result, n), make([][]int, n), make([]Settings, n)
	var all sync.WaitGroup
	for i := range n {
		prompts[i], settings[i] = append(randomIDs(0, 40), randomIDs(uint64(i/2+1), 1+i/2*9)...), seeded(uint64(i), tokens)
		settings[i].Logprobs = i%3 == 0
		all.Go(func() { results[i] = collect(e.Generate(t.Context(), Prompt{IDs: prompts[i]}, settings[i])) })
	}
	all.Wait()
	for i, got := range results {
		same(t, e, got, prompts[i], settings[i])
	}
}

// eachKind runs a test for each way that a model and a device treat past tokens.
func eachKind(t *testing.T, test func(*testing.T, rig)) {
	for _, family := range []string{"qwen3_moe", "qwen3_5_moe", "gpt_oss"} {
		for _, gpu := range []bool{false, true} {
			t.Run(fmt.Sprintf("%s/gpu=%v", family, gpu), func(t *testing.T) { test(t, rig{family: family, likeAGPU: gpu}) })
		}
	}
}

func TestEveryFamilyRepliesInACrowdAsItDoesAlone(t *testing.T) {
	for _, family := range reference.Families {
		t.Run(family, func(t *testing.T) {
			e := rig{family: family, opts: Options{Batch: 3}, before: together(4)}.open(t)
			if crowd(t, e, 4, 4); await(e, idle).CachedTokens == 0 {
				t.Error("nothing was cached")
			}
		})
	}
}

func TestNeitherACrowdNorTheCacheChangesAReplyOnAnyDevice(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		for _, family := range []string{"gopher-moe", "qwen3_5_moe", "gpt_oss"} {
			e := rig{
				family: family, device: dev, runtime: []ops.Option{ops.ExpertShare(0.25)}, likeAGPU: dev.Info().Kind != device.CPU,
				opts: Options{Batch: 3}, before: together(4),
			}.open(t)
			if crowd(t, e, 4, 4); await(e, idle).CachedTokens == 0 {
				t.Errorf("%s: nothing was cached", family)
			}
		}
	})
}

func TestRequestsShareTheirSteps(t *testing.T) {
	e := rig{before: together(8)}.open(t)
	var all sync.WaitGroup
	for i := range uint64(8) {
		all.Go(func() { ask(t, e, randomIDs(i, 1), seeded(i, 20)) })
	}
	all.Wait()
	if s := await(e, func(s Stats) bool { return s.GeneratedTokens == 8*20 }); s.Steps > 22 {
		t.Errorf("%d steps", s.Steps)
	}
}

func TestRequestsThatOutgrowTheMemoryTakeTurns(t *testing.T) {
	eachKind(t, func(t *testing.T, r rig) {
		r.opts.Model.Context, r.before = 256, together(3)
		r.tune = func(s *scheduler) { s.memory = max(2*s.size.Bytes(192), s.size.Bytes(256)) }
		e := r.open(t)
		if crowd(t, e, 3, 0); await(e, idle).Preemptions == 0 {
			t.Error("none was preempted")
		}
	})
}

func TestRequestsWaitWhenTheDeviceRunsOutOfMemory(t *testing.T) {
	const n = 6
	var refusals int
	e := rig{before: together(n), tune: func(s *scheduler) {
		step := s.stepper
		s.stepper = func(ctx context.Context, entries []llm.Entry) {
			tokens := 0
			for _, p := range s.cache.entries {
				tokens += len(p.ids)
			}
			for _, j := range s.running {
				tokens += j.seq.Len()
			}
			if tokens < 100 {
				step(ctx, entries)
				return
			}
			refusals++
			for i := range entries {
				entries[i].Err = device.ErrOutOfMemory
			}
		}
	}}.open(t)
	if crowd(t, e, n, 20); await(e, idle).Preemptions == 0 || refusals == 0 {
		t.Errorf("%d refusals, and %+v", refusals, e.Stats())
	}
	if r := collect(e.Generate(t.Context(), Prompt{IDs: randomIDs(9, 90)}, seeded(1, 20))); !errors.Is(r.err, device.ErrOutOfMemory) {
		t.Errorf("a request that cannot fit even alone gave %v", r.err)
	}
	ask(t, e, randomIDs(1, 5), seeded(1, 5))
}

func TestALongPromptIsReadInChunksOnlyBetweenOthersTokens(t *testing.T) {
	var chunks []int
	var beside int
	joined := make(chan struct{})
	e := rig{opts: Options{Pause: time.Nanosecond}, before: func(s *scheduler, entries []llm.Entry) {
		if s.counts.Steps == 1 {
			close(joined)
			for arrived := 0; arrived == 0; {
				s.mu.Lock()
				arrived = len(s.arrivals)
				s.mu.Unlock()
			}
		}
		s.pacer.decode = 0
		if last := entries[len(entries)-1]; last.Prompt {
			chunks, beside = append(chunks, len(last.IDs)), beside+len(entries)-1
		}
	}}.open(t)
	var all sync.WaitGroup
	all.Go(func() { ask(t, e, randomIDs(1, 50), seeded(1, 6)) })
	<-joined
	ask(t, e, randomIDs(2, 200), seeded(2, 2))
	all.Wait()
	if want := []int{50, 4, 4, 4, 4, 184}; !slices.Equal(chunks, want) || beside != 4 {
		t.Errorf("the chunks were %v, want %v; %d were beside a token", chunks, want, beside)
	}
}

func TestThePacerFindsTheRowsThatFitThePause(t *testing.T) {
	const pause = 250 * time.Millisecond
	for _, c := range []struct{ fixed, perRow, most time.Duration }{
		{60 * time.Millisecond, 35 * time.Microsecond, pause}, // a GPU that streams experts
		{20 * time.Millisecond, 10 * time.Millisecond, pause}, // a CPU
		{time.Second, 10 * time.Millisecond, 2 * time.Second}, // a disk
	} {
		p, took := newPacer(pause), time.Duration(0)
		for range 20 {
			p.record(0, 0, c.fixed)
		}
		for range 12 {
			if took = c.fixed + time.Duration(p.rows)*c.perRow; took > c.most {
				t.Errorf("%+v: %d rows take %v", c, p.rows, took)
			}
			p.record(p.rows, 100, took)
			p.record(1, 1, c.fixed) // a short prompt teaches nothing
		}
		if took < c.most/2 {
			t.Errorf("%+v: it settled on %d rows, which take %v", c, p.rows, took)
		}
		const deep = 8 // times as dear
		if p.reach(16000); c.fixed+time.Duration(p.rows)*c.perRow*deep > c.most+leastRows*c.perRow*deep {
			t.Errorf("%+v: deep in a prompt it starts with %d rows", c, p.rows)
		}
	}
}

func TestAPromptThatWasReadAloneLengthensNoLaterPause(t *testing.T) {
	const pause = 250 * time.Millisecond
	cost := func(rows int) time.Duration { // a few hundred rows load every expert
		return time.Duration(min(5000+1000*rows, 300_000)+50*rows) * time.Microsecond
	}
	p := newPacer(pause)
	p.record(4096, 4096, cost(4096))
	for range 12 {
		if cost(p.rows) > pause {
			t.Errorf("%d rows take %v", p.rows, cost(p.rows))
		}
		p.record(p.rows, 100, cost(p.rows))
	}
	if cost(p.rows) < pause/2 {
		t.Errorf("it settled on %d rows, which take %v", p.rows, cost(p.rows))
	}
}

func TestAStuckCallerHoldsUpNoOther(t *testing.T) {
	for _, inHook := range []bool{false, true} {
		e := rig{opts: Options{Batch: 1}, likeAGPU: true, tune: func(s *scheduler) { s.patience = time.Millisecond }}.open(t)
		prompt, settings := randomIDs(1, 10), seeded(1, 8)
		others := sync.OnceFunc(func() { ask(t, e, randomIDs(2, 10), seeded(2, 8)) })
		if inHook {
			settings.Hook = func(chosen []int, _ []float32) error {
				if len(chosen) == 3 {
					others()
				}
				return nil
			}
		}
		var got result
		for out, err := range e.Generate(t.Context(), Prompt{IDs: prompt}, settings) {
			if got.err = err; out.Token != nil {
				got.ids = append(got.ids, out.Token.ID)
			}
			if !inHook {
				others()
			}
		}
		same(t, e, got, prompt, settings)
	}
}

func TestACallerWhoLeavesFreesItsSequenceAtTheNextStep(t *testing.T) {
	left := make(chan struct{})
	e := rig{before: func(s *scheduler, _ []llm.Entry) {
		if s.counts.Steps == 1 {
			<-left
		}
	}}.open(t)
	for range e.Generate(t.Context(), Prompt{IDs: []int{1}}, seeded(1, 0)) {
		break
	}
	close(left)
	if s := await(e, func(s Stats) bool { return s.Steps > 0 && idle(s) }); s.Steps > 2 || s.KVBytes > 0 {
		t.Errorf("%+v", s)
	}
}

func TestAPromptThatNobodyWantsIsCutShort(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	e := rig{tune: func(s *scheduler) {
		s.stepper = func(step context.Context, entries []llm.Entry) {
			cancel()
			<-step.Done()
			s.model.Step(step, entries)
		}
	}}.open(t)
	r := collect(e.Generate(ctx, Prompt{IDs: randomIDs(1, 100)}, Settings{}))
	if s := await(e, func(s Stats) bool { return s.Steps > 0 && idle(s) }); !errors.Is(r.err, context.Canceled) || s.PromptTokens > 0 {
		t.Errorf("got %v, and %+v", r.err, s)
	}
}

func TestALostDeviceStopsTheEngineButAFaultFailsOneRequest(t *testing.T) {
	dev := devicetest.Watch(t, host.New())
	e := rig{runtime: []ops.Option{ops.Device(dev)}}.open(t)
	ask(t, e, []int{1, 2}, seeded(1, 3))
	await(e, idle)
	dev.FailAt(0)
	if r := collect(e.Generate(t.Context(), Prompt{IDs: []int{3, 4}}, seeded(1, 3))); !errors.Is(r.err, devicetest.ErrInjected) || e.Err() != nil {
		t.Fatalf("got %v, and the engine %v", r.err, e.Err())
	}
	ask(t, e, []int{3, 4}, seeded(1, 3))
	await(e, idle)
	dev.PoisonAt(0)
	for range 2 {
		if r := collect(e.Generate(t.Context(), Prompt{IDs: []int{5}}, Settings{})); !errors.Is(r.err, device.ErrContextPoisoned) {
			t.Errorf("got %v", r.err)
		}
	}
	if <-e.Done(); !errors.Is(e.Err(), device.ErrContextPoisoned) {
		t.Errorf("the engine stopped with %v", e.Err())
	}
}

func TestCloseFailsTheRequestsThatAreLeft(t *testing.T) {
	e := rig{}.open(t)
	settings := Settings{Hook: func([]int, []float32) error { return e.Close() }}
	for range 2 {
		if r := collect(e.Generate(t.Context(), Prompt{IDs: []int{1}}, settings)); !errors.Is(r.err, device.ErrClosed) {
			t.Errorf("got %v", r.err)
		}
	}
}
