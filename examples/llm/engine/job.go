package engine

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/examples/llm"
	"github.com/sluice/sluice/examples/llm/sample"
	"github.com/sluice/sluice/ops"
)

// A job is the scheduler's side of a request.
type job struct {
	// These never change.
	ctx       context.Context // ends when the caller leaves
	prompt    int             // how many of ids are the prompt
	stable    int             // where recurrent state is worth a snapshot
	limit     int             // the most ids that there may be
	atLimit   Finish
	ends      []int
	allLogits bool // the caller makes every choice
	progress  bool // the caller wants to hear of it

	// These are shared with the caller, who has the sampler while a question is open.
	mailbox mailbox
	answer  atomic.Pointer[answer]
	sampler *sample.Sampler

	ids    []int
	seq    *llm.Sequence // nil unless the job runs; it holds some of ids, or all if a question is open
	bytes  int           // that seq takes once it holds them all
	branch int           // where the prompt parts from another, if that needs the state there
	shown  int           // positions whose logits the caller has, or does not want
	rows   []float32     // the logits of more, from the present step
	told   int           // the last progress

	asked time.Time // when the open question was, or zero
	slow  bool      // the last answer was not worth waiting for

	started time.Time
	cached  int
	read    bool // the caller knows that the prompt has been
	over    bool // and that the reply is
}

func newJob(ctx context.Context, p Prompt, s Settings, sampler *sample.Sampler, ends []int, capacity int) *job {
	n := len(p.IDs)
	j := &job{
		ctx: ctx, prompt: n, stable: p.stable(), limit: capacity, atLimit: FullContext, ends: ends,
		allLogits: s.Hook != nil || s.Logprobs || s.TopLogprobs > 0, progress: s.Progress != nil,
		mailbox: mailbox{filled: newSignal()}, sampler: sampler, ids: slices.Clone(p.IDs),
	}
	if s.MaxTokens != 0 && s.MaxTokens <= capacity-n {
		j.limit, j.atLimit = n+max(s.MaxTokens, 0), MaxTokens
	}
	if s.PromptLogits == nil {
		j.shown = n
	}
	return j
}

// away reports whether the job waits for its caller's answer.
func (j *job) away() bool { return !j.asked.IsZero() }

// gone reports whether the job needs no more steps.
func (j *job) gone() bool { return j.over || j.ctx.Err() != nil }

// entry returns the job's part in a step, which takes its sequence to a length of end.
func (j *job) entry(end int, asPrompt bool) llm.Entry {
	at := j.seq.Len()
	e := llm.Entry{Sequence: j.seq, IDs: j.ids[at:end], Prompt: asPrompt}
	switch {
	case at == j.shown && at < j.prompt:
		e.AllLogits(func(rows []float32) error {
			j.rows, j.shown = slices.Clone(rows), end
			return nil
		})
	case end < len(j.ids) || end == j.limit:
		e.NoLogits()
	case !j.allLogits && j.sampler.Needs() <= ops.MaxTopK:
		e.Best = j.sampler.Needs()
	}
	if j.progress && !j.read {
		e.Progress = func(done int) { j.tell(at + done) }
	}
	return e
}

func (j *job) tell(progress int) {
	if j.progress && progress > j.told {
		j.told = progress
		j.mailbox.put(progressed(progress))
	}
}

// advance takes the results of the job's entry, and returns the next token if the scheduler can choose it.
func (j *job) advance(e *llm.Entry, now time.Time) *Token {
	q := question{promptLogits: j.rows}
	due := j.seq.Len() == len(j.ids)
	if due && len(j.ids) < j.limit && e.Best == 0 {
		q.logits = e.Logits
	}
	if j.rows = nil; !j.read {
		j.tell(j.seq.Len())
	}
	if q.promptLogits != nil || q.logits != nil {
		j.asked = now
		j.mailbox.put(q)
	}
	if due && !j.read {
		j.read = true
		j.mailbox.put(promptRead{j.cached, now.Sub(j.started)})
	}
	switch {
	case due && len(j.ids) == j.limit:
		j.end(j.atLimit, nil)
	case due && !j.away():
		id, err := j.sampler.NextOf(e.Candidates)
		if err == nil {
			return &Token{ID: id}
		}
		j.end("", err)
	}
	return nil
}

// accept adds a token to the reply. The last is never read, since nothing needs its logits.
func (j *job) accept(token *Token, now time.Time) {
	j.ids = append(j.ids, token.ID)
	token.End = slices.Contains(j.ends, token.ID)
	if j.mailbox.put(generated{*token, now}); token.End {
		j.end(EndToken, nil)
	} else if len(j.ids) == j.limit {
		j.end(j.atLimit, nil)
	}
}

func (j *job) end(finish Finish, err error) {
	j.over = true
	j.mailbox.put(ended{finish, err})
}
