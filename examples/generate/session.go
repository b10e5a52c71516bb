package main

import (
	"cmp"
	"context"
	_ "embed"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/examples/llm"
	"github.com/sluice/sluice/examples/llm/sample"
	"github.com/sluice/sluice/examples/llm/tokenizer"
	"github.com/sluice/sluice/internal/sys/tty"
	"github.com/sluice/sluice/moe/checkpoint"
	"github.com/sluice/sluice/ops"
)

//go:embed gopher-moe.gguf
var gopherMoE []byte

// A session is one run of the program. It opens things in the order of their
// cost, so that a mistake in the prompt shows before any weight is read.
type session struct {
	*options
	console
	started time.Time
	closers []func() error

	ckpt *checkpoint.Checkpoint
	name string

	tok      *tokenizer.Tokenizer // nil, with the reason in noText, if the model has none that we read
	noText   error
	ends     []int
	capacity int // the most tokens that the sequence may hold

	sampling sample.Config
	sampler  *sample.Sampler

	terminal              *tty.Reader // nil unless a chat's messages are typed
	logitsFile, traceFile *output     // nil unless asked for
	cutShort              bool        // an interrupt left the outputs without the whole prompt

	rt       *ops.Runtime
	seq      *llm.Sequence
	loadTime time.Duration
}

func newSession(opts *options, con console) *session {
	return &session{options: opts, console: con, started: time.Now()}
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
func (s *session) openModel() (err error) {
	path := s.model
	if path == "" {
		if path, err = s.unpackGopherMoE(); err != nil {
			return errors.Wrap(err, "unpacking the embedded model")
		}
	}
	if s.ckpt, err = checkpoint.Open(path); err != nil {
		return err
	}
	s.own(s.ckpt.Close)
	if _, err := s.ckpt.Decoder(); err != nil {
		return err
	}
	s.name = cmp.Or(s.ckpt.Config().Name, nameOf(s.ckpt.Path()))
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

// nameOf names a model by its path. The hub's cache keeps one in
// models--OWNER--NAME/snapshots/HASH.
func nameOf(path string) string {
	if repo, ok := strings.CutPrefix(filepath.Base(filepath.Join(path, "..", "..")), "models--"); ok {
		return strings.Replace(repo, "--", "/", 1)
	}
	return filepath.Base(path)
}

// unpackGopherMoE puts the embedded model in a file, for experts to stream from.
func (s *session) unpackGopherMoE() (string, error) {
	dir, err := os.MkdirTemp("", "sluice-")
	if err != nil {
		return "", err
	}
	s.own(func() error { return os.RemoveAll(dir) })
	path := filepath.Join(dir, "gopher-moe.gguf")
	return path, os.WriteFile(path, gopherMoE, 0o600)
}

// setCapacity sizes the context: -ctx or else wanted, within the model's own.
func (s *session) setCapacity(wanted int) {
	s.capacity = cmp.Or(s.context, wanted)
	if most := s.ckpt.Config().Context; most > 0 && s.given["ctx"] && s.context == 0 {
		s.capacity = most
	} else if most > 0 {
		s.capacity = min(s.capacity, most)
	}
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

func (s *session) openRuntime(extra ...ops.Option) (err error) {
	// Opening warns only of a build without CUDA, and the report names the device anyway.
	var level slog.LevelVar
	level.Set(slog.LevelError)
	warnings := slog.NewTextHandler(s.err, &slog.HandlerOptions{Level: &level})
	opts := slices.Concat(extra,
		[]ops.Option{ops.DeviceName(s.device), ops.Logger(slog.New(warnings)), ops.ShareThreads(s.shareThreads)},
		s.expertMemory.options(ops.ExpertMemory, ops.ExpertShare),
		s.hostMemory.options(ops.HostMemory, ops.HostShare))
	if s.exact {
		opts = append(opts, ops.Exact())
	}
	if s.directIO {
		opts = append(opts, ops.DirectIO())
	}
	if s.shareMisses {
		opts = append(opts, ops.ShareMisses())
	} else if s.given["share-misses"] {
		opts = append(opts, ops.NoShareMisses())
	}
	if s.rt, err = ops.NewRuntime(opts...); err != nil {
		return err
	}
	s.own(s.rt.Close)
	level.Set(slog.LevelWarn)
	return s.checkBudgets()
}

func (s *session) checkBudgets() error {
	if !s.expertMemory.bare && !s.hostMemory.bare {
		return nil
	}
	d, err := llm.Describe(s.rt, s.ckpt, llm.Options{Context: s.capacity})
	if err != nil {
		return err
	}
	return cmp.Or(s.expertMemory.check("-expert-memory", d.Plan.SlotBytes), s.hostMemory.check("-host-memory", d.Plan.SlotBytes))
}

// load reads the weights, and starts an empty sequence.
func (s *session) load(ctx context.Context) (err error) {
	if err := s.createOutputs(); err != nil {
		return err
	}
	var tracing []ops.Option
	if s.traceFile != nil {
		tracing = append(tracing, ops.TraceTo(s.traceFile, s.name))
	}
	if err := s.openRuntime(tracing...); err != nil {
		return err
	}
	bar := s.newProgress("loading")
	defer bar.clear()
	model, err := llm.LoadContext(ctx, s.rt, s.ckpt, llm.Options{Context: s.capacity, Progress: bar.update})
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
