package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"io/fs"
	"math"
	"path/filepath"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/dustin/go-humanize/english"
	"github.com/pkg/errors"

	"github.com/sluice/sluice/examples/internal/cli"
	"github.com/sluice/sluice/examples/llm"
	"github.com/sluice/sluice/examples/llm/dataset"
	"github.com/sluice/sluice/examples/llm/engine"
	"github.com/sluice/sluice/moe/lora"
	"github.com/sluice/sluice/moe/train"
	"github.com/sluice/sluice/ops"
)

// A session is one run of the command on a language model.
type session struct {
	*options
	cli.Console
	progress

	ckpt              *cli.Model
	base              lora.Base
	store             *train.Store
	training, heldOut dataset.Set
	rt                *ops.Runtime
	trainer           *llm.Trainer
	curve             curve
	evaluated         bool          // since the last step
	learned           []llm.Example // at the last step

	owned []io.Closer // in the order in which they were opened
}

// prepare goes in the order of cost, so that a mistake shows before any weight is read. It checks the folder
// again once that is its own.
func (s *session) prepare(ctx context.Context) error {
	for _, stage := range []func(context.Context) error{s.openModel, s.openStore, s.checkFolder, s.readData, s.load, s.claimFolder, s.checkFolder} {
		if err := stage(ctx); err != nil {
			return err
		}
	}
	return nil
}

func (s *session) openModel(ctx context.Context) (err error) {
	if s.resume != "" {
		s.Adapter = "" // the save has gone on from it
	}
	if s.ckpt, err = s.Open(ctx, s.Console); err != nil {
		return err
	}
	s.own(s.ckpt)
	if s.base, err = llm.AdapterBase(s.ckpt.Checkpoint); err != nil {
		return err
	}
	if !strings.EqualFold(filepath.Ext(s.ckpt.Path()), ".gguf") {
		s.base.Name = s.Model
	}
	return nil
}

func (s *session) openStore(context.Context) error {
	model, err := fingerprint(s.ckpt.Checkpoint)
	if err != nil {
		return err
	}
	if s.resume != "" {
		return s.resumeStore(model)
	}
	var adapters lora.Adapters
	if start := s.ckpt.Adapter; start == nil {
		targets, err := s.base.Select(s.targetWords()...)
		if err != nil {
			return errors.Wrap(err, "-targets")
		}
		adapters = lora.New(targets, s.rank, s.alpha, s.seed)
	} else if adapters, s.base.Root = start.Adapters, start.Root; start.Dropout > 0 {
		s.Complain(errors.Errorf("training without the adapter's lora_dropout of %v, which Sluice lacks", start.Dropout))
	}
	if s.store, err = train.NewAdapters(s.work, s.newOptimizer(), adapters); err == nil {
		s.own(s.store)
	}
	s.progress = progress{Run: rand.Text(), Fingerprint: model, Root: s.base.Root, Started: time.Now()}
	return err
}

func (s *session) resumeStore(model string) (err error) {
	if s.store, err = train.Resume(s.work, filepath.Join(s.resume, stateFolder)); errors.Is(err, fs.ErrNotExist) {
		return errors.Errorf("%s holds no run to resume: to start one from an adapter, use -lora", s.resume)
	} else if err != nil {
		return err
	}
	s.own(s.store)
	if s.progress, err = s.restore(s.store.Note()); err != nil {
		return err
	}
	if s.Fingerprint != model {
		return errors.Errorf("the run in %s is for another model than %s", s.resume, s.Model)
	}
	s.base.Root = s.Root
	s.curve, err = readCurve(s.resume, s.store.Steps())
	return err
}

func (s *session) readData(ctx context.Context) error {
	files, err := engine.Inspect(s.ckpt.Checkpoint)
	if err != nil {
		return err
	}
	r := dataset.Reader{Text: files, Vocabulary: s.ckpt.Config().Vocabulary, Longest: s.ckpt.Options(math.MaxInt).Context, Piece: s.tokens, Now: s.Started}
	if s.training, err = s.read(ctx, r, "Training on", s.data); err != nil {
		return err
	}
	digest := s.training.Digest()
	if s.Data = cmp.Or(s.Data, digest); s.Data != digest {
		return errors.Errorf("the run in %s has other data than %s: to start another from its adapter, use -lora", s.resume, s.data)
	}
	if s.eval != "" {
		s.heldOut, err = s.read(ctx, r, "Holding out", s.eval)
	}
	return err
}

func (s *session) read(ctx context.Context, r dataset.Reader, purpose, path string) (dataset.Set, error) {
	set, err := r.Read(ctx, path)
	if err != nil {
		return set, err
	}
	n, size := len(set.Examples), dataset.Measure(set.Examples)
	kind := english.PluralWord(n, "example", "")
	if set.Plain {
		kind = english.PluralWord(n, "piece", "") + " of plain text"
	}
	_, err = fmt.Fprintf(s.Out, "%s %s %s: %s tokens, of which %s count.\n", purpose, comma(n), kind, comma(size.Tokens), comma(size.Counted))
	return set, err
}

func comma(n int) string { return humanize.Comma(int64(n)) }

func (s *session) load(ctx context.Context) (err error) {
	if s.rt, err = s.ckpt.NewRuntime(s.Console); err != nil {
		return err
	}
	s.own(s.rt)
	bar := s.NewProgress("loading")
	defer bar.Clear()
	model, err := llm.LoadContext(ctx, s.rt, s.ckpt.Checkpoint, llm.Options{
		Context:  max(dataset.Measure(s.training.Examples).Longest, dataset.Measure(s.heldOut.Examples).Longest),
		Adapters: s.store.Adapters(), TrainTokens: s.tokens, Progress: bar.Update,
	})
	if err != nil {
		return err
	}
	if s.trainer, err = model.NewTrainer(); err == nil {
		s.own(s.trainer)
	}
	return err
}
