package main

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/examples/internal/cli"
	"github.com/sluice/sluice/examples/llm"
	"github.com/sluice/sluice/examples/llm/engine"
	"github.com/sluice/sluice/examples/llm/sample"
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

	ckpt     *cli.Model
	files    *engine.Files
	sampling sample.Config
	loading  llm.Options // its Context is the most tokens that a prompt and its reply may have

	terminal              *tty.Reader // nil unless a chat's messages are typed
	logitsFile, traceFile *output     // nil unless asked for
	prompted              bool        // the prompt is the user's, by any means
	cutShort              bool        // an interrupt left the outputs without the whole prompt

	rt       *ops.Runtime
	engine   *engine.Engine
	loadTime time.Duration
}

func newSession(opts *options, con cli.Console) *session {
	return &session{options: opts, Console: con, started: time.Now(), prompted: opts.Given("prompt")}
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

// openModel reads the model's headers, its tokenizer and its sampling settings, over which go the flags.
func (s *session) openModel(ctx context.Context) (err error) {
	if s.ckpt, err = s.Open(ctx, s.Console); err != nil {
		return err
	}
	s.own(s.ckpt.Close)
	if s.files, err = s.ckpt.Inspect(s.Console); err != nil {
		return err
	}
	declared, _ := s.files.Sampling()
	s.sampling = s.overrides.apply(declared)
	return errors.Wrapf(s.sampling.Check(), "%s declares a bad sampling setting, which its flag can override", s.ckpt.Path())
}

// admit checks a prompt against the model, without its weights. Errors call it what.
func (s *session) admit(what string, ids []int) error {
	config := s.ckpt.Config()
	switch {
	case len(ids) == 0:
		return errors.Errorf("%s is empty", what)
	case config.Context > 0 && len(ids) > config.Context:
		return errors.Errorf("%s has %d tokens, but the model's context is %d", what, len(ids), config.Context)
	case len(ids) > s.loading.Context:
		return errors.Errorf("%s has %d tokens, but the context is %d: raise -ctx", what, len(ids), s.loading.Context)
	}
	for _, id := range ids {
		if config.Vocabulary > 0 && (id < 0 || id >= config.Vocabulary) {
			return errors.Errorf("token id %d is outside the vocabulary of %d tokens", id, config.Vocabulary)
		}
	}
	return nil
}

func (s *session) openRuntime(extra ...ops.Option) (err error) {
	if s.rt, err = s.ckpt.NewRuntime(s.Console, extra...); err == nil {
		s.own(s.rt.Close)
	}
	return err
}

// load reads the weights, and starts the engine.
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
	if s.engine, err = s.Load(ctx, s.rt, s.files, engine.Options{Model: s.loading, Batch: 1}); err != nil {
		return err
	}
	s.own(s.engine.Close)
	s.loadTime = time.Since(s.started)
	return nil
}
