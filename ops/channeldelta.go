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

// DeltaAttentionConfig describes Kimi's delta attention.
type DeltaAttentionConfig struct {
	Heads, HeadDim int // the second is a multiple of 8, up to 256
	// Rate has a negative value for each head, and DecayBias a value for each channel. At each token, with
	// x = decay + DecayBias, the state for a channel of the keys decays by exp(Rate · softplus(x)).
	Rate, DecayBias *Weight
	Floor           float32 // if negative, it decays by exp(Floor · σ(−Rate·x)) instead
}

// DeltaAttention is the gated delta rule of [DeltaNet], with a decay for each channel and with no convolution:
// see [CausalConv]. The logits beta have a column for each head, and the other inputs and the result one for each
// channel of each head. It has no gradient.
func DeltaAttention(q, k, v, decay, beta *gorgonia.Node, seq Sequences, cfg DeltaAttentionConfig) (*gorgonia.Node, error) {
	if err := cmp.Or(checkSequence(seq, q, k, v, decay, beta), checkHead(cfg.HeadDim, kernel.MaxDeltaDim)); err != nil {
		return nil, errors.Wrap(err, "DeltaAttention")
	}
	if !(cfg.Floor <= 0) {
		return nil, errors.Errorf("DeltaAttention: Floor is %v, but must be negative or zero", cfg.Floor)
	}
	rt, width := seq.runtime(), cfg.Heads*cfg.HeadDim
	rate, rateErr := cfg.Rate.sized("Rate", rt, cfg.Heads)
	bias, biasErr := cfg.DecayBias.sized("DecayBias", rt, width)
	if err := cmp.Or(rateErr, biasErr); err != nil {
		return nil, errors.Wrap(err, "DeltaAttention")
	}
	o := &op{name: "DeltaAttention", rt: rt, sequences: seq, settings: digest(cfg), store: kv.Store{StateBytes: 4 * width * cfg.HeadDim}}
	o.shape = func(in []tensor.Shape) (tensor.Shape, error) {
		return in[0], cmp.Or(checkWidth("q", in[0], width), checkBeside("k", in[1], in[0], width), checkBeside("v", in[2], in[0], width),
			checkBeside("decay", in[3], in[0], width), checkBeside("beta", in[4], in[0], cfg.Heads))
	}
	o.forward = func(l exec.List, in []value, out value) {
		step, place := o.join(l, out)
		l.Push(&kernel.ChannelDelta{
			Batch: step.Recurrent(), Offset: place.Offset, Heads: cfg.Heads, Dim: cfg.HeadDim, Rate: rate, DecayBias: bias, Floor: cfg.Floor,
			Q: l.Ptr(in[0].buf), K: l.Ptr(in[1].buf), V: l.Ptr(in[2].buf), Decay: l.Ptr(in[3].buf), Beta: l.Ptr(in[4].buf), Out: l.Ptr(out.buf),
		})
	}
	return applyToFloats(o, q, k, v, decay, beta)
}
