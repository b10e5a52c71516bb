package ops

import (
	"cmp"

	"github.com/pkg/errors"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/ops/internal/exec"
)

// RopeConfig describes a rotary position embedding.
type RopeConfig struct {
	HeadDim int
	// Frequencies is a vector with the angle per position of each couple of values. The first twice
	// as many values of each head are rotated.
	Frequencies *Weight
	Magnitude   float32 // scales the rotated values, as in YaRN; zero means one
	Shift       int     // is added to each position
	Interleaved bool    // couples are neighbours, instead of half the rotated values apart
}

// Rope rotates each head of x, of shape (tokens, heads·HeadDim), by its token's position in its
// sequence.
func Rope(x *gorgonia.Node, seq Sequences, cfg RopeConfig) (*gorgonia.Node, error) {
	if err := cmp.Or(checkSequence(seq, x), checkHead(cfg.HeadDim, kernel.MaxHeadDim)); err != nil {
		return nil, errors.Wrap(err, "Rope")
	}
	frequencies, couples, err := cfg.Frequencies.vector("Frequencies", seq.runtime())
	if err == nil && 2*couples > cfg.HeadDim {
		err = errors.Errorf("%d frequencies are too many for heads of %d", couples, cfg.HeadDim)
	}
	if err != nil {
		return nil, errors.Wrap(err, "Rope")
	}
	o := &op{name: "Rope", rt: seq.runtime(), sequences: seq, settings: digest(cfg), linear: true}
	o.shape = func(in []tensor.Shape) (tensor.Shape, error) {
		return in[0], checkRuns("the input", in[0], cfg.HeadDim)
	}
	rotate := func(l exec.List, x, out value, positions device.Ptr) {
		l.Push(&kernel.Rope{
			X: l.Ptr(x.buf), Out: l.Ptr(out.buf), Positions: positions, Frequencies: frequencies,
			Tokens: out.tokens(), Heads: out.width() / cfg.HeadDim, HeadDim: cfg.HeadDim, Dims: 2 * couples,
			Magnitude: cmp.Or(cfg.Magnitude, 1), Interleaved: cfg.Interleaved,
		})
	}
	o.forward = func(l exec.List, in []value, out value) {
		step, _ := o.join(l, out)
		if cfg.Shift != 0 {
			positions := o.positions(l, out.tokens(), cfg.Shift, 1)
			defer positions.Release()
			step.Positions = l.Ptr(positions)
		}
		rotate(l, in[0], out, step.Positions)
	}
	o.backward = func(q *exec.Queue, _ []value, grad value, out []value) {
		positions := o.positions(q, out[0].tokens(), cfg.Shift, -1)
		defer positions.Release()
		rotate(q, grad, out[0], q.Ptr(positions))
	}
	return applyToFloats(o, x)
}

// positions lists those of the run's rows, shifted and then multiplied by a sign.
func (o *op) positions(l exec.List, rows, shift, sign int) *exec.Buffer {
	all := make([]int32, 0, rows)
	return l.Input(4*rows, func(*exec.Run, device.Ptr) []byte {
		all = all[:0]
		o.eachSpan(func(past, rows int) {
			for row := range rows {
				all = append(all, int32(sign*(past+row+shift)))
			}
		})
		return exec.Bytes(all)
	})
}
