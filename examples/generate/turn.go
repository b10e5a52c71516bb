package main

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/examples/llm"
	"github.com/sluice/sluice/ops"
)

// Why generation stopped.
const (
	stopLength      = "length"
	stopEnd         = "end"
	stopContext     = "context"
	stopInterrupted = "interrupted"
)

// A turn is one prompt and what the model made of it.
type turn struct {
	prompt []int
	reused int   // of the prompt's tokens, those already in the KV cache
	ids    []int // with the end token, if one came
	text   strings.Builder
	stop   string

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

// prefill reads ids, which are some or all of the turn's prompt.
func (s *session) prefill(ctx context.Context, t *turn, ids []int, opts ...llm.AppendOption) ([]float32, error) {
	bar := s.NewProgress("reading the prompt")
	defer bar.Clear()
	start := time.Now()
	logits, err := s.seq.Append(ctx, ids, append(opts, llm.AsPrompt(), llm.Progress(bar.Update))...)
	if err == nil {
		t.prefill.add(pace{len(ids), time.Since(start)})
	}
	return logits, err
}

// generate chooses and streams tokens, starting from the prompt's last logits.
// The last token is never fed back, since nothing needs its logits.
func (s *session) generate(ctx context.Context, t *turn, logits []float32, w *writer) error {
	s.sampler.Start(t.prompt)
	for t.stop = s.stopReason(t); t.stop == ""; t.stop = s.stopReason(t) {
		id, err := s.choose(ctx, t, logits)
		if err != nil {
			return err
		}
		if len(t.ids) == 0 {
			t.firstToken = time.Now()
		} else {
			t.decode = pace{len(t.ids), time.Since(t.firstToken)}
		}
		if t.ids = append(t.ids, id); !slices.Contains(s.ends, id) {
			if err := w.token(id); err != nil {
				return err
			}
		}
	}
	return nil
}

// choose returns the turn's next token. The device finds the few best, if the sampler needs no more.
func (s *session) choose(ctx context.Context, t *turn, prompted []float32) (int, error) {
	last := len(t.ids) - 1
	if last < 0 {
		return s.sampler.Next(prompted)
	}
	if k := s.sampler.Needs(); k <= ops.MaxTopK {
		best, err := s.seq.Decode(ctx, t.ids[last], k)
		if err != nil {
			return 0, err
		}
		return s.sampler.NextOf(best)
	}
	logits, err := s.seq.Append(ctx, t.ids[last:])
	if err != nil {
		return 0, err
	}
	return s.sampler.Next(logits)
}

func (s *session) stopReason(t *turn) string {
	switch n := len(t.ids); {
	case n > 0 && slices.Contains(s.ends, t.ids[n-1]):
		return stopEnd
	case n == s.tokens:
		return stopLength
	case len(t.prompt)+n >= s.capacity:
		return stopContext
	}
	return ""
}

// finish ends a turn's text. Being interrupted is a reason to stop, not a failure.
func (t *turn) finish(ctx context.Context, w *writer, err error) error {
	if ctx.Err() != nil && errors.Is(err, context.Canceled) {
		t.stop, err = stopInterrupted, nil
	}
	return cmp.Or(err, w.end())
}

// add counts another turn into a total for the report.
func (t *turn) add(other *turn) {
	t.ids, t.stop = append(t.ids, other.ids...), other.stop
	t.reused += other.reused
	t.prefill.add(other.prefill)
	t.decode.add(other.decode)
}
