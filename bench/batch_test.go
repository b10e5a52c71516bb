package bench_test

import (
	"cmp"
	"flag"
	"fmt"
	"testing"

	"github.com/sluice/sluice/examples/llm"
	"github.com/sluice/sluice/ops"
)

var strideFlag = flag.Int("stride", 0, "how far apart in the trace the sequences of a batch start (default: 11 for 8, and 5 for 16)")

// BenchmarkDecodeBatch decodes -tokens tokens of many sequences together, in the way of decode. Each
// follows another part of the trace, and goes round it when it ends. The figure is their total.
func BenchmarkDecodeBatch(b *testing.B) {
	for _, percent := range []float64{25, 100} {
		for _, batch := range []struct{ sequences, stride int }{{8, 11}, {16, 5}} {
			b.Run(fmt.Sprintf("budget=%g/sequences=%d", percent, batch.sequences), func(b *testing.B) {
				var t tally
				for b.Loop() {
					b.StopTimer()
					s := openReplay(b, ops.ExpertShare(percent/100))
					step := s.batch(b, batch.sequences, cmp.Or(*strideFlag, batch.stride))
					step()
					before := s.rt.Stats().Cache
					b.StartTimer()
					for range *tokensFlag - 1 {
						step()
					}
					b.StopTimer()
					t.add(s, batch.sequences*(*tokensFlag-1), before)
					check(b, s.close())
					b.StartTimer()
				}
				t.report(b)
			})
		}
	}
}

// batch returns a function that chooses the next token of each of n new sequences.
func (s *session) batch(tb testing.TB, n, stride int) func() {
	entries := make([]llm.Entry, n)
	for i := range entries {
		seq, err := s.model.NewSequence()
		check(tb, err)
		s.closers = append(s.closers, seq.Close)
		entries[i] = llm.Entry{Sequence: seq, IDs: []int{i * stride}, Best: 1}
	}
	return func() {
		s.model.Step(tb.Context(), entries)
		for _, e := range entries {
			check(tb, e.Err)
			next := int(e.Candidates[0].Index)
			traceEnds(tb, e.IDs[0], next)
			e.IDs[0] = next
		}
	}
}
