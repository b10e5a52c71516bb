package llm_test

import (
	"context"
	"maps"
	"slices"
	"sync"
	"testing"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/examples/llm"
	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/internal/testing/variant"
	"github.com/sluice/sluice/ops"
)

func rewind(t *testing.T, s *llm.Sequence, n, want int) {
	t.Helper()
	if kept, err := s.Rewind(n); err != nil || kept != want || len(s.IDs()) != want {
		t.Fatalf("rewinding to %d keeps %d tokens and %d ids (%v), want %d", n, kept, len(s.IDs()), err, want)
	}
}

func TestARewoundSequenceForgetsWhatFollowed(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		s := sequence(t, load(t, ggufOf(t, "gpt_oss"), ops.Device(dev), resident))
		next(t, s, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10)
		want := next(t, s, 11, 12)
		next(t, s, 13)
		rewind(t, s, 99, 13)
		rewind(t, s, 10, 10)
		if !sameBits(next(t, s, 11, 12), want) {
			t.Error("the logits differ after a rewind")
		}
	})
}

func TestRecurrentStateRewindsToItsSnapshotOrTheStart(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		s := sequence(t, load(t, ggufOf(t, "qwen3_5_moe"), ops.Device(dev), resident))
		first := next(t, s, 1, 2, 3, 4)
		check(t, s.Snapshot())
		second := next(t, s, 5, 6, 7)
		for range 2 {
			rewind(t, s, 6, 4)
			if !sameBits(next(t, s, 5, 6, 7), second) {
				t.Error("the logits differ after a rewind to the snapshot")
			}
		}
		rewind(t, s, 3, 0)
		if !sameBits(next(t, s, 1, 2, 3, 4), first) {
			t.Error("the logits differ after a rewind to the start")
		}
	})
}

func TestAFailedAppendLeavesTheSequenceAsItWas(t *testing.T) {
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	errFull := errors.New("disk full")
	for _, family := range []string{"qwen3_moe", "qwen3_5_moe"} {
		m := load(t, ggufOf(t, family), onCPU, oneSlot)
		s, twin := sequence(t, m), sequence(t, m)
		next(t, s, 1, 2, 3)
		next(t, twin, 1, 2, 3)
		if _, err := s.Append(cancelled, []int{9}); !errors.Is(err, context.Canceled) {
			t.Errorf("a cancelled Append gives %v", err)
		}
		if _, err := s.Append(t.Context(), []int{9, 9}, llm.AllLogits(func([]float32) error { return errFull })); !errors.Is(err, errFull) {
			t.Errorf("an Append whose logits are refused gives %v", err)
		}
		if !sameBits(next(t, s, 4), next(t, twin, 4)) || !slices.Equal(s.IDs(), []int{1, 2, 3, 4}) {
			t.Errorf("%s: the failures left a trace; the ids are %v", family, s.IDs())
		}
	}
}

func TestALongPromptGoesInChunksAndCanBeAbandonedBetweenThem(t *testing.T) {
	if testing.Short() {
		t.Skip("reads 12,000 tokens")
	}
	// Delta nets alone keep the cost linear.
	v := variant.Hub(t, "qwen3_5_moe")
	maps.Copy(v.Config["text_config"].(map[string]any), map[string]any{"max_position_embeddings": 5000, "num_hidden_layers": 1})
	m, ids := load(t, v.Save(), onCPU, resident), make([]int, 4100)
	for i := range ids {
		ids[i] = i * i % m.Vocabulary()
	}
	s, twin := sequence(t, m), sequence(t, m)
	next(t, s, 7)
	next(t, twin, 7)

	if _, err := s.Append(untilLonger{t.Context(), s, 1}, ids); !errors.Is(err, context.Canceled) || len(s.IDs()) != 1 {
		t.Fatalf("a cancelled prompt gives %v, and leaves %d ids", err, len(s.IDs()))
	}
	got := next(t, s, ids...)
	next(t, twin, ids[:4096]...)
	if !sameBits(got, next(t, twin, ids[4096:]...)) {
		t.Error("the prompt differs from its two chunks")
	}
}

// untilLonger is a context that is cancelled once a sequence has more than so many tokens.
type untilLonger struct {
	context.Context
	seq    *llm.Sequence
	tokens int
}

func (c untilLonger) Err() error {
	if c.seq.Len() > c.tokens {
		return context.Canceled
	}
	return nil
}

func TestProgressAdvancesWithinAChunk(t *testing.T) {
	m := load(t, ggufOf(t, "olmoe"), onCPU, resident)
	s := sequence(t, m)
	var steps []int
	entries := []llm.Entry{{Sequence: s, IDs: make([]int, 200), Progress: func(done int) { steps = append(steps, done/2) }}}
	m.Step(t.Context(), entries)
	check(t, entries[0].Err)
	told := len(steps)
	next(t, s, 1) // which must report nothing
	if !slices.IsSorted(steps) || len(steps) != told || slices.Max(steps) >= 100 || len(slices.Compact(slices.Clone(steps))) < 10 {
		t.Errorf("the percentages are %v", steps)
	}
}

func TestBadPromptsAreRefusedInOneLine(t *testing.T) {
	s := sequence(t, load(t, ggufOf(t, "olmoe"), onCPU, resident))
	refuse := func(ids []int, phrases ...string) {
		t.Helper()
		_, err := s.Append(t.Context(), ids)
		reference.Refused(t, err, phrases...)
	}
	refuse(nil, "no tokens")
	refuse([]int{1, 320}, "id 320", "vocabulary", "0 to 319")
	refuse([]int{-1}, "id -1")
	refuse(make([]int, 257), "257 tokens", "context is 256")
	next(t, s, make([]int, 256)...)
	refuse([]int{1}, "after 256", "context of 256")
}

func TestSequencesOfOneModelRunAtOnceWithTheSameBits(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		m, ids := load(t, ggufOf(t, "qwen3_5_moe"), ops.Device(dev), oneSlot), []int{3, 1, 4, 1, 5}
		want := next(t, sequence(t, m), ids...)
		var all sync.WaitGroup
		for range 4 {
			all.Go(func() {
				s, err := m.NewSequence()
				if err != nil {
					t.Error(err)
					return
				}
				defer s.Close()
				if got, err := s.Append(t.Context(), ids); err != nil || !sameBits(got, want) {
					t.Errorf("the logits differ from those of a sequence alone (%v)", err)
				}
			})
		}
		all.Wait()
	})
}
