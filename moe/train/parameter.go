package train

import (
	"fmt"
	"math"
	"slices"
	"sync"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/moe/train/internal/descent"
)

// A tiled is a parameter that is worked on a tile at a time, so that no pass needs more memory than
// a tile for each core.
type tiled[T descent.Float] struct {
	name   func() string
	slabs  int
	visit  func(slab int, f update[T]) // calls f for each of a slab's tiles
	update update[T]
	after  bounds // what check found
}

func (p *tiled[T]) gradientSquares() (float64, error) {
	squares := make([]float64, p.slabs)
	err := spread(p.slabs, func(slab int) error {
		p.visit(slab, func(_, grad []T, _ [][]T) { squares[slab] += descent.SumSquares(grad) })
		return nil
	})
	total := sum(squares)
	if err == nil && !finite(total) {
		err = p.refusal("the gradient of %s is")
	}
	return total, err
}

// check takes the step on a copy of each tile.
func (p *tiled[T]) check(scale float64) error {
	found := make([]bounds, p.slabs)
	err := spread(p.slabs, func(slab int) (err error) {
		s := takeScratch[T]()
		defer s.release()
		p.visit(slab, func(weights, grad []T, moments [][]T) {
			if err == nil {
				err = p.try(s, weights, s.scaled(grad, scale), moments, &found[slab])
			}
		})
		return err
	})
	for _, b := range found {
		p.after.include(b.weights, b.moments)
	}
	return err
}

func (p *tiled[T]) try(s *scratch[T], weights, grad []T, moments [][]T, found *bounds) error {
	if !allFinite(grad) {
		return p.refusal("the gradient of %s is")
	}
	newWeights, newMoments := s.copyOf(weights, moments)
	p.update(newWeights, grad, newMoments)
	for i, m := range newMoments {
		size, ok := staysFinite(moments[i], m)
		if found.include(0, size); !ok {
			return p.refusal("the optimiser's state for %s would be")
		}
	}
	size, ok := staysFinite(weights, newWeights)
	if found.include(size, 0); !ok {
		return p.refusal("the weights of %s would be")
	}
	return nil
}

func (p *tiled[T]) apply(scale float64) error {
	return spread(p.slabs, func(slab int) error {
		s := takeScratch[T]()
		defer s.release()
		p.visit(slab, func(weights, grad []T, moments [][]T) { p.update(weights, s.scaled(grad, scale), moments) })
		return nil
	})
}

func (p *tiled[T]) refusal(subject string) error {
	return errors.WithStack(fmt.Errorf("%s %w", fmt.Sprintf(subject, p.name()), ErrNotFinite))
}

func finite[T descent.Float](x T) bool { return math.Abs(float64(x)) <= math.MaxFloat64 }

func allFinite[T descent.Float](values []T) bool {
	return finite(descent.SumSquares(values)) || !slices.ContainsFunc(values, func(x T) bool { return !finite(x) })
}

// staysFinite returns the norm of after, and whether it is finite wherever before is.
func staysFinite[T descent.Float](before, after []T) (norm float64, ok bool) {
	if norm = math.Sqrt(descent.SumSquares(after)); finite(norm) {
		return norm, true
	}
	for i, x := range after {
		if !finite(x) && finite(before[i]) {
			return norm, false
		}
	}
	return norm, true
}

// scratch is one core's room for a tile.
type scratch[T descent.Float] struct {
	weights, grad []T
	moments       [2][]T
}

var scratches sync.Pool

func takeScratch[T descent.Float]() *scratch[T] {
	if s, ok := scratches.Get().(*scratch[T]); ok {
		return s
	}
	return new(scratch[T])
}

func (s *scratch[T]) release() { scratches.Put(s) }

func (s *scratch[T]) scaled(grad []T, scale float64) []T {
	if scale == 1 {
		return grad
	}
	s.grad = append(s.grad[:0], grad...)
	descent.Scale(s.grad, T(scale))
	return s.grad
}

func (s *scratch[T]) copyOf(weights []T, moments [][]T) ([]T, [][]T) {
	s.weights = append(s.weights[:0], weights...)
	for i, m := range moments {
		s.moments[i] = append(s.moments[i][:0], m...)
	}
	return s.weights, s.moments[:len(moments)]
}
