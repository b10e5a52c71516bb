package ops

import (
	"cmp"

	"github.com/pkg/errors"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/internal/kernel"
)

// LatentAttention is causal attention in which all heads share one cached row for each token: a latent
// vector of up to 512 values, and a key of up to 64. Both widths are multiples of 8.
//
// Each head has a query for either, in qLatent and in q. Its logits are scale·(qLatent·latent + q·k), and
// its result is the weighted sum of the latent vectors. Put a [HeadLinear] on either side to have
// DeepSeek's attention.
func LatentAttention(qLatent, q, latent, k *gorgonia.Node, seq Sequences, scale float32) (*gorgonia.Node, error) {
	inputs := gorgonia.Nodes{q, k, latent, qLatent}
	o, a, err := latentOp("LatentAttention", seq, kernel.Attention{Scale: scale}, inputs, true)
	if err != nil {
		return nil, err
	}
	o.backward = o.attendBack(a)
	return applyToFloats(o, inputs...)
}

// latentOp completes a, and returns it with its op. The inputs are q, k, latent, qLatent and any choice. Without
// keys the first two may be any matrices, as the kernel reads none of their columns.
func latentOp(name string, seq Sequences, a kernel.Attention, inputs gorgonia.Nodes, keys bool) (*op, kernel.Attention, error) {
	if err := checkSequence(seq, inputs...); err != nil {
		return nil, a, errors.Wrap(err, name)
	}
	a.KVHeads, a.Latent = 1, inputs[2].Shape()[1]
	err := checkHead(a.Latent, kernel.MaxHeadDim)
	if keys {
		a.HeadDim = inputs[1].Shape()[1]
		err = cmp.Or(err, checkHead(a.HeadDim, kernel.MaxLatentKey))
	}
	if err != nil {
		return nil, a, errors.Wrap(err, name)
	}
	a.Heads = inputs[3].Shape()[1] / a.Latent
	o := attentionOp(name, seq, a)
	o.shape = func(in []tensor.Shape) (tensor.Shape, error) { return in[3], checkLatent(in, a) }
	return o, a, nil
}

func checkLatent(in []tensor.Shape, a kernel.Attention) error {
	err := cmp.Or(checkRuns("qLatent", in[3], a.Latent), checkBeside("latent", in[2], in[3], a.Latent))
	if a.HeadDim > 0 {
		err = cmp.Or(err, checkBeside("q", in[0], in[3], a.Heads*a.HeadDim), checkBeside("k", in[1], in[3], a.HeadDim))
	}
	if a.Selection.Best > 0 {
		err = cmp.Or(err, checkBeside("the choice", in[4], in[3], a.Selection.Best))
	}
	return err
}

// HeadLinear is [Linear] with a matrix for each head of x. The weight holds those one after another, has
// at most 512 columns, and has no bias.
func HeadLinear(x *gorgonia.Node, w *Weight, heads int) (*gorgonia.Node, error) {
	if w == nil || w.w.Bias != 0 || !w.w.Fits(heads) {
		return nil, errors.New("HeadLinear: the weight is nil, has a bias, or has an adapter for other heads")
	}
	m := w.w.Matrix
	if heads < 1 || m.Rows%heads != 0 || m.Cols > kernel.MaxHeadDim {
		return nil, errors.Errorf("HeadLinear: a %d×%d weight is not %d matrices of at most %d columns", m.Rows, m.Cols, heads, kernel.MaxHeadDim)
	}
	return applyToFloats(w.product("HeadLinear", heads), x)
}
