package main

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/examples/internal/cli"
	"github.com/sluice/sluice/examples/llm"
	"github.com/sluice/sluice/examples/llm/sample"
	"github.com/sluice/sluice/examples/llm/tokenizer"
	"github.com/sluice/sluice/internal/sys/tty"
	"github.com/sluice/sluice/ops"
)

// A session is one run of the program. It opens things in the order of their
// cost, so that a mistake in the prompt shows before any weight is read.
type session struct {
	*options
	cli.Console
	started time.Time
	closers []func() error

	ckpt *cli.Model

	tok      *tokenizer.Tokenizer // nil, with the reason in noText, if the model has none that we read
	noText   error
	ends     []int
	capacity int // the most tokens that the sequence may hold

	sampling sample.Config
	sampler  *sample.Sampler

	terminal              *tty.Reader // nil unless a chat's messages are typed
	logitsFile, traceFile *output     // nil unless asked for
	piped                 bool        // the prompt came from standard input
	cutShort              bool        // an interrupt left the outputs without the whole prompt

	rt       *ops.Runtime
	seq      *llm.Sequence
	loadTime time.Duration
}

func newSession(opts *options, con cli.Console) *session {
	return &session{options: opts, Console: con, started: time.Now()}
}

// own arranges for f to be called by close.
func (s *session) own(f func() error) { s.closers = append(s.closers, f) }

// close undoes everything, last first, and keeps the first error in *err.
func (s *session) close(err *error) {
	for _, f := range slices.Backward(s.closers) {
		*err = cmp.Or(*err, f())
	}
	*err = cmp.Or(*err, finishOutputs(*err == nil && !s.cutShort, s.logitsFile, s.traceFile))
}

// openModel reads the model's headers, its sampling settings and its tokenizer.
func (s *session) openModel(ctx context.Context) (err error) {
	if s.ckpt, err = s.Open(ctx, s.Console); err != nil {
		return err
	}
	s.own(s.ckpt.Close)
	if err := s.openSampler(); err != nil {
		return err
	}
	if s.tok, s.noText = tokenizer.Open(s.ckpt.Path()); s.noText == nil {
		s.ends = s.tok.Ends()
		return nil
	}
	s.ends, err = tokenizer.EndTokens(s.ckpt.Path())
	return err
}

// admit checks a prompt against the model, without its weights. Errors call it what.
func (s *session) admit(what string, ids []int) error {
	config := s.ckpt.Config()
	switch {
	case len(ids) == 0:
		return errors.Errorf("%s is empty", what)
	case config.Context > 0 && len(ids) > config.Context:
		return errors.Errorf("%s has %d tokens, but the model's context is %d", what, len(ids), config.Context)
	case len(ids) > s.capacity:
		return errors.Errorf("%s has %d tokens, but the context is %d: raise -ctx", what, len(ids), s.capacity)
	}
	for _, id := range ids {
		if config.Vocabulary > 0 && (id < 0 || id >= config.Vocabulary) {
			return errors.Errorf("token id %d is outside the vocabulary of %d tokens", id, config.Vocabulary)
		}
	}
	return nil
}

// load reads the weights, and starts an empty sequence.
func (s *session) load(ctx context.Context) (err error) {
	if err := s.createOutputs(); err != nil {
		return err
	}
	var tracing []ops.Option
	if s.traceFile != nil {
		tracing = append(tracing, ops.TraceTo(s.traceFile, s.ckpt.Name))
	}
	if err := s.openRuntime(tracing...); err != nil {
		return err
	}
	bar := s.NewProgress("loading")
	defer bar.Clear()
	model, err := llm.LoadContext(ctx, s.rt, s.ckpt.Checkpoint, llm.Options{Context: s.capacity, Progress: bar.Update})
	if ctx.Err() != nil {
		return errors.New("interrupted while loading")
	} else if err != nil {
		return err
	}
	if s.seq, err = model.NewSequence(); err != nil {
		return err
	}
	s.own(s.seq.Close)
	s.loadTime = time.Since(s.started)
	return nil
}

func (s *session) setCapacity(wanted int) { s.capacity = s.ckpt.Options(wanted).Context }

func (s *session) openRuntime(extra ...ops.Option) (err error) {
	if s.rt, err = s.ckpt.NewRuntime(s.Console, extra...); err == nil {
		s.own(s.rt.Close)
	}
	return err
}
