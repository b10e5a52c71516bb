package ops

import (
	"github.com/pkg/errors"
)

// A Packing says that a run's rows are whole sequences, one after another, as in a step of training. None
// sees another, and nothing of them outlasts the op that reads them. Like a [Batch], it belongs to its
// graph, and is Set before each run.
type Packing struct {
	rt      *Runtime
	lengths []int
}

// NewPacking returns a packing of no sequences.
func (rt *Runtime) NewPacking() *Packing { return &Packing{rt: rt} }

// Set gives the number of rows in each sequence, for the runs to come.
func (p *Packing) Set(lengths ...int) { p.lengths = append(p.lengths[:0], lengths...) }

func (p *Packing) runtime() *Runtime {
	if p == nil {
		return nil
	}
	return p.rt
}

func (p *Packing) check(v value) error {
	rows := 0
	for i, n := range p.lengths {
		if rows += n; n < 1 || n > mostRows {
			return errors.Errorf("sequence %d of the packing has %d rows, but must have 1 to %d", i, n, mostRows)
		}
	}
	return checkRows(rows, v)
}
