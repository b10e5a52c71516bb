package ops

import (
	"slices"

	"github.com/pkg/errors"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/moe"
	"github.com/sluice/sluice/ops/internal/exec"
)

// ExpertTensors holds experts as float32 or float64 tensors, each stacked along its first dimension.
type ExpertTensors struct {
	Gate *tensor.Dense // (experts, width, hidden); nil for plain experts
	Up   *tensor.Dense // (experts, width, hidden)
	Down *tensor.Dense // (experts, hidden, width)
	// The biases are optional, and zero where nil: (experts, width) and (experts, hidden).
	GateBias, UpBias, DownBias *tensor.Dense

	Activation moe.Activation
}

// Layer describes a layer of a copy of the experts, for [Runtime.NewMoE]. Each token takes topK of
// them, weighted by a softmax over those, from the logits that router, of shape (experts, hidden),
// gives. Pass a nil router if routing will come from the graph. Change the result's Router for any
// other rule.
func (t ExpertTensors) Layer(router *tensor.Dense, topK int) (moe.Layer, error) {
	source, err := t.source()
	if err != nil {
		return moe.Layer{}, err
	}
	l := moe.Layer{
		Hidden: source.hidden, Experts: t.Up.Shape()[0], FFN: source.ffn, Source: source,
		Router: moe.Router{TopK: topK, Normalize: true},
	}
	if router != nil {
		values, err := copyFloats("the router", router, l.Experts, l.Hidden)
		if err != nil {
			return moe.Layer{}, err
		}
		if l.Router.Weight, err = moe.NewMatrix(l.Experts, l.Hidden, values); err != nil {
			return moe.Layer{}, err
		}
	}
	return l, nil
}

// Shared describes a copy of the one expert that the tensors hold, as a layer's shared expert.
func (t ExpertTensors) Shared() (*moe.Shared, error) {
	source, err := t.source()
	if err != nil {
		return nil, err
	}
	if n := t.Up.Shape()[0]; n != 1 {
		return nil, errors.Errorf("a layer has one shared expert, not %d: join them into one of their total width", n)
	}
	return &moe.Shared{FFN: source.ffn, Source: source}, nil
}

func (t ExpertTensors) source() (*tensorSource, error) {
	if t.Up == nil || t.Down == nil || t.Up.Dims() != 3 {
		return nil, errors.New("experts need Up, of shape (experts, width, hidden), and Down")
	}
	if t.Gate == nil && t.GateBias != nil {
		return nil, errors.New("experts have a GateBias but no Gate")
	}
	experts, width, hidden := t.Up.Shape()[0], t.Up.Shape()[1], t.Up.Shape()[2]
	s := &tensorSource{hidden: hidden, ffn: moe.FFN{
		Width: width, Plain: t.Gate == nil, Activation: t.Activation,
		Biased: t.GateBias != nil || t.UpBias != nil || t.DownBias != nil,
	}}
	for part, p := range []struct {
		name   string
		tensor *tensor.Dense
		shape  []int
	}{
		moe.Gate:     {"Gate", t.Gate, []int{experts, width, hidden}},
		moe.Up:       {"Up", t.Up, []int{experts, width, hidden}},
		moe.Down:     {"Down", t.Down, []int{experts, hidden, width}},
		moe.GateBias: {"GateBias", t.GateBias, []int{experts, width}},
		moe.UpBias:   {"UpBias", t.UpBias, []int{experts, width}},
		moe.DownBias: {"DownBias", t.DownBias, []int{experts, hidden}},
	} {
		if p.tensor == nil {
			s.parts[part] = make([]byte, experts*s.ffn.Size(hidden, moe.Part(part)))
			continue
		}
		values, err := copyFloats(p.name, p.tensor, p.shape...)
		if err != nil {
			return nil, err
		}
		s.parts[part] = exec.Bytes(values)
	}
	return s, nil
}

func copyFloats(what string, t *tensor.Dense, shape ...int) ([]float32, error) {
	if !slices.Equal(t.Shape(), shape) {
		return nil, errors.Errorf("%s has shape %v, but must have %v", what, t.Shape(), tensor.Shape(shape))
	}
	values, err := hostFloats(t)
	return slices.Clone(values), errors.Wrap(err, what)
}

// A tensorSource is a moe.Source in Go's memory.
type tensorSource struct {
	ffn    moe.FFN
	hidden int
	parts  [moe.Parts][]byte
}

func (s *tensorSource) ReadExpert(expert int, part moe.Part, offset int, dst []byte) error {
	copy(dst, s.parts[part][expert*s.ffn.Size(s.hidden, part)+offset:])
	return nil
}
