package train

import (
	"cmp"
	"math"

	"github.com/pkg/errors"
)

// ErrNotFinite is matched by the error for a step, or a save, that was refused because of a NaN or an
// infinity. Nothing has changed: call [Store.Discard], and go on with another batch.
var ErrNotFinite = errors.New("not finite")

// A parameter is an array of weights that is due a step: one part of an expert, or a Tensor.
//
// There may be no room for a second copy of the weights, so a step cannot be undone. It first asks
// every parameter whether the result will be finite, and only then changes any.
type parameter interface {
	// gradientSquares returns the square of the gradient's norm.
	gradientSquares() (float64, error)
	// check returns an error unless the step, with the gradient times scale, keeps finite all weights
	// and moments that are. It changes nothing.
	check(scale float64) error
	// apply takes the step that was checked.
	apply(scale float64) error
}

// Step updates the experts that have seen tokens since the last step, by the sum of the gradients of
// all backward passes since. It also updates the given tensors in place, and zeroes their gradients.
// It refuses, with [ErrNotFinite], to make any weight or moment a NaN or an infinity.
//
// After an error nothing has changed, unless the working file's disk failed. Then the store refuses
// all further use, and training goes on from a save.
func (s *Store) Step(dense ...Tensor) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := cmp.Or(s.err, s.checkDense(dense), s.checkRestored(dense), checkGradients(dense)); err != nil {
		return err
	}
	s.gate.exclude()
	defer func() { s.gate.admit(s.err) }()
	for name, e := range s.trainable {
		if err := e.ready(); err != nil {
			return errors.Wrapf(err, "%s cannot take a step", name)
		}
	}
	switch err := guard(func() error { return s.update(dense) }); {
	case errors.Is(err, ErrNotFinite):
		return errors.Wrapf(err, "step %d is refused, so call Discard and go on with another batch", s.Steps()+1)
	case err != nil:
		s.err = errors.Wrapf(err, "step %d was left half done, so resume from a save", s.Steps()+1)
		return s.err
	}
	s.discard(dense)
	s.steps.Add(1)
	return nil
}

func (s *Store) update(dense []Tensor) error {
	var due []parameter
	for _, e := range s.trainable {
		due = e.appendDue(due, s.rule)
	}
	parts, histories := len(due), make([]*history, len(dense))
	for i, t := range dense {
		histories[i] = s.dense[t.Name].readyFor(t, s.rule)
		due = append(due, histories[i].due(t, s.rule))
	}

	scale, err := clipScale(due, s.rule.ClipNorm)
	if err == nil {
		err = spread(len(due), func(i int) error { return due[i].check(scale) })
	}
	if err == nil {
		err = spread(parts, func(i int) error { return due[i].apply(scale) })
	}
	for i := parts; i < len(due) && err == nil; i++ { // in turn, since tied tensors share their values
		err = due[i].apply(scale)
	}
	if err != nil {
		return err
	}

	for _, e := range s.trainable {
		e.stepped()
	}
	for i, h := range histories {
		h.steps[0]++
		s.dense[dense[i].Name] = h
	}
	return nil
}

// clipScale returns the factor that brings the norm of all gradients together within a limit, if
// that is not zero. It sums in a fixed order, so the count of cores changes no bit.
func clipScale(due []parameter, limit float64) (float64, error) {
	if limit == 0 {
		return 1, nil
	}
	squares := make([]float64, len(due))
	err := spread(len(due), func(i int) (err error) {
		squares[i], err = due[i].gradientSquares()
		return err
	})
	return min(limit/math.Sqrt(sum(squares)), 1), err
}

func sum(values []float64) (total float64) {
	for _, v := range values {
		total += v
	}
	return total
}
