package ops

import (
	"cmp"

	"github.com/pkg/errors"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/ops/internal/exec"
)

// PoolConfig describes a [Pool].
type PoolConfig struct {
	GroupSize int
	Bias      *Weight // a vector with a row to add to the gates for each place in a group
	// Overlap splits the inputs in halves. A group pools the first half of the group before it together with
	// its own second half, and so the result is half as wide.
	Overlap bool
}

// Pool gives each group of consecutive positions one row: for each column, the mean of the values under the
// softmax of the gates. That is the result at the group's last position, and its other rows are zero. A sequence
// keeps three float32 for each column of the values.
func Pool(values, gates *gorgonia.Node, seq Sequences, cfg PoolConfig) (*gorgonia.Node, error) {
	if err := checkSequence(seq, values, gates); err != nil {
		return nil, errors.Wrap(err, "Pool")
	}
	pool, width := kernel.Pool{GroupSize: cfg.GroupSize, Overlap: cfg.Overlap}, values.Shape()[1]
	if pool.Dim = width / pool.Halves(); pool.Dim < 1 || width%pool.Halves() != 0 || cfg.GroupSize < 1 || cfg.GroupSize > maxSeen {
		return nil, errors.Errorf("Pool: cannot pool groups of %d rows of %d values, in %d halves", cfg.GroupSize, width, pool.Halves())
	}
	var err error
	if pool.Bias, err = cfg.Bias.sized("Bias", seq.runtime(), cfg.GroupSize*width); err != nil {
		return nil, errors.Wrap(err, "Pool")
	}
	o := &op{name: "Pool", rt: seq.runtime(), sequences: seq, settings: digest(cfg)}
	o.store.StateBytes = width * exec.SizeOf[kernel.Mean]()
	o.shape = func(in []tensor.Shape) (tensor.Shape, error) {
		return withWidth(in[0], pool.Dim), cmp.Or(checkWidth("values", in[0], width), checkBeside("gates", in[1], in[0], width))
	}
	o.forward = func(l exec.List, in []value, out value) {
		step, place := o.join(l, out)
		pool := pool
		pool.Batch, pool.Offset = step.Recurrent(), place.Offset
		pool.Values, pool.Gates, pool.Out = l.Ptr(in[0].buf), l.Ptr(in[1].buf), l.Ptr(out.buf)
		l.Push(&pool)
	}
	return applyToFloats(o, values, gates)
}
