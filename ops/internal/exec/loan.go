package exec

import (
	"slices"

	"github.com/sluice/sluice/moe"
)

// A trainable is the source of a layer or an adapter that learns. Its address is its identity.
type trainable struct{ moe.TrainableSource }

// trainableOf returns nil for a source that is frozen.
func trainableOf(source moe.Source) *trainable {
	if t, ok := source.(moe.TrainableSource); ok {
		return &trainable{t}
	}
	return nil
}

// A loan is a run's hold on a trainable source, which keeps it from being updated.
type loan struct {
	of       *trainable
	backward bool // a backward pass has begun
}

// hold keeps t as it is until the run ends. It returns nil if t is, or the run has failed.
func (r *Run) hold(t *trainable) *loan {
	if t == nil || r.err != nil {
		return nil
	}
	if i := slices.IndexFunc(r.loans, func(held *loan) bool { return held.of == t }); i >= 0 {
		return r.loans[i]
	}
	if !r.ok(t.BeginRun(len(r.loans) > 0)) {
		return nil
	}
	held := &loan{of: t}
	r.loans = append(r.loans, held)
	r.AtEnd(func(bool) {
		if held.backward {
			t.EndRun(r.err)
		} else {
			t.EndRun(nil)
		}
	})
	return held
}

// beginBackward notes that if the run fails from here on, t's gradients are incomplete.
func (r *Run) beginBackward(t *trainable) {
	if held := r.hold(t); held != nil {
		held.backward = true
	}
}
