package engine

import (
	"context"
	"maps"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/examples/llm/sample"
)

// A reply is the caller's side of a request. It turns the job's messages into outputs.
type reply struct {
	job      *job
	settings Settings
	text     *text

	chosen  []int
	first   time.Time // of the first token
	summary Summary
}

func (e *Engine) sampling(s Settings) sample.Config {
	if s.Sampling != nil {
		c := *s.Sampling
		c.Bias = maps.Clone(c.Bias) // the scheduler may read it after the caller has left
		return c
	}
	c := e.files.sampling
	c.Seed = rand.Uint64()
	return c
}

// stream runs a request that has been checked.
func (e *Engine) stream(ctx context.Context, prompt Prompt, settings Settings, yield func(Output, error) bool) {
	sampler, err := sample.New(e.sampling(settings))
	if err != nil {
		yield(Output{}, err)
		return
	}
	sampler.Start(prompt.IDs)
	ctx, leave := context.WithCancel(ctx)
	defer leave()
	r := &reply{settings: settings, text: newText(e.files, prompt, settings.Stop)}
	r.job = newJob(ctx, prompt, settings, sampler, e.files.endsOf(prompt), e.Context())
	e.scheduler.submit(r.job)

	for r.summary.Finish == "" && err == nil {
		var token *Token
		if token, err = r.next(e); token == nil {
			continue
		}
		out := r.text.add(token)
		if out.Token = token; r.text.stopped() {
			r.summary.Finish = StopString
			leave()
		}
		if !yield(out, nil) {
			return
		}
	}
	leave()
	var last Output
	if err == nil {
		if last = r.text.end(); r.text.stopped() {
			r.summary.Finish = StopString
		}
	}
	last.Summary = &r.summary
	yield(last, err)
}

// next handles one message, and returns its token if it has one.
func (r *reply) next(e *Engine) (*Token, error) {
	m, err := r.job.mailbox.take(r.job.ctx, e.stopped)
	if err != nil {
		return nil, err
	}
	switch m := m.(type) {
	case progressed:
		return nil, guard(func() error { r.settings.Progress(int(m), r.job.prompt); return nil })
	case promptRead:
		r.summary.CachedTokens, r.summary.ReadTokens, r.summary.ReadTime = m.cached, r.job.prompt-m.cached, m.took
	case question:
		a, err := r.answer(m)
		if err != nil {
			return nil, err
		}
		r.job.answer.Store(a)
		e.scheduler.wake()
	case generated:
		if len(r.chosen) == 0 {
			r.first = m.at
		}
		r.chosen = append(r.chosen, m.ID)
		r.summary.Tokens, r.summary.DecodeTime = len(r.chosen), m.at.Sub(r.first)
		return &m.Token, nil
	case ended:
		r.summary.Finish = m.finish
		return nil, m.err
	}
	return nil, nil
}

func (r *reply) answer(q question) (*answer, error) {
	a := new(answer)
	err := guard(func() (err error) {
		if q.promptLogits != nil {
			err = r.settings.PromptLogits(q.promptLogits)
		}
		if q.logits != nil && err == nil {
			a.token, err = r.choose(q.logits)
		}
		return err
	})
	a.at = time.Now()
	return a, err
}

func (r *reply) choose(logits []float32) (*Token, error) {
	s := &r.settings
	if s.Hook != nil {
		if err := s.Hook(slices.Clip(r.chosen), logits); err != nil {
			return nil, err
		}
	}
	id, err := r.job.sampler.Next(logits)
	if err != nil {
		return nil, err
	}
	token := &Token{ID: id}
	if s.Logprobs || s.TopLogprobs > 0 {
		token.Logprob, token.Top = sample.Logprobs(logits, id, min(s.TopLogprobs, len(logits)))
	}
	return token, nil
}

// guard turns a panic in a function of the caller's into an error.
func guard(f func() error) (err error) {
	defer func() {
		if p := recover(); p != nil {
			err = errors.Errorf("a function of the request panicked: %v", p)
		}
	}()
	return f()
}
