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

// ConvConfig describes a causal convolution of each channel over time.
type ConvConfig struct {
	Weight   *Weight // a vector with the taps of each channel in turn, the oldest first
	Dilation int     // how many positions apart the taps are; zero means one
	Linear   bool    // SiLU does not follow
}

// maxConvReach bounds the rows that a sequence keeps for a convolution.
const maxConvReach = 1024

// CausalConv convolves the device matrix x, of shape (tokens, channels), with zeros before the start of
// each sequence. It has no gradient.
func CausalConv(x *gorgonia.Node, seq Sequences, cfg ConvConfig) (*gorgonia.Node, error) {
	if err := checkSequence(seq, x); err != nil {
		return nil, errors.Wrap(err, "CausalConv")
	}
	weight, weights, err := cfg.Weight.vector("Weight", seq.runtime())
	if err != nil {
		return nil, errors.Wrap(err, "CausalConv")
	}
	channels := max(x.Shape()[1], 1)
	conv := kernel.CausalConv{Weight: weight, Channels: channels, Taps: weights / channels, Gap: cmp.Or(cfg.Dilation, 1) - 1, Linear: cfg.Linear}
	if weights%channels != 0 || conv.Gap < 0 || conv.Gap > maxConvReach || conv.Past() < 1 || conv.Past() > maxConvReach {
		return nil, errors.Errorf("CausalConv: %d weights at dilation %d are not taps for each of %d channels that reach 1 to %d positions back",
			weights, cfg.Dilation, channels, maxConvReach)
	}
	o := &op{name: "CausalConv", rt: seq.runtime(), sequences: seq, settings: digest(cfg), store: kv.Store{StateBytes: 4 * conv.Past() * channels}}
	o.shape = func(in []tensor.Shape) (tensor.Shape, error) { return in[0], checkWidth("the input", in[0], channels) }
	o.forward = func(l exec.List, in []value, out value) {
		step, place := o.join(l, out)
		conv := conv
		conv.Batch, conv.Offset, conv.X, conv.Out = step.Recurrent(), place.Offset, l.Ptr(in[0].buf), l.Ptr(out.buf)
		l.Push(&conv)
	}
	return applyToFloats(o, x)
}
