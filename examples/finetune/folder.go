package main

import (
	"context"
	"os"
	"path/filepath"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/examples/llm"
	"github.com/sluice/sluice/internal/sys/disk"
	"github.com/sluice/sluice/moe/lora"
)

// stateFolder, within a save, holds the store that a run resumes from.
const stateFolder = "training"

// checkFolder finds now what would have the first save refused.
func (s *session) checkFolder(context.Context) error {
	to, err := os.Stat(filepath.Join(s.save, stateFolder, "model.safetensors"))
	if err == nil {
		from, err := os.Stat(filepath.Join(s.resume, stateFolder, "model.safetensors"))
		if s.resume == "" || err != nil || !os.SameFile(from, to) {
			return errors.Errorf("%s holds a run already: go on with it with -resume, remove it, or save elsewhere", s.save)
		}
	}
	return errors.Wrap(lora.CheckFolder(s.save, s.Run), "-save")
}

// claimFolder makes the folder, proves that it takes files, and keeps other runs out of it until this one ends.
func (s *session) claimFolder(context.Context) error {
	state := filepath.Join(s.save, stateFolder)
	if err := os.MkdirAll(state, 0o777); err != nil {
		return errors.Wrap(err, "-save cannot be written to")
	}
	probe, err := disk.CreateScratch(s.save)
	if err != nil {
		return errors.Wrap(err, "-save cannot be written to")
	}
	defer probe.Close()
	lock, err := os.OpenFile(filepath.Join(state, "lock"), os.O_RDWR|os.O_CREATE, 0o666)
	if err != nil {
		return errors.Wrap(err, "-save cannot be written to")
	}
	s.own(lock)
	if locked, err := disk.TryLock(lock); err == nil && !locked { // where there are no locks, each save still checks
		return errors.Errorf("another run is using %s: save elsewhere", s.save)
	}
	return nil
}

// checkSound tries the last step's result on a few of its tokens: weights that are finite may yet be so
// large that the model is not. An interruption waits for it, as for the save.
func (s *session) checkSound(ctx context.Context) error {
	if s.learned == nil {
		return nil
	}
	const trialTokens = 8
	ids := s.learned[0].IDs
	loss, err := s.trainer.Loss(context.WithoutCancel(ctx), []llm.Example{{IDs: ids[:min(len(ids), trialTokens)]}}, nil)
	if err == nil && !finite(loss) {
		return errors.Wrapf(errDiverged, "after step %d the loss is %v", s.store.Steps(), loss)
	}
	return nil // a model that cannot run, as when its disk has gone, is no reason to lose the steps
}

// saveRun replaces one file after another, each whole. The store alone is what a run resumes from, so the
// curve, which can be cut back to it, goes before.
func (s *session) saveRun(ctx context.Context) error {
	s.Settings = s.kept()
	s.store.SetNote(s.note())
	for _, stage := range []func() error{
		func() error { return s.checkSound(ctx) },
		func() error { return lora.CheckFolder(s.save, s.Run) },
		func() error { return s.curve.write(s.save) },
		func() error { return s.store.Save(filepath.Join(s.save, stateFolder)) },
		func() error { return lora.Save(s.save, s.Run, s.base, s.store.Adapters()) },
	} {
		if err := stage(); err != nil {
			return err
		}
	}
	return nil
}
