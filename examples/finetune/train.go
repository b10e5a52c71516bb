package main

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"time"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/examples/llm"
	"github.com/sluice/sluice/examples/llm/dataset"
	"github.com/sluice/sluice/moe"
	"github.com/sluice/sluice/moe/train"
)

const (
	maxRefusals = 5                // of steps in a row, after which it is the model that is at fault, and not its batches
	saveAfter   = 10 * time.Minute // however few steps that is
)

var errDiverged = errors.New("the adapter has diverged, and is not saved: lower -rate")

// train takes steps until the last, or until ctx ends or one fails. A step that is cut short changes
// nothing, so those before it are saved, unless they have led astray.
func (s *session) train(ctx context.Context) error {
	first := s.store.Steps()
	err := s.loop(ctx)
	if interrupted := ctx.Err() != nil && errors.Is(err, ctx.Err()); interrupted {
		err = nil
	}
	if err != nil && s.store.Steps() == first || errors.Is(err, errDiverged) {
		return err
	}
	if saveErr := s.saveRun(ctx); saveErr != nil {
		return cmp.Or(err, saveErr)
	}
	_, printErr := fmt.Fprintf(s.Out, "Step %d is saved in %s.\n", s.store.Steps(), s.save)
	return cmp.Or(err, printErr)
}

func (s *session) loop(ctx context.Context) error {
	last, weights := s.lastStep(), 0
	for _, a := range s.store.Adapters() {
		weights += a.Experts * (a.Values(moe.AdapterA) + a.Values(moe.AdapterB))
	}
	fmt.Fprintf(s.Out, "Adapting %s with %s weights, on %s.\n", s.ckpt.Name, comma(weights), s.rt.Info().Name)
	if err := cmp.Or(s.store.SetClipNorm(s.clip), s.evaluate(ctx)); err != nil {
		return err
	}
	batches, saved, refusals := s.training.Batches(s.tokens, s.seed, s.Epoch), time.Now(), 0
	for !s.finished() {
		err := s.step(ctx, batches[min(s.Batch, len(batches)-1)], last)
		switch {
		case err == nil:
			refusals = 0
		case !errors.Is(err, train.ErrNotFinite):
			return errors.Wrapf(err, "step %d", s.store.Steps()+1)
		case refusals == maxRefusals-1:
			return errors.Wrapf(errDiverged, "%d batches in a row were refused", maxRefusals)
		default:
			refusals++
			fmt.Fprintf(s.Out, "step %d  skipped a batch that would overflow the adapter\n", s.store.Steps()+1)
		}
		if s.Batch++; s.Batch >= len(batches) {
			s.Epoch, s.Batch = s.Epoch+1, 0
			batches = s.training.Batches(s.tokens, s.seed, s.Epoch)
		}
		if due := s.store.Steps()%s.every == 0; err == nil && !s.finished() && (due || time.Since(saved) > saveAfter) {
			if err := s.report(ctx, due); err != nil {
				return err
			}
			saved = time.Now()
		}
	}
	return s.evaluate(ctx)
}

func (s *session) finished() bool {
	if s.end() == "steps" {
		return s.store.Steps() >= s.steps
	}
	return s.Epoch >= s.epochs
}

// lastStep is exact unless batches are skipped, or there are very many epochs.
func (s *session) lastStep() int {
	if s.end() == "steps" {
		return s.steps
	}
	last, batches := s.store.Steps()-s.Batch, 0
	for epoch := s.Epoch; epoch < min(s.epochs, s.Epoch+10); epoch++ {
		batches = len(s.training.Batches(s.tokens, s.seed, epoch))
		last += batches
	}
	return last + batches*max(s.epochs-s.Epoch-10, 0)
}

func (s *session) step(ctx context.Context, batch []llm.Example, last int) error {
	step, start := s.store.Steps()+1, time.Now()
	bar := s.NewProgress(fmt.Sprint("step ", step))
	loss, err := s.trainer.Backward(ctx, batch, bar.Update)
	if bar.Clear(); err == nil {
		err = cmp.Or(s.store.SetRate(s.rateAt(step)), s.store.Step())
	}
	if err != nil {
		s.store.Discard()
		return err
	}
	s.learned, s.evaluated = batch, false
	size, took := dataset.Measure(batch), time.Since(start)
	s.curve = append(s.curve, point{step: step, epoch: s.Epoch + 1, counted: size.Counted, rate: s.rateAt(step), loss: loss, heldOut: math.NaN()})
	fmt.Fprintf(s.Out, "step %*d/%d  loss %.4f  %.0f tok/s  %v left\n", len(fmt.Sprint(last)), step, last, loss,
		float64(size.Tokens)/took.Seconds(), (took * time.Duration(max(last-step, 0))).Round(time.Second))
	return nil
}

func (s *session) report(ctx context.Context, evaluate bool) error {
	if evaluate {
		if err := s.evaluate(ctx); err != nil {
			return err
		}
	}
	return s.saveRun(ctx)
}

// evaluate gives the present step its held-out loss, once.
func (s *session) evaluate(ctx context.Context) error {
	step := s.store.Steps()
	if s.eval == "" || s.evaluated {
		return nil
	}
	bar, sum, counted := s.NewProgress("evaluating"), 0.0, 0
	batches := s.heldOut.Batches(s.tokens, 0, 0)
	for i, batch := range batches {
		loss, err := s.trainer.Loss(ctx, batch, func(done, total int) { bar.Update(i*total+done, len(batches)*total) })
		if err != nil {
			bar.Clear()
			return errors.Wrap(err, "evaluating")
		}
		n := dataset.Measure(batch).Counted
		sum, counted = sum+loss*float64(n), counted+n
	}
	if bar.Clear(); !finite(sum) {
		return errors.Wrapf(errDiverged, "the held-out loss is %v", sum)
	}
	s.curve.at(step).heldOut, s.evaluated = sum/float64(counted), true
	fmt.Fprintf(s.Out, "step %d  held-out loss %.4f\n", step, s.curve.at(step).heldOut)
	return nil
}

func finite(x float64) bool { return math.Abs(x) <= math.MaxFloat64 }
