package ops

import (
	"cmp"

	"github.com/pkg/errors"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/ops/internal/exec"
	"github.com/sluice/sluice/ops/internal/kv"
)

// An Index chooses the positions that each token of a [SparseAttention] sees.
//
// Positions form consecutive groups, and a group's key is the row of K at its last position. A token sees the
// Best complete groups by Σ max(q·key, 0) over the heads of Q, the earlier among equals, and whatever follows
// the last complete group.
type Index struct {
	Q               *gorgonia.Node // (tokens, heads·dim), with up to 64 heads
	K               *gorgonia.Node // (tokens, dim), a multiple of 8 up to 256
	Weights         *gorgonia.Node // (tokens, heads), optional: they multiply the terms of the sum
	GroupSize, Best int
}

// maxSeen bounds the positions that an Index chooses.
const maxSeen = 1 << 24

// IndexBytes returns the device memory that the [Index] of a [SparseAttention] takes for a sequence of that
// many tokens, beyond [Runtime.KVBytes].
func IndexBytes(tokens, dim, groupSize int) int {
	index := kernel.Select{Selection: kernel.Selection{GroupSize: max(groupSize, 1)}}
	return kv.Pages(tokens) * 4 * index.PageRows() * dim
}

// SparseAttention is [Attention] over the positions that an index chooses. Its heads have at most 256 values,
// and it has no window.
func SparseAttention(q, k, v *gorgonia.Node, index Index, seq Sequences, cfg AttentionConfig) (*gorgonia.Node, error) {
	attention, choice, err := index.kernels(q, k, v, seq, cfg)
	if err != nil {
		return nil, errors.Wrap(err, "SparseAttention")
	}
	rt := seq.runtime()
	kvBytes := rt.KVBytes(1, k.Shape()[1])
	o := &op{name: "SparseAttention", rt: rt, sequences: seq, settings: digest(attention) ^ digest(choice)}
	o.store = kv.Store{PageBytes: kvBytes + IndexBytes(1, choice.Dim, choice.GroupSize)}
	o.shape = func(in []tensor.Shape) (tensor.Shape, error) {
		return in[0], cmp.Or(checkAttention(in, attention), checkIndex(in[3:], in[0], choice))
	}
	o.forward = func(l exec.List, in []value, out value) {
		step, place := o.join(l, out)
		decoded, prompts := step.Paged(place)
		best := min(choice.Best, decoded.Length/choice.GroupSize+1) // no token has more to choose from
		groups := newValue(l, tensor.Shape{out.tokens(), best})
		defer groups.release()
		attention := attention
		attention.Selection = kernel.Selection{Groups: l.Ptr(groups.buf), GroupSize: choice.GroupSize, Best: best}
		for _, b := range []kernel.Batch{decoded, prompts} {
			if choice := withIndex(l, choice, in[3:]); b.Count > 0 {
				choice.Selection, choice.Batch, choice.Offset = attention.Selection, b, place.Offset+kvBytes
				l.Push(&choice)
			}
		}
		o.attend(l, attention, in, out)
	}
	return applyToFloats(o, append(gorgonia.Nodes{q, k, v}, index.nodes()...)...)
}

// kernels checks the arguments of SparseAttention, and returns its kernels with all that is the same at each run.
func (index Index) kernels(q, k, v *gorgonia.Node, seq Sequences, cfg AttentionConfig) (a kernel.Attention, s kernel.Select, err error) {
	if err := cmp.Or(checkSequence(seq, q, k, v), checkHead(cfg.HeadDim, kernel.MaxSparseDim)); err != nil {
		return a, s, err
	}
	if cfg.Window > 0 {
		return a, s, errors.New("it cannot have a window")
	}
	if s, err = index.kernel(seq); err == nil {
		a, err = cfg.kernel(q, k, seq.runtime())
	}
	return a, s, err
}

func (index Index) kernel(seq Sequences) (s kernel.Select, err error) {
	if err := checkSequence(seq, index.nodes()...); err != nil {
		return s, err
	}
	s.GroupSize, s.Best, s.Dim = index.GroupSize, index.Best, index.K.Shape()[1]
	if err := checkHead(s.Dim, kernel.MaxSparseDim); err != nil {
		return s, errors.Wrap(err, "the index")
	}
	switch s.Heads = index.Q.Shape()[1] / s.Dim; {
	case s.Heads < 1 || s.Heads > kernel.MaxSelectHeads:
		return s, errors.Errorf("the index has %d heads, but must have 1 to %d", s.Heads, kernel.MaxSelectHeads)
	case s.GroupSize < 1 || s.Best < 1 || s.Best > maxSeen/s.GroupSize:
		return s, errors.Errorf("%d groups of %d are not 1 to %d positions", s.Best, s.GroupSize, maxSeen)
	}
	return s, nil
}

// nodes returns the inputs that the index gives an op, which come last.
func (index Index) nodes() gorgonia.Nodes {
	if index.Weights == nil {
		return gorgonia.Nodes{index.Q, index.K}
	}
	return gorgonia.Nodes{index.Q, index.K, index.Weights}
}

// checkIndex checks the shapes of those inputs.
func checkIndex(in []tensor.Shape, rows tensor.Shape, s kernel.Select) error {
	err := cmp.Or(checkBeside("the index's K", in[1], rows, s.Dim), checkBeside("the index's Q", in[0], rows, s.Heads*s.Dim))
	if err == nil && len(in) > 2 {
		err = checkBeside("the index's Weights", in[2], rows, s.Heads)
	}
	return err
}

// withIndex returns s with those inputs.
func withIndex(l exec.List, s kernel.Select, in []value) kernel.Select {
	if s.Q, s.K, s.Tokens = l.Ptr(in[0].buf), l.Ptr(in[1].buf), in[0].tokens(); len(in) > 2 {
		s.Weights = l.Ptr(in[2].buf)
	}
	return s
}
