package train

import (
	"cmp"
	"io"
	"slices"
	"strconv"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/moe"
)

// A layer is one of a store's. Only its routed experts learn.
type layer struct {
	form   moe.Layer // without weights or sources
	prefix string    // of its tensors' names
	routed *experts  // optional
	shared *stack    // optional

	// These are small, and stay in memory. Those that the layer lacks have no Values.
	router, bias, selectionBias, expertScales, sharedGate Tensor
}

func (s *Store) placeLayer(form moe.Layer) {
	prefix := "blk." + strconv.Itoa(len(s.layers)) + "."
	l := &layer{
		form: form, prefix: prefix,
		router:        Tensor{Name: prefix + "ffn_gate_inp.weight", Shape: []int{form.Experts, form.Hidden}},
		bias:          Tensor{Name: prefix + "ffn_gate_inp.bias", Shape: []int{form.Experts}},
		selectionBias: Tensor{Name: prefix + "exp_probs_b.bias", Shape: []int{form.Experts}},
		expertScales:  Tensor{Name: prefix + "exp_scales.weight", Shape: []int{form.Experts}},
		sharedGate:    Tensor{Name: prefix + "ffn_gate_inp_shexp.weight", Shape: []int{1, form.Hidden}},
	}
	owner := ""
	if form.Experts > 0 {
		routed := placeStack(&s.work, prefix, "_exps", form.FFN, form.Hidden, form.Experts)
		l.routed, owner = placeExperts(routed, prefix+"exps", s.rule, s.gate), "_shexp"
	}
	if form.Shared != nil {
		l.shared = placeStack(&s.work, prefix, owner, form.Shared.FFN, form.Hidden)
	}
	s.layers = append(s.layers, l)
}

func (l *layer) small() []*Tensor {
	return []*Tensor{&l.router, &l.bias, &l.selectionBias, &l.expertScales, &l.sharedGate}
}

// fill copies the weights of the layer that this one was placed for.
func (l *layer) fill(m moe.Layer) (err error) {
	if m.Shared != nil {
		l.sharedGate.Values, err = readMatrix(m.Shared.Gate)
		if err = cmp.Or(err, l.shared.fill(m.Shared.Source, m.Shared.FFN)); err != nil {
			return errors.Wrap(err, "shared expert")
		}
	}
	if m.Experts == 0 {
		return nil
	}
	l.bias.Values, l.selectionBias.Values = slices.Clone(m.Router.Bias), slices.Clone(m.Router.SelectionBias)
	l.expertScales.Values = slices.Clone(m.Router.ExpertScales)
	if l.router.Values, err = readMatrix(m.Router.Weight); err != nil {
		return errors.Wrap(err, "router")
	}
	return l.routed.fill(m.Source, m.FFN)
}

func readMatrix(m moe.Matrix) ([]float32, error) {
	if m.Data == nil {
		return nil, nil
	}
	values := make([]float32, m.Rows*m.Cols)
	return values, decode(values, m.Type, func(offset int, dst []byte) error {
		_, err := io.ReadFull(io.NewSectionReader(m.Data, int64(offset), int64(len(dst))), dst)
		return errors.WithStack(err)
	})
}

func (l *layer) describe() moe.Layer {
	m := l.form
	if l.routed != nil {
		m.Source, m.Router.Weight = l.routed, l.router.matrix()
		m.Router.Bias, m.Router.SelectionBias = slices.Clone(l.bias.Values), slices.Clone(l.selectionBias.Values)
		m.Router.ExpertScales = slices.Clone(l.expertScales.Values)
	}
	if l.shared != nil {
		m.Shared = &moe.Shared{FFN: m.Shared.FFN, Source: l.shared, Gate: l.sharedGate.matrix()}
	}
	return m
}

// matrix returns one of a layer's small tensors as a matrix, which is zero if the layer lacks it.
func (t Tensor) matrix() moe.Matrix {
	m, _ := moe.NewMatrix(t.Shape[0], t.Shape[1], t.Values) // its shape is known to be valid
	return m
}
