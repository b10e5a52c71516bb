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
	const name = "Choice.LatentAttention"
	inputs := gorgonia.Nodes{qLatent, latent, c.groups}
	if q != nil || k != nil {
		inputs = append(inputs, q, k)
	}
	if err := checkSequence(c.seq, inputs...); err != nil {
		return nil, errors.Wrap(err, name)
	}
	a := kernel.Attention{KVHeads: 1, Latent: latent.Shape()[1], Scale: scale, Selection: c.selection}
	err := checkHead(a.Latent, kernel.MaxHeadDim)
	if k != nil {
		a.HeadDim = k.Shape()[1]
		err = cmp.Or(err, checkHead(a.HeadDim, kernel.MaxLatentKey))
	}
	if err != nil {
		return nil, errors.Wrap(err, name)
	}
	a.Heads = qLatent.Shape()[1] / a.Latent
	o := attentionOp(name, c.seq, a)
	o.shape = func(in []tensor.Shape) (tensor.Shape, error) {
		err := cmp.Or(checkRuns("qLatent", in[0], a.Latent), checkBeside("latent", in[1], in[0], a.Latent),
			checkBeside("the choice", in[2], in[0], a.Selection.Best))
		if k != nil {
			err = cmp.Or(err, checkBeside("q", in[3], in[0], a.Heads*a.HeadDim), checkBeside("k", in[4], in[0], a.HeadDim))
		}
		return in[0], err
	}
	o.forward = func(l exec.List, in []value, out value) {
		a, qk := a, in[3:]
		if a.Selection.Groups = l.Ptr(in[2].buf); k == nil {
			qk = in[:2] // of which the kernel reads no column
		}
		o.attend(l, a, []value{qk[0], qk[1], in[1], in[0]}, out)
	}
	return applyToFloats(o, inputs...)
}
