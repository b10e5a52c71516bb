package bench_test

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/sluice/sluice/examples/llm"
	"github.com/sluice/sluice/memory"
	"github.com/sluice/sluice/ops"
)

// A tally sums the timed parts of a benchmark.
type tally struct {
	tokens, hits, misses, bytes int
	stalled                     time.Duration
	peakBytes                   int
}

// add counts what a session has done since its cache's statistics were as given.
func (t *tally) add(s *session, tokens int, before memory.CacheStats) {
	now := s.rt.Stats()
	t.tokens += tokens
	t.hits += now.Cache.Hits - before.Hits
	t.misses += now.Cache.Misses - before.Misses
	t.bytes += now.Cache.BytesLoaded - before.BytesLoaded
	t.stalled += now.Cache.Stalled - before.Stalled
	t.peakBytes = max(t.peakBytes, now.PeakDeviceBytes)
}

func (t *tally) report(b *testing.B) {
	b.ReportMetric(float64(t.tokens)/b.Elapsed().Seconds(), "tok/s")
	b.ReportMetric(100*float64(t.hits)/float64(t.hits+t.misses), "%hit")
	b.ReportMetric(float64(t.misses)/float64(t.tokens), "misses/tok")
	b.ReportMetric(float64(t.peakBytes)/(1<<20), "peak-MiB")
	reportTraffic(b, t.bytes)
}

// decode times the replay model's trace from the first token on, choosing each token included.
// Every iteration loads the model anew, off the clock, since a cache that has seen the trace once
// would flatter the next run. If prepare is not nil, it comes between loading and decoding.
func decode(b *testing.B, loading llm.Options, prepare func(*session), opts ...ops.Option) (t tally) {
	for b.Loop() {
		b.StopTimer()
		s := openReplayAs(b, loading, opts...)
		if prepare != nil {
			prepare(s)
		}
		ended, id := s.replayed(b, 0), 1
		if ended || *tokensFlag < 2 {
			b.Fatal("timing takes a trace of two tokens or more, and -tokens to match")
		}
		before := s.rt.Stats().Cache
		b.StartTimer()
		for ; !ended && id < *tokensFlag; id++ {
			ended = s.replayed(b, id)
		}
		b.StopTimer()
		t.add(s, id-1, before)
		check(b, s.close())
		b.StartTimer()
	}
	return t
}

func (s *session) randomPrompt(rng *rand.Rand, tokens int) []int {
	ids := make([]int, tokens)
	for i := range ids {
		ids[i] = rng.IntN(s.model.Vocabulary())
	}
	return ids
}

// BenchmarkDecode decodes with a percentage of the experts' bytes on the device.
func BenchmarkDecode(b *testing.B) {
	for _, percent := range []float64{12.5, 25, 50, 100} {
		b.Run(fmt.Sprint("budget=", percent), func(b *testing.B) {
			t := decode(b, llm.Options{}, nil, ops.ExpertShare(percent/100))
			t.report(b)
		})
	}
}

// BenchmarkDecodeUnpinned has no host tier, so every miss is read from the page cache.
func BenchmarkDecodeUnpinned(b *testing.B) {
	t := decode(b, llm.Options{}, nil, ops.ExpertShare(0.25), ops.HostMemory(0))
	t.report(b)
}

// BenchmarkDecodeUnshared leaves all of the GPU's misses to the link.
func BenchmarkDecodeUnshared(b *testing.B) {
	if dev.Info().Integrated {
		b.Skip("this device has no link")
	}
	t := decode(b, llm.Options{}, nil, ops.ExpertShare(0.25), ops.NoShareMisses())
	t.report(b)
}

// BenchmarkContext decodes at 25% with and without a long context. Both read the same prompt, and
// one then forgets it, so their caches start alike and miss alike.
func BenchmarkContext(b *testing.B) {
	const long = 4096
	for _, kept := range []int{0, long} {
		b.Run(fmt.Sprint("tokens=", kept), func(b *testing.B) {
			t := decode(b, llm.Options{}, func(s *session) {
				_, err := s.next(s.randomPrompt(rand.New(rand.NewPCG(1, 0)), long)...)
				check(b, err)
				_, err = s.seq.Rewind(kept)
				check(b, err)
			}, ops.ExpertShare(0.25))
			t.report(b)
		})
	}
}

// BenchmarkPrefill reads prompts of uniformly random ids, after one that warms up.
func BenchmarkPrefill(b *testing.B) {
	for _, percent := range []float64{25, 100} {
		for _, tokens := range []int{128, 512, 4096} {
			b.Run(fmt.Sprintf("budget=%g/tokens=%d", percent, tokens), func(b *testing.B) {
				s, rng := openReplay(b, ops.ExpertShare(percent/100)), rand.New(rand.NewPCG(1, 0))
				read := func() {
					_, err := s.next(s.randomPrompt(rng, tokens)...)
					check(b, err)
					_, err = s.seq.Rewind(0)
					check(b, err)
				}
				read()
				before := s.rt.Stats().Cache
				for b.Loop() {
					read()
				}
				var t tally
				t.add(s, b.N*tokens, before)
				t.report(b)
			})
		}
	}
}

// BenchmarkFirstToken opens the model, fills an arena of 25%, and chooses one token.
func BenchmarkFirstToken(b *testing.B) {
	_, err := replayModel()
	check(b, err)
	for b.Loop() {
		s := openReplay(b, ops.ExpertShare(0.25))
		s.replayed(b, 0)
		b.StopTimer()
		check(b, s.close())
		b.StartTimer()
	}
}
