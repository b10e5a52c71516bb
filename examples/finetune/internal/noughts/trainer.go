// Package noughts is finetune's demonstration of trainable experts. A small model learns to tell who wins a
// noughts-and-crosses position with perfect play, and is tested on positions that it has never seen.
package noughts

import (
	"cmp"
	"context"
	"fmt"
	"io"

	"github.com/dustin/go-humanize"
	"github.com/pkg/errors"

	"github.com/sluice/sluice/moe/train"
	"github.com/sluice/sluice/ops"
)

const (
	reportEvery = 100 // steps
	maxAttempts = 5   // at one step, after which it is the model that is at fault, and not its batches
)

// rate falls with the step, whatever step the run is to stop at.
func rate(step int) float64 { return 0.01 / (1 + float64(step)/200) }

// Options are finetune's flags of the same names.
type Options struct {
	Steps                      int
	Resident, Clip             float64
	Device, Save, Resume, Work string
}

type trainer struct {
	Options
	out               io.Writer
	store             *train.Store
	learner, examiner *graph
	training, heldOut []position
}

// Run trains until the last step, or until ctx ends.
func Run(ctx context.Context, o Options, out io.Writer) (err error) {
	if o.Steps < 0 {
		return errors.Errorf("-steps cannot be %d", o.Steps)
	}
	t := &trainer{Options: o, out: out}
	if t.store, err = openStore(o); err != nil {
		return err
	}
	defer t.store.Close()
	if o.Clip != 0 {
		if err := t.store.SetClipNorm(o.Clip); err != nil {
			return errors.Wrap(err, "-clip")
		}
	}
	rt, err := ops.NewRuntime(ops.DeviceName(o.Device), ops.ExpertShare(o.Resident))
	if err != nil {
		return err
	}
	defer rt.Close()
	if err := t.prepare(rt); err != nil {
		return err
	}

	fmt.Fprintf(out, "Learning who wins at noughts and crosses from %d positions, with %d held out.\n", len(t.training), len(t.heldOut))
	if err := t.loop(ctx); err != nil {
		return err
	}
	stats := rt.Stats()
	_, err = fmt.Fprintf(out, "On %s, %s of experts passed through an arena of %s.\n",
		rt.Info().Name, humanize.IBytes(uint64(stats.Cache.BytesLoaded)), humanize.IBytes(uint64(stats.ArenaBytes)))
	return err
}

func openStore(o Options) (*train.Store, error) {
	if o.Resume == "" {
		return newStore(o.Work)
	}
	store, err := train.Resume(o.Work, o.Resume)
	if err == nil && (len(store.Layers()) != depth || store.Layers()[0].Hidden != hidden) {
		return nil, cmp.Or(store.Close(), errors.Errorf("%s holds a save of another program's model", o.Resume))
	}
	return store, err
}

func (t *trainer) prepare(rt *ops.Runtime) error {
	t.training, t.heldOut = positions()
	m, err := newModel(rt, t.store)
	if err != nil {
		return err
	}
	if t.learner, err = m.build(batchSize, true); err != nil {
		return err
	}
	if t.examiner, err = m.build(len(t.heldOut), false); err != nil || t.Resume == "" {
		return err
	}
	return t.withParameters(t.store.Restore)
}

// withParameters calls f with the parameters that are not experts.
func (t *trainer) withParameters(f func(...train.Tensor) error) error {
	parameters, err := ops.Tensors(t.learner.parameters...)
	if err != nil {
		return err
	}
	return f(parameters...)
}

// loop looks at ctx between steps, so that the last is whole and can be saved.
func (t *trainer) loop(ctx context.Context) error {
	uninterrupted := context.WithoutCancel(ctx)
	var losses []float32
	for {
		last := t.store.Steps() >= t.Steps || ctx.Err() != nil
		if last || losses == nil || t.store.Steps()%reportEvery == 0 {
			if err := t.report(uninterrupted, losses); err != nil || last {
				return err
			}
			losses = make([]float32, 0, reportEvery)
		}
		if err := t.step(uninterrupted); err != nil {
			return errors.Wrapf(err, "step %d", t.store.Steps()+1)
		}
		losses = append(losses, t.learner.loss.Data().(float32))
	}
}

// step skips a batch whose step is refused, and tries another.
func (t *trainer) step(ctx context.Context) error {
	step := t.store.Steps()
	for attempt := range maxAttempts {
		if err := cmp.Or(t.store.SetRate(rate(step)), t.learner.run(ctx, batch(t.training, step, attempt))); err != nil {
			return err
		}
		if err := t.withParameters(t.stepOrDiscard); !errors.Is(err, train.ErrNotFinite) {
			return err
		}
		fmt.Fprintf(t.out, "step %4d  skipped a batch that would overflow the model\n", step+1)
	}
	return errors.Errorf("the model has diverged, and is not saved: %d batches in a row were refused", maxAttempts)
}

func (t *trainer) stepOrDiscard(parameters ...train.Tensor) error {
	err := t.store.Step(parameters...)
	if err != nil {
		t.store.Discard(parameters...)
	}
	return err
}

// report saves, and prints the mean of the losses since the last report and the accuracy now.
func (t *trainer) report(ctx context.Context, losses []float32) error {
	accuracy, err := t.examiner.accuracy(ctx, t.heldOut)
	if err == nil && t.Save != "" {
		err = t.withParameters(func(parameters ...train.Tensor) error { return t.store.Save(t.Save, parameters...) })
	}
	if err != nil {
		return err
	}
	loss, sum := "", float32(0)
	for _, l := range losses {
		sum += l
	}
	if len(losses) > 0 {
		loss = fmt.Sprintf("loss %.4f", sum/float32(len(losses)))
	}
	_, err = fmt.Fprintf(t.out, "step %4d  %-11s  held-out accuracy %.1f%%\n", t.store.Steps(), loss, 100*accuracy)
	return err
}
