package ops

import (
	"github.com/pkg/errors"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/ops/internal/exec"
	"github.com/sluice/sluice/ops/internal/kv"
)

// A Choice is the positions that an [Index] chose for each token. Any number of attentions may share it.
type Choice struct {
	groups    *gorgonia.Node // holds the int32 of a kernel.Selection
	selection kernel.Selection
	seq       Sequences
}

// Choose appends the index's keys to each sequence's cache, where they take [IndexBytes], and returns its choice.
func Choose(index Index, seq Sequences) (Choice, error) {
	choose, err := index.kernel(seq)
	if err != nil {
		return Choice{}, errors.Wrap(err, "Choose")
	}
	o := &op{name: "Choose", rt: seq.runtime(), sequences: seq, settings: digest(choose)}
	o.store = kv.Store{PageBytes: IndexBytes(1, choose.Dim, choose.GroupSize)}
	o.shape = func(in []tensor.Shape) (tensor.Shape, error) {
		return withWidth(in[0], choose.Best), checkIndex(in, in[0], choose)
	}
	o.forward = func(l exec.List, in []value, out value) {
		step, place := o.join(l, out)
		decoded, prompts := step.Paged(place)
		for _, b := range []kernel.Batch{decoded, prompts} {
			if choose := withIndex(l, choose, in); b.Count > 0 {
				choose.Groups, choose.Batch, choose.Offset = l.Ptr(out.buf), b, place.Offset
				l.Push(&choose)
			}
		}
	}
	groups, err := applyToFloats(o, index.nodes()...)
	return Choice{groups, choose.Selection, seq}, err
}

// LatentAttention is [LatentAttention] over the chosen positions. In a model whose keys are only their latent
// vectors, q and k are both nil.
func (c Choice) LatentAttention(qLatent, q, latent, k *gorgonia.Node, scale float32) (*gorgonia.Node, error) {
	keys := q != nil || k != nil
	if !keys {
		q, k = qLatent, latent
	}
	inputs := gorgonia.Nodes{q, k, latent, qLatent, c.groups}
	o, a, err := latentOp("Choice.LatentAttention", c.seq, kernel.Attention{Scale: scale, Selection: c.selection}, inputs, keys)
	if err != nil {
		return nil, err
	}
	o.forward = func(l exec.List, in []value, out value) {
		a := a
		a.Selection.Groups = l.Ptr(in[4].buf)
		o.attend(l, a, in, out)
	}
	return applyToFloats(o, inputs...)
}
