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
	if err := checkSequence(seq, qLatent, q, latent, k); err != nil {
		return nil, errors.Wrap(err, "LatentAttention")
	}
	a := kernel.Attention{KVHeads: 1, HeadDim: k.Shape()[1], Latent: latent.Shape()[1], Scale: scale}
	if err := cmp.Or(checkHead(a.HeadDim, kernel.MaxLatentKey), checkHead(a.Latent, kernel.MaxHeadDim)); err != nil {
		return nil, errors.Wrap(err, "LatentAttention")
	}
	a.Heads = q.Shape()[1] / a.HeadDim
	o := attentionOp("LatentAttention", seq, a)
	o.backward = o.attendBack(a)
	o.shape = func(in []tensor.Shape) (tensor.Shape, error) {
		return in[3], cmp.Or(checkRuns("q", in[0], a.HeadDim), checkBeside("k", in[1], in[0], a.HeadDim),
			checkBeside("latent", in[2], in[0], a.Latent), checkBeside("qLatent", in[3], in[0], a.Heads*a.Latent))
	}
	return applyToFloats(o, q, k, latent, qLatent)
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
