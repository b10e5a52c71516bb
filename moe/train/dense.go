package train

import (
	"cmp"
	"slices"
	"strconv"
	"unicode/utf8"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/format/safetensors"
	"github.com/sluice/sluice/moe/train/internal/descent"
)

// A history is what a store knows of a Tensor that it has stepped, or found in a save.
type history struct {
	dtype   safetensors.DType
	shape   []int
	saved   []byte // its values, until they are restored
	steps   [1]int64
	moments [][]byte // nil before its first step
}

// alignedBytes returns n bytes that can be cast to any type.
func alignedBytes(n int) []byte { return cast[byte](make([]float64, ceilDiv(n, 8)))[:n] }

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
		values, _ := t.lengths()
		switch h := s.dense[t.Name]; {
		case t.Name == "" || len(t.Name) > maxNameBytes || !utf8.ValidString(t.Name):
			return errors.Errorf("a tensor needs a name of up to %d bytes of UTF-8, not %.64q", maxNameBytes, t.Name)
		case len(t.Shape) > maxRank:
			return errors.Errorf("tensor %q has %d dimensions, and the limit is %d", t.Name, len(t.Shape), maxRank)
		case seen[t.Name].Name != "":
			return errors.Errorf("two tensors are named %q", t.Name)
		case t.Values != nil && t.Values64 != nil:
			return errors.Errorf("tensor %q has both Values and Values64", t.Name)
		case size == 0 || size != float64(values):
			return errors.Errorf("tensor %q has shape %v and %d values", t.Name, t.Shape, values)
		case h != nil && h.dtype != t.dtype():
			return errors.Errorf("tensor %q is %s, but was trained as %s", t.Name, t.dtype(), h.dtype)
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
		if values, grad := t.lengths(); grad != values {
			return errors.Errorf("tensor %q has %d values, and a gradient of %d: a node needs gorgonia.Grad and BindDualValues",
				t.Name, values, grad)
		}
	}
	return nil
}

// readyFor returns h if t has taken a step before, and otherwise a history for its first.
func (h *history) readyFor(t Tensor, r rule) *history {
	if h != nil && h.steps[0] > 0 {
		return h
	}
	h = &history{dtype: t.dtype(), shape: slices.Clone(t.Shape)}
	for range r.moments() {
		h.moments = append(h.moments, alignedBytes(len(t.bytes())))
	}
	return h
}

// due returns t as a parameter. The caller may have changed its values, so it keeps no bounds.
func (h *history) due(t Tensor, r rule) parameter {
	if t.Values64 != nil {
		return denseParameter(t.Name, t.Values64, t.Grad64, h, r)
	}
	return denseParameter(t.Name, t.Values, t.Grad, h, r)
}

func denseParameter[T descent.Float](name string, values, grad []T, h *history, r rule) parameter {
	return &tiled[T]{
		name:   func() string { return "tensor " + strconv.Quote(name) },
		slabs:  ceilDiv(len(values), tileValues),
		update: newUpdate[T](r, h.steps[0]+1),
		visit: func(slab int, f update[T]) {
			lo, hi := slab*tileValues, min((slab+1)*tileValues, len(values))
			moments := make([][]T, len(h.moments))
			for i, m := range h.moments {
				moments[i] = cast[T](m)[lo:hi]
			}
			f(values[lo:hi], grad[lo:hi], moments)
		},
	}
}

// Restore overwrites the values of each tensor with those saved under its name. It does so once,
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
		copy(t.bytes(), h.saved)
		h.saved = nil
	}
	return nil
}
