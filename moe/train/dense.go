package train

import (
	"cmp"
	"slices"
	"unicode/utf8"

	"github.com/pkg/errors"
)

// A Tensor is a parameter that is not an expert, and that stays in the caller's memory. Package ops
// makes them from Gorgonia's nodes.
type Tensor struct {
	Name   string // how it is known from step to step, and in a save
	Shape  []int
	Values []float32
	Grad   []float32 // only [Store.Step] needs it
}

// A history is what a store knows of a Tensor that it has stepped, or found in a save.
type history struct {
	shape   []int
	saved   []float32 // its values, until they are restored
	steps   [1]int64
	moments [][]float32 // nil before its first step
}

// Limits on a Tensor, within those of a safetensors header.
const maxNameBytes, maxRank = 256, 8

// checkDense holds tensors to their shapes, and to what the store knows by their names. What could not be
// saved is refused at its first step.
func (s *Store) checkDense(dense []Tensor) error {
	seen := make(map[string]Tensor, len(dense))
	for _, t := range dense {
		size := 1.0 // which cannot overflow
		for _, n := range t.Shape {
			size *= float64(max(n, 0))
		}
		switch h := s.dense[t.Name]; {
		case t.Name == "" || len(t.Name) > maxNameBytes || !utf8.ValidString(t.Name):
			return errors.Errorf("a tensor needs a name of up to %d bytes of UTF-8, not %.64q", maxNameBytes, t.Name)
		case len(t.Shape) > maxRank:
			return errors.Errorf("tensor %q has %d dimensions, and the limit is %d", t.Name, len(t.Shape), maxRank)
		case seen[t.Name].Values != nil:
			return errors.Errorf("two tensors are named %q", t.Name)
		case size == 0 || size != float64(len(t.Values)):
			return errors.Errorf("tensor %q has shape %v and %d values", t.Name, t.Shape, len(t.Values))
		case h != nil && !slices.Equal(h.shape, t.Shape):
			return errors.Errorf("tensor %q has shape %v, but was trained with %v", t.Name, t.Shape, h.shape)
		}
		seen[t.Name] = t
	}
	for _, l := range s.layers {
		for _, own := range l.small() {
			if t, ok := seen[own.Name]; ok && len(own.Values) > 0 && !slices.Equal(t.Shape, own.Shape) {
				return errors.Errorf("tensor %q has shape %v, but the layer's has %v", t.Name, t.Shape, own.Shape)
			}
		}
	}
	return nil
}

// checkRestored refuses tensors that would go on from other values than those in the resumed save.
func (s *Store) checkRestored(dense []Tensor) error {
	for _, t := range dense {
		if h := s.dense[t.Name]; h != nil && h.saved != nil {
			return errors.Errorf("tensor %q is in the save that was resumed: call Restore first", t.Name)
		}
	}
	return nil
}

func checkGradients(dense []Tensor) error {
	for _, t := range dense {
		if len(t.Grad) != len(t.Values) {
			return errors.Errorf("tensor %q has %d values, and a gradient of %d: a node needs gorgonia.Grad and BindDualValues",
				t.Name, len(t.Values), len(t.Grad))
		}
	}
	return nil
}

func (s *Store) stepDense(t Tensor) error {
	h := s.dense[t.Name]
	if h == nil {
		h = &history{shape: slices.Clone(t.Shape)}
		s.dense[t.Name] = h
	}
	for len(h.moments) < len(s.rule.moments()) {
		h.moments = append(h.moments, make([]float32, len(t.Values)))
	}
	h.steps[0]++
	apply := s.rule.update(h.steps[0])
	return spread(ceilDiv(len(t.Values), slabValues), func(slab int) error {
		lo, hi := slab*slabValues, min((slab+1)*slabValues, len(t.Values))
		moments := make([][]float32, len(h.moments))
		for i, m := range h.moments {
			moments[i] = m[lo:hi]
		}
		apply(t.Values[lo:hi], t.Grad[lo:hi], moments)
		return nil
	})
}

// Restore overwrites the Values of each tensor with those saved under its name. It does so once,
// after [Resume]. If any of them is not in the save, it changes none.
func (s *Store) Restore(dense ...Tensor) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := cmp.Or(s.err, s.checkDense(dense)); err != nil {
		return err
	}
	for _, t := range dense {
		if h := s.dense[t.Name]; h == nil || h.saved == nil {
			return errors.Errorf("tensor %q is not in a save that was resumed, or has been restored already", t.Name)
		}
	}
	for _, t := range dense {
		h := s.dense[t.Name]
		copy(t.Values, h.saved)
		h.saved = nil
	}
	return nil
}
