package ops

import (
	"cmp"

	"github.com/pkg/errors"
	"gorgonia.org/gorgonia"

	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/ops/internal/exec"
)

// BalanceConfig describes DeepSeek's manifold-constrained hyper-connections, of up to 16 streams.
type BalanceConfig struct {
	// A logit is multiplied by the value of Scales for its part, and then has its own of Base added.
	Scales, Base *Weight
	Iterations   int // of Sinkhorn's, which brings the sums of the matrix's rows and columns to one
	Eps          float32
	ReadOnly     bool // there is only the first part
}

// Balance returns the weights of a connection, from their logits. These have three parts: one for each stream
// to [Residual.Read] it, one for each to [Residual.Write] to it, and a matrix that carries each stream to each.
func (s Residual) Balance(logits *gorgonia.Node, cfg BalanceConfig) (*gorgonia.Node, error) {
	if s.Streams < 1 || s.Streams > kernel.MaxBalancedStreams || cfg.Iterations < 1 || cfg.Base == nil {
		return nil, errors.Errorf("Residual.Balance: it needs a Base, iterations, and 1 to %d streams", kernel.MaxBalancedStreams)
	}
	rule := kernel.Balance{Count: s.Streams, Iterations: cfg.Iterations, Eps: cfg.Eps, ReadOnly: cfg.ReadOnly}
	base, baseErr := cfg.Base.sized("Base", cfg.Base.rt, rule.Width())
	scales, scalesErr := cfg.Scales.sized("Scales", cfg.Base.rt, min(rule.Width()/s.Streams, 3))
	if err := cmp.Or(baseErr, scalesErr); err != nil {
		return nil, errors.Wrap(err, "Residual.Balance")
	}
	o := s.op("Residual.Balance", rule.Width(), rule.Width())
	o.rt, o.settings = cfg.Base.rt, digest(cfg)
	o.forward = func(l exec.List, in []value, out value) {
		k := rule
		k.Logits, k.Base, k.Scales, k.Out, k.Tokens = l.Ptr(in[0].buf), base, scales, l.Ptr(out.buf), out.tokens()
		l.Push(&k)
	}
	return applyToFloats(o, logits)
}

// Read returns the sum of the streams of x, under weights from [Residual.Balance].
func (s Residual) Read(x, weights *gorgonia.Node) (*gorgonia.Node, error) {
	width := (2 + s.Streams) * s.Streams
	if weights != nil && weights.Dims() > 0 && weights.Shape()[weights.Dims()-1] == s.Streams {
		width = s.Streams
	}
	o := s.op("Residual.Read", s.Width, s.all(), width)
	o.forward = func(l exec.List, in []value, out value) {
		l.Push(&kernel.Blend{Streams: s.of(out), X: l.Ptr(in[0].buf), Weights: l.Ptr(in[1].buf), Out: l.Ptr(out.buf), Stride: width})
	}
	return applyToFloats(o, x, weights)
}

// Write returns the streams of x mixed with each other and with y, under weights from [Residual.Balance].
func (s Residual) Write(x, y, weights *gorgonia.Node) (*gorgonia.Node, error) {
	width := (2 + s.Streams) * s.Streams
	o := s.op("Residual.Write", s.all(), s.all(), s.Width, width)
	o.forward = func(l exec.List, in []value, out value) {
		l.Push(&kernel.Blend{
			Streams: s.of(out), X: l.Ptr(in[0].buf), Y: l.Ptr(in[1].buf), Weights: l.Ptr(in[2].buf), Out: l.Ptr(out.buf), Stride: width,
		})
	}
	return applyToFloats(o, x, y, weights)
}
