package moe

import (
	"cmp"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/kernel"
)

// Validate reports the first thing that keeps the layer from running, if there is one.
func (l Layer) Validate() error {
	switch {
	case l.Experts < 0 || l.Experts > kernel.MaxExperts:
		return errors.Errorf("a layer has at most %d experts, not %d", kernel.MaxExperts, l.Experts)
	case l.Experts == 0 && l.Shared == nil:
		return errors.New("the layer has no experts, routed or shared")
	}
	if l.Shared != nil {
		if err := l.Shared.validate(l.Hidden); err != nil {
			return errors.Wrap(err, "shared expert")
		}
	}
	if l.Experts == 0 {
		return nil
	}
	return cmp.Or(
		errors.Wrap(l.FFN.validate(l.Hidden, l.Source, checkFormat), "experts"),
		errors.Wrap(l.Router.validate(l.Hidden, l.Experts), "router"),
	)
}

func (s *Shared) validate(hidden int) error {
	return cmp.Or(s.FFN.validate(hidden, s.Source, checkJoined), errors.Wrap(checkOptional(s.Gate, 1, hidden), "gate"))
}

func (f FFN) validate(hidden int, source Source, checkMatrix func(t Type, rows, cols int) error) error {
	switch {
	case source == nil:
		return errors.New("there is no Source")
	case f.Activation < SiLU || f.Activation > ClampedSiLU:
		return errors.Errorf("activation %d is unknown", f.Activation)
	case f.Activation == ClampedSwiGLU && (f.Plain || !(f.Limit > 0) || !(f.Alpha > 0)):
		return errors.New("ClampedSwiGLU needs a gate, and a positive Alpha and Limit")
	case f.Activation == ClampedSiLU && (f.Plain || !(f.Limit > 0)):
		return errors.New("ClampedSiLU needs a gate and a positive Limit")
	}
	if !f.Plain {
		if err := checkMatrix(f.Gate, f.Width, hidden); err != nil {
			return errors.Wrap(err, "gate")
		}
	}
	return cmp.Or(
		errors.Wrap(checkMatrix(f.Up, f.Width, hidden), "up"),
		errors.Wrap(checkMatrix(f.Down, hidden, f.Width), "down"),
	)
}

func (r Router) validate(hidden, experts int) error {
	switch {
	case r.TopK < 1 || r.TopK > min(experts, kernel.MaxTopK):
		return errors.Errorf("top-k is %d, but must be from 1 to %d", r.TopK, min(experts, kernel.MaxTopK))
	case r.Scoring < Softmax || r.Scoring > SqrtSoftplus:
		return errors.Errorf("scoring %d is unknown", r.Scoring)
	case len(r.Bias) != 0 && len(r.Bias) != experts:
		return errors.Errorf("the bias has %d values for %d experts", len(r.Bias), experts)
	case len(r.SelectionBias) != 0 && len(r.SelectionBias) != experts:
		return errors.Errorf("the selection bias has %d values for %d experts", len(r.SelectionBias), experts)
	case len(r.ExpertScales) != 0 && len(r.ExpertScales) != experts:
		return errors.Errorf("there are %d scales for %d experts", len(r.ExpertScales), experts)
	}
	return cmp.Or(r.validateGroups(experts), checkOptional(r.Weight, experts, hidden))
}

func (r Router) validateGroups(experts int) error {
	if r.Groups <= 1 {
		return nil
	}
	size := experts / r.Groups
	switch {
	case experts%r.Groups != 0:
		return errors.Errorf("%d experts do not form %d equal groups", experts, r.Groups)
	case r.GroupBest < 1 || r.GroupBest > min(2, size):
		return errors.Errorf("groups of %d cannot be ranked by their best %d", size, r.GroupBest)
	case r.TopGroups < 1 || r.TopGroups > r.Groups || r.TopGroups*size < r.TopK:
		return errors.Errorf("the best %d of %d groups of %d cannot supply %d experts", r.TopGroups, r.Groups, size, r.TopK)
	}
	return nil
}

// checkOptional accepts the zero Matrix, or a valid one of the given shape.
func checkOptional(m Matrix, rows, cols int) error {
	switch {
	case m.Data == nil && m.Rows == 0 && m.Cols == 0:
		return nil
	case m.Rows != rows || m.Cols != cols:
		return errors.Errorf("the matrix is %d×%d, but must be %d×%d", m.Rows, m.Cols, rows, cols)
	}
	return m.Validate()
}
