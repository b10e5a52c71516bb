package engine

import (
	"slices"
	"sync"
	"testing"

	"github.com/sluice/sluice/examples/llm"
)

func TestWhatIsCachedIsNotReadAgain(t *testing.T) {
	eachKind(t, func(t *testing.T, r rig) {
		e, settings := r.open(t), seeded(1, 5)
		settings.Logprobs = true
		cached := func(what string, prompt []int, least, most int) result {
			t.Helper()
			got := ask(t, e, prompt, settings)
			if got.CachedTokens < least || got.CachedTokens > most || got.CachedTokens+got.ReadTokens != len(prompt) {
				t.Errorf("%s: %+v, want %d to %d cached", what, got.Summary, least, most)
			}
			return got
		}
		prompt := randomIDs(1, 200)
		first := cached("a new prompt", prompt, 0, 0)
		cached("the same", prompt, 199, 199)
		if longer := slices.Concat(prompt, first.ids, []int{7}); r.likeAGPU {
			cached("with its reply", longer, 199, 200)
		} else {
			cached("with its reply", longer, 204, 204)
		}
		least := 50
		if e.scheduler.size.Forgets() {
			least = 0
		}
		cached("another end", slices.Concat(prompt[:50], randomIDs(2, 150)), least, 50)
		cached("a third end", slices.Concat(prompt[:50], randomIDs(3, 10)), 50, 50)
	})
}

func TestPromptsThatComeTogetherReadWhatTheyShareOnce(t *testing.T) {
	eachKind(t, func(t *testing.T, r rig) {
		r.before = func(s *scheduler, entries []llm.Entry) {
			if together(5)(s, entries); s.counts.Steps > 0 {
				s.mostRows = 30
			}
		}
		e := r.open(t)
		var all sync.WaitGroup
		for i := range 5 {
			all.Go(func() { ask(t, e, append(randomIDs(0, 100), 300+i, 1), seeded(1, 2)) })
		}
		all.Wait()
		most := 100 + 5*2
		if e.scheduler.size.Forgets() { // the first may have begun before the others came, and so saved no state
			most += 100
		}
		if read := await(e, idle).PromptTokens; read > most {
			t.Errorf("%d tokens were read, want %d at most", read, most)
		}
	})
}

func TestTheCacheIsBoundedAndKeepsWhatIsUsed(t *testing.T) {
	e := rig{tune: func(s *scheduler) { s.memory = 4 * s.size.Bytes(64) }}.open(t)
	popular, live := randomIDs(0, 30), 0
	ask(t, e, popular, seeded(1, 1))
	for i := range uint64(12) {
		ask(t, e, append([]int{256 + int(i)}, randomIDs(i, 30)...), seeded(1, 1))
		if got := ask(t, e, popular, seeded(1, 1)); got.CachedTokens != 29 {
			t.Fatalf("after %d others, %d tokens were cached", i+1, got.CachedTokens)
		}
		s := await(e, idle)
		if i == 4 {
			live = s.Runtime.Heap.LiveBytes
		}
		if s.CachedPrefixes > 4 || i > 4 && s.Runtime.Heap.LiveBytes != live {
			t.Fatalf("after %d others: %+v; before, %d bytes were live", i+1, s, live)
		}
	}
}
