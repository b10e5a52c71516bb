package ops

import (
	"github.com/pkg/errors"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/ops/internal/exec"
)

// A Residual has hyper-connections: each token has several streams of Width values, side by side.
// Its methods take device values, and have no gradients.
type Residual struct{ Streams, Width int }

// op returns an op with a result of the given width, whose inputs have the others.
func (s Residual) op(name string, result int, inputs ...int) *op {
	return &op{name: name, settings: digest(s), shape: func(in []tensor.Shape) (tensor.Shape, error) {
		if s.Streams < 1 || s.Width < 1 {
			return nil, errors.Errorf("there cannot be %d streams of %d values", s.Streams, s.Width)
		}
		for i, width := range inputs {
			if err := checkBeside("an input", in[i], in[0], width); err != nil {
				return nil, err
			}
		}
		return withWidth(in[0], result), nil
	}}
}

func (s Residual) all() int { return s.Streams * s.Width }

func (s Residual) of(v value) kernel.Streams {
	return kernel.Streams{Tokens: v.tokens(), Count: s.Streams, Width: s.Width}
}

// Start returns streams that are each y.
func (s Residual) Start(y *gorgonia.Node) (*gorgonia.Node, error) {
	o := s.op("Residual.Start", s.all(), s.Width)
	o.forward = func(l exec.List, in []value, out value) {
		l.Push(&kernel.Inject{Streams: s.of(out), Y: l.Ptr(in[0].buf), Out: l.Ptr(out.buf), Factor: 1})
	}
	return applyToFloats(o, y)
}

// Norm is the [RMSNorm] of each stream, by its own part of the vector w.
func (s Residual) Norm(x *gorgonia.Node, w *Weight, eps float32) (*gorgonia.Node, error) {
	if w == nil {
		return nil, errors.New("Residual.Norm: the weight is nil")
	}
	weight, err := w.sized("the weight", w.rt, s.all())
	if err != nil {
		return nil, errors.Wrap(err, "Residual.Norm")
	}
	o := s.op("Residual.Norm", s.all(), s.all())
	o.rt, o.settings = w.rt, digest(w)^digest(eps)
	o.forward = func(l exec.List, in []value, out value) {
		l.Push(&kernel.StreamNorm{Streams: s.of(out), X: l.Ptr(in[0].buf), Weight: weight, Out: l.Ptr(out.buf), Eps: eps})
	}
	return applyToFloats(o, x)
}

// Mix returns the sum over the streams of x·σ(gates), which have the same shape.
func (s Residual) Mix(x, gates *gorgonia.Node) (*gorgonia.Node, error) {
	o := s.op("Residual.Mix", s.Width, s.all(), s.all())
	o.forward = func(l exec.List, in []value, out value) {
		l.Push(&kernel.MixStreams{Streams: s.of(out), X: l.Ptr(in[0].buf), Gates: l.Ptr(in[1].buf), Out: l.Ptr(out.buf)})
	}
	return applyToFloats(o, x, gates)
}

// Add adds 2σ(gate)·y to each stream of x. There is one gate for each stream.
func (s Residual) Add(x, y, gates *gorgonia.Node) (*gorgonia.Node, error) {
	o := s.op("Residual.Add", s.all(), s.all(), s.Width, s.Streams)
	o.forward = func(l exec.List, in []value, out value) {
		l.Push(&kernel.Inject{
			Streams: s.of(out), X: l.Ptr(in[0].buf), Y: l.Ptr(in[1].buf), Gates: l.Ptr(in[2].buf), Out: l.Ptr(out.buf), Factor: 2,
		})
	}
	return applyToFloats(o, x, y, gates)
}

// Recall returns streams that are each y·σ(±√|d|), where d is the dot product of that stream in queries and
// in keys, and gives its sign.
func (s Residual) Recall(queries, keys, y *gorgonia.Node) (*gorgonia.Node, error) {
	o := s.op("Residual.Recall", s.all(), s.all(), s.all(), s.Width)
	o.forward = func(l exec.List, in []value, out value) {
		dots := newValue(l, tensor.Shape{out.tokens(), s.Streams})
		defer dots.release()
		l.Push(&kernel.RowDot{A: l.Ptr(in[0].buf), B: l.Ptr(in[1].buf), Out: l.Ptr(dots.buf), Rows: out.tokens() * s.Streams, Width: s.Width})
		l.Push(&kernel.Inject{Streams: s.of(out), Y: l.Ptr(in[2].buf), Gates: l.Ptr(dots.buf), Out: l.Ptr(out.buf), Factor: 1, Root: true})
	}
	return applyToFloats(o, queries, keys, y)
}
