package ops

import (
	"cmp"

	"github.com/pkg/errors"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/ops/internal/exec"
)

// LayerNorm is [RMSNorm] after each run's mean is taken from it, plus the vector bias. It has no gradient.
func LayerNorm(x *gorgonia.Node, w, bias *Weight, eps float32) (*gorgonia.Node, error) {
	if w == nil {
		return nil, errors.New("LayerNorm: the weight is nil")
	}
	factors, width, err := w.vector("the weight", w.rt)
	terms, biasErr := bias.sized("the bias", w.rt, width)
	if err := cmp.Or(err, biasErr); err != nil {
		return nil, errors.Wrap(err, "LayerNorm")
	}
	norm := kernel.LayerNorm{Weight: factors, Bias: terms, Width: width, Eps: eps}
	return applyToFloats(&op{
		name: "LayerNorm", rt: w.rt, settings: digest(norm),
		shape: func(in []tensor.Shape) (tensor.Shape, error) { return in[0], checkRuns("the input", in[0], width) },
		forward: func(l exec.List, in []value, out value) {
			norm := norm
			norm.X, norm.Out, norm.Rows = l.Ptr(in[0].buf), l.Ptr(out.buf), elements(out.shape)/width
			l.Push(&norm)
		},
	}, x)
}
