package ops

import (
	"github.com/pkg/errors"
	"gorgonia.org/gorgonia"

	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/ops/internal/exec"
	"github.com/sluice/sluice/ops/internal/kv"
)

// The ops that have Sequences take device matrices with a row for each token, in the order of those.

// join returns the description of the run's sequences, and the place of the op's store in their caches.
func (o *op) join(l exec.List, out value) (kv.Inputs, kv.Place) {
	if p, ok := o.sequences.(*Packing); ok {
		return kv.Whole(l, p.lengths, o.store), kv.Place{}
	}
	s := o.machine.schedule.steppers.find(o.sequences)
	return s.join(l, out), s.places[o]
}

// eachSpan calls f with how many tokens each of the run's sequences had before it, and how many it adds.
func (o *op) eachSpan(f func(past, rows int)) {
	if p, ok := o.sequences.(*Packing); ok {
		for _, rows := range p.lengths {
			f(0, rows)
		}
		return
	}
	for _, s := range o.machine.schedule.steppers.find(o.sequences).Spans {
		f(s.Cache.Len(), s.Rows)
	}
}

// whole describes the run's sequences to a backward pass, and gives them room for a store.
func (o *op) whole(q *exec.Queue, store kv.Store) kernel.Batch {
	var lengths []int
	o.eachSpan(func(past, rows int) {
		if lengths = append(lengths, rows); past > 0 {
			q.Fail(errors.Errorf("a gradient cannot reach the %d tokens that earlier runs left in a KV cache: use a Packing", past))
		}
	})
	return kv.Whole(q, lengths, store).Recurrent()
}

func checkSequence(seq Sequences, inputs ...*gorgonia.Node) error {
	if seq == nil || seq.runtime() == nil {
		return errors.New("the KV cache or batch is nil")
	}
	for _, n := range inputs {
		if n == nil || n.Dims() != 2 || deviceOf(n) == nil {
			return errors.Errorf("input %v must be a matrix on the device, with a row for each token: see ops.Upload", n)
		}
	}
	return nil
}

func checkHead(dim, limit int) error {
	if dim < 8 || dim > limit || dim%8 != 0 {
		return errors.Errorf("a head has %d values, but must have a multiple of 8 up to %d", dim, limit)
	}
	return nil
}
