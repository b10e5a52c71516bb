package checkpoint

import (
	"cmp"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/moe"
)

// A layer is a moe.Layer whose router's vectors have yet to be read.
type layer struct {
	moe.Layer
	bias, selectionBias, scales *tensor // optional
}

// Layers returns how many layers the model has, dense ones included.
func (c *Checkpoint) Layers() int { return len(c.layers) }

// Layer describes the feed-forward part of layer i, counting from zero. A dense one has no routed
// experts, only a shared one. Its sources are each a [moe.FileSource] and a [moe.CheckedSource], and
// read from the checkpoint's files for as long as those are open.
//
// Gemma's router does not read what its experts do, so its layers have no Router.Weight and no shared
// expert: those are among the [Checkpoint.Weights].
func (c *Checkpoint) Layer(i int) (moe.Layer, error) {
	if i < 0 || i >= len(c.layers) {
		return moe.Layer{}, errors.Errorf("there is no layer %d: the model's are 0 to %d", i, len(c.layers)-1)
	}
	l := c.layers[i]
	if l.Shared != nil {
		l.Shared = new(*l.Shared)
	}
	var err, selectionErr, scalesErr error
	l.Router.Bias, err = l.bias.floats()
	l.Router.SelectionBias, selectionErr = l.selectionBias.floats()
	l.Router.ExpertScales, scalesErr = l.scales.floats()
	return l.Layer, cmp.Or(err, selectionErr, scalesErr)
}

// bind completes a blueprint with the tensors of layer i, and reads none of them.
func (c *Checkpoint) bind(i int, b blueprint) (layer, error) {
	l := layer{Layer: b.Layer}
	f := &finder{tensors: &c.tensors, prefix: layerPrefix(i), hidden: l.Hidden}
	owner := denseOwner
	if l.Experts > 0 {
		owner = sharedOwner
		if !b.routerless {
			l.Router.Weight = f.matrix("ffn_gate_inp.weight", l.Experts, l.Hidden)
		}
		l.bias = f.optional("ffn_gate_inp.bias", l.Experts)
		l.selectionBias = f.optional("exp_probs_b.bias", l.Experts)
		if b.scaled {
			l.scales = f.claim(expertScales, l.Experts)
		}
		l.Source = f.source(&l.FFN, stack{routedOwner, l.Experts, b.interleaved, b.transposed})
	}
	if b.Shared != nil {
		l.Shared = new(*b.Shared)
		l.Shared.Source = f.source(&l.Shared.FFN, stack{owner: owner, experts: 1})
	}
	switch gate := "ffn_gate_inp_shexp.weight"; {
	case b.gatedShared && l.Shared != nil:
		l.Shared.Gate = f.matrix(gate, 1, l.Hidden)
	case b.gatedShared:
		f.optional(gate, 1, l.Hidden) // transformers saves a gate even for an expert of width zero
	}
	if f.err != nil {
		return layer{}, f.err
	}
	return l, l.Validate()
}

// A finder claims the tensors of one layer, and keeps the first error.
type finder struct {
	tensors *table
	prefix  string
	hidden  int
	files   []*file // that the tensors claimed so far lie in
	err     error
}

func (f *finder) has(name string) bool { return f.tensors.has(f.prefix + name) }

// claim returns a tensor of the given shape, or nil once anything has failed.
func (f *finder) claim(name string, shape ...int) *tensor {
	if f.err != nil {
		return nil
	}
	t, err := f.tensors.shaped(f.prefix+name, shape...)
	if f.err = err; err != nil {
		return nil
	}
	t.claimed = true
	for _, file := range t.files() {
		if len(f.files) == 0 || f.files[len(f.files)-1] != file {
			f.files = append(f.files, file)
		}
	}
	return t
}

func (f *finder) optional(name string, shape ...int) *tensor {
	if !f.has(name) {
		return nil
	}
	return f.claim(name, shape...)
}

func (f *finder) matrix(name string, rows, cols int) (m moe.Matrix) {
	if t := f.claim(name, rows, cols); t != nil {
		m, f.err = t.matrix(rows, cols)
	}
	return m
}
