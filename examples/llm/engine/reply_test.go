package engine

import (
	"errors"
	"math"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	"pgregory.net/rapid"

	"github.com/sluice/sluice/examples/llm"
	"github.com/sluice/sluice/examples/llm/sample"
	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/internal/testing/stress"
	"github.com/sluice/sluice/ops"
)

func TestAStopperCutsAtTheFirstStopHoweverTheTextIsSplit(t *testing.T) {
	word := func(least, most int) *rapid.Generator[string] {
		return rapid.StringOfN(rapid.RuneFrom([]rune("abé")), least, most, -1)
	}
	rapid.Check(t, func(t *rapid.T) {
		s, pieces := stopper{stops: rapid.SliceOfN(word(1, 4), 0, 3).Draw(t, "stops")}, rapid.SliceOf(word(0, 4)).Draw(t, "pieces")
		whole := strings.Join(pieces, "")
		want, found := whole, false
		for end := 0; end <= len(whole) && !found; end++ {
			for _, stop := range s.stops {
				if before, ok := strings.CutSuffix(whole[:end], stop); ok && len(before) < len(want) {
					want, found = before, true
				}
			}
		}
		got := ""
		for i := 0; i < len(pieces) && !s.found; i++ {
			if got += s.add(pieces[i]); !utf8.ValidString(got) {
				t.Fatalf("gave %q", got)
			}
		}
		if got+s.held != want || s.found != found {
			t.Fatalf("gave %q and holds %q; want %q", got, s.held, want)
		}
	})
}

func TestAReplyEndsForEachReason(t *testing.T) {
	e := rig{family: "gopher-moe", opts: Options{Model: llm.Options{Context: 24}}}.open(t)
	with := func(s Settings) result {
		s.Sampling = &sample.Config{}
		return collect(e.Complete(t.Context(), "func main() {", s))
	}
	free := with(Settings{})
	if tok := must(e.files.Tokenizer()); free.Finish != FullContext || free.ReadTokens+free.Tokens != 24 || free.text != tok.Decode(free.ids) {
		t.Fatalf("%+v", free)
	}
	six := with(Settings{MaxTokens: 6})
	if six.Finish != MaxTokens || !slices.Equal(six.ids, free.ids[:6]) {
		t.Errorf("%+v", six)
	}
	if r := with(Settings{MaxTokens: NoTokens}); r.Finish != MaxTokens || r.Tokens != 0 || r.ReadTokens == 0 {
		t.Errorf("%+v", r)
	}
	across := free.text[len(six.text)-1:][:2]
	if r := with(Settings{Stop: []string{across}}); r.Finish != StopString || r.text != strings.Split(free.text, across)[0] {
		t.Errorf("%q gave %+v", across, r)
	}
	if r := with(Settings{MaxTokens: 6, Stop: []string{six.text[2:] + "never"}}); r.Finish != MaxTokens || r.text != six.text {
		t.Errorf("the start of a stop gave %+v", r)
	}
	e.files.ends = free.ids[:1]
	if r := with(Settings{}); r.Finish != EndToken || r.Tokens != 1 || r.text != "" {
		t.Errorf("%+v", r)
	}
}

func TestOnlyAChoiceThatNeedsAllLogitsFetchesThem(t *testing.T) {
	var best []int
	e := rig{before: func(_ *scheduler, entries []llm.Entry) { best = append(best, entries[0].Best) }}.open(t)
	ask(t, e, []int{1, 2}, Settings{MaxTokens: 2, Sampling: &sample.Config{PresencePenalty: 1}})
	ask(t, e, []int{3, 4}, Settings{MaxTokens: 2, Sampling: &sample.Config{Temperature: 1, TopP: 0.9}})
	if want := []int{1, 2, 0, 0}; !slices.Equal(best, want) {
		t.Errorf("the steps asked for the best %v, want %v", best, want)
	}
}

func TestAHookSteersItsOwnReplyAndFailsNoOther(t *testing.T) {
	e, broken := rig{}.open(t), errors.New("broken")
	with := func(hook func([]int, []float32) error) result {
		return collect(e.Generate(t.Context(), Prompt{IDs: []int{1}}, Settings{MaxTokens: 3, Hook: hook}))
	}
	if r := with(func([]int, []float32) error { return broken }); !errors.Is(r.err, broken) {
		t.Errorf("got %v", r.err)
	}
	reference.Refused(t, with(func([]int, []float32) error { panic("ouch") }).err, "panicked", "ouch")
	reference.Refused(t, with(func(_ []int, logits []float32) error { logits[4] = float32(math.NaN()); return nil }).err, "token 4 is NaN")
	counting := with(func(chosen []int, logits []float32) error {
		logits[10+len(chosen)] = 1000
		return nil
	})
	if !slices.Equal(counting.ids, []int{10, 11, 12}) {
		t.Errorf("%+v", counting)
	}
}

func TestThePromptsLogitsAndProgressComeInOrderWhateverIsCached(t *testing.T) {
	e := rig{family: "qwen3_5_moe", tune: func(s *scheduler) { s.context = 64 }, before: func(s *scheduler, _ []llm.Entry) { s.mostRows = 7 }}.open(t)
	prompt, settings := randomIDs(1, 40), seeded(1, 3)
	var got, want []float32
	seq := must(e.scheduler.model.NewSequence())
	defer seq.Close()
	must(seq.Append(t.Context(), prompt, llm.AllLogits(func(rows []float32) error { want = append(want, rows...); return nil })))
	ask(t, e, prompt[:30], settings)
	var progress []int
	settings.PromptLogits = func(rows []float32) error { got = append(got, rows...); return nil }
	settings.Progress = func(done, _ int) { progress = append(progress, done) }
	ask(t, e, prompt, settings)
	if !slices.Equal(got, want) || len(progress) < 3 || !slices.IsSorted(progress) || slices.Max(progress) != 40 {
		t.Errorf("got %d logits for %d, or other ones; the progress was %v", len(got), len(want), progress)
	}
}

func TestABadRequestIsRefusedByName(t *testing.T) {
	e := rig{opts: Options{Model: llm.Options{Context: 8}}}.open(t)
	for want, c := range map[string]struct {
		ids []int
		Settings
	}{
		"is empty":                       {},
		"9 tokens, but the context is 8": {ids: make([]int, 9)},
		"id 9999 is outside":             {ids: []int{9999}},
		"stop string":                    {[]int{1}, Settings{Stop: []string{""}}},
		"MaxTokens":                      {[]int{1}, Settings{MaxTokens: -2}},
		"top-p":                          {[]int{1}, Settings{Sampling: &sample.Config{TopP: 2}}},
		"bias has token id 9999":         {[]int{1}, Settings{Sampling: &sample.Config{Bias: map[int]float64{9999: 1}}}},
	} {
		err := collect(e.Generate(t.Context(), Prompt{IDs: c.ids}, c.Settings)).err
		if reference.Refused(t, err, want); !errors.Is(err, ErrInvalid) || errors.Is(err, ErrTooLong) != (len(c.ids) == 9) {
			t.Errorf("%v matches the wrong errors", err)
		}
	}
}

func TestOpenLeavesNothingBehind(t *testing.T) {
	path := reference.Path(t, "models", "qwen3_moe", "model.gguf")
	stress.NoLeaks(t, filepath.Dir(path), func() {
		_, err := Open(t.Context(), path, Options{KVMemory: 100}, ops.DeviceName("cpu"))
		reference.Refused(t, err, "100 bytes of KV memory cannot hold a context")
		e := must(Open(t.Context(), path, Options{}, ops.DeviceName("cpu")))
		if err := errors.Join(collect(e.Complete(t.Context(), "a", Settings{MaxTokens: 2})).err, e.Close()); err != nil {
			t.Error(err)
		}
	})
}
