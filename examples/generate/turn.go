package main

import (
	"cmp"
	"context"
	"strings"
	"time"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/examples/llm/engine"
)

// interrupted is a reason to stop, and not a failure.
const interrupted engine.Finish = "interrupted"

// A turn is one prompt and what the model made of it.
type turn struct {
	prompt          []int
	reused          int   // of the prompt's tokens, those already in the KV cache
	ids             []int // with the end token, if one came
	text, reasoning strings.Builder
	stop            engine.Finish

	prefill, decode pace
	firstToken      time.Time
}

// A pace is a number of tokens and the time they took.
type pace struct {
	tokens int
	time   time.Duration
}

func (p *pace) add(q pace) { p.tokens, p.time = p.tokens+q.tokens, p.time+q.time }

func (p *pace) perSecond() float64 {
	if p.time <= 0 {
		return 0
	}
	return float64(p.tokens) / p.time.Seconds()
}

func (s *session) settings() engine.Settings {
	settings := engine.Settings{MaxTokens: max(s.tokens, 0), Sampling: &s.sampling, Stop: s.stops}
	if s.tokens == 0 {
		settings.MaxTokens = engine.NoTokens
	}
	return settings
}

// generate streams a reply or, with -json, prints it on a line.
func (s *session) generate(ctx context.Context, prompt engine.Prompt, settings engine.Settings, w *writer) (*turn, error) {
	t, bar := &turn{prompt: prompt.IDs}, s.NewProgress("reading the prompt")
	settings.Progress = bar.Update
	for out, err := range s.engine.Generate(ctx, prompt, settings) {
		if len(t.ids) == 0 {
			bar.Clear()
			t.firstToken = time.Now()
		}
		if t.record(out); err == nil {
			err = w.write(out)
		} else if ctx.Err() != nil && errors.Is(err, context.Canceled) {
			t.stop, err = interrupted, nil
		}
		if err != nil {
			return t, cmp.Or(err, w.end())
		}
	}
	if s.json {
		return t, s.printJSON(t)
	}
	return t, w.end()
}

func (t *turn) record(out engine.Output) {
	t.text.WriteString(out.Text)
	t.reasoning.WriteString(out.Reasoning)
	if out.Token != nil {
		t.ids = append(t.ids, out.Token.ID)
	}
	if sum := out.Summary; sum != nil {
		t.stop, t.reused = sum.Finish, sum.CachedTokens
		t.prefill, t.decode = pace{sum.ReadTokens, sum.ReadTime}, pace{max(sum.Tokens-1, 0), sum.DecodeTime}
	}
}

// add counts another turn into a total for the report.
func (t *turn) add(other *turn) {
	t.ids, t.stop = append(t.ids, other.ids...), other.stop
	t.reused += other.reused
	t.prefill.add(other.prefill)
	t.decode.add(other.decode)
}
