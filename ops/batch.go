package ops

import (
	"slices"

	"github.com/pkg/errors"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/ops/internal/exec"
	"github.com/sluice/sluice/ops/internal/kv"
)

// Sequences says whose rows a graph runs on. It is a [*Batch], a [*KVCache] for a batch of one, or a
// [*Packing] for training.
type Sequences interface{ runtime() *Runtime }

// A Batch lets one run of a graph take rows from many sequences. Like a [Feed], it belongs to its graph,
// and is Set before each run.
//
// A sequence gets the same bits alone or in any batch, however its prompt is cut into spans.
type Batch struct {
	rt      *Runtime
	spans   []kv.Span
	rows    exec.Rows
	outputs []int32 // the rows that Outputs keeps
	err     error
}

// A Span is the consecutive rows that a run adds to one sequence.
type Span struct {
	Cache *KVCache
	Rows  int
	// Prompt says that a lone row is part of a prompt, as several rows always are. Otherwise it is
	// being decoded, which a GPU does with faster kernels that round differently.
	Prompt bool
	Output Output
}

// An Output says which rows of a span [Outputs] keeps.
type Output int

// The choices of rows.
const (
	LastRow Output = iota
	EveryRow
	NoRow
)

// NewBatch returns a batch of no sequences.
func (rt *Runtime) NewBatch() *Batch { return &Batch{rt: rt} }

func (b *Batch) runtime() *Runtime {
	if b == nil {
		return nil
	}
	return b.rt
}

// Set says whose rows the runs to come are given, in order. A run advances all the caches or none. It
// fails if a span has no rows, or a cache that is closed, in use or another model's.
func (b *Batch) Set(spans ...Span) {
	clear(b.spans)
	b.spans, b.rows, b.outputs, b.err = b.spans[:0], b.rows[:0], b.outputs[:0], nil
	for i, s := range spans {
		if err := s.check(b.rt); err != nil {
			b.err = errors.Wrapf(err, "span %d", i)
			return
		}
		decode, first := s.Rows == 1 && !s.Prompt, b.rows.Len()
		b.spans, b.rows = append(b.spans, kv.Span{Cache: s.Cache.cache, Rows: s.Rows, Decode: decode}), b.rows.Append(s.Rows, decode)
		kept := [...]int{LastRow: 1, EveryRow: s.Rows, NoRow: 0}[s.Output]
		for row := s.Rows - kept; row < s.Rows; row++ {
			b.outputs = append(b.outputs, int32(first+row))
		}
	}
}

// mostRows keeps a mistaken count from taking memory before a run can compare it with its input.
const mostRows = 1 << 24

func (s Span) check(rt *Runtime) error {
	switch {
	case s.Cache.runtime() != rt:
		return errors.New("the KV cache is nil, or another runtime's")
	case s.Rows < 1 || s.Rows > mostRows:
		return errors.Errorf("there are %d rows, but must be 1 to %d", s.Rows, mostRows)
	case s.Output < LastRow || s.Output > NoRow:
		return errors.Errorf("output %d is none of LastRow, EveryRow and NoRow", s.Output)
	}
	return nil
}

// Outputs returns the rows of the device matrix x that the batch's spans ask for, in order. Put it before
// a model's head. It has no gradient.
func Outputs(x *gorgonia.Node, batch *Batch) (*gorgonia.Node, error) {
	if err := checkSequence(batch, x); err != nil {
		return nil, errors.Wrap(err, "Outputs")
	}
	return applyToFloats(&op{
		name: "Outputs", rt: batch.rt, sequences: batch, selects: true,
		varies: func() int { return len(batch.outputs) },
		shape: func(in []tensor.Shape) (tensor.Shape, error) {
			return tensor.Shape{len(batch.outputs), in[0][1]}, nil
		},
		forward: func(l exec.List, in []value, out value) {
			index := l.Input(4*out.tokens(), func(*exec.Run, device.Ptr) []byte { return exec.Bytes(batch.outputs) })
			defer index.Release()
			l.Push(&kernel.Gather{
				X: l.Ptr(in[0].buf), Index: l.Ptr(index), Out: l.Ptr(out.buf), Rows: out.tokens(), Width: out.width(), Divisor: 1,
			})
		},
	}, x)
}

func checkRows(rows int, v value) error {
	if v.tokens() != rows {
		return errors.Errorf("the input has %d rows, but the run's sequences have %d", v.tokens(), rows)
	}
	return nil
}

// A stepper is the part that some Sequences play in the runs of one machine.
type stepper struct {
	kv.Step
	of              Sequences
	places, seconds map[*op]kv.Place
	inputs          kv.Inputs // zero until an op of the present list asks
}

// begin takes the spans of a run. A KVCache is taken to decode, until join sees its rows.
func (s *stepper) begin() error {
	s.inputs = kv.Inputs{}
	switch of := s.of.(type) {
	case *Batch:
		s.Spans = of.spans
		return of.err
	case *KVCache:
		s.Spans = append(s.Spans[:0], kv.Span{Cache: of.cache, Rows: 1, Decode: true})
	}
	return nil
}

// join returns the step's inputs for an op that computes v.
func (s *stepper) join(l exec.List, v value) kv.Inputs {
	if s.inputs.Rows == 0 && l.Err() == nil {
		if _, alone := s.of.(*KVCache); alone {
			s.Spans[0].Rows, s.Spans[0].Decode = v.tokens(), v.tokens() == 1
		}
		s.inputs = s.List(l)
	}
	l.Fail(checkRows(s.inputs.Rows, v))
	return s.inputs
}

type steppers []*stepper

func (all steppers) find(of Sequences) *stepper {
	if i := slices.IndexFunc(all, func(s *stepper) bool { return s.of == of }); i >= 0 {
		return all[i]
	}
	return nil
}

// add gives an op its place among those of its sequences.
func (all steppers) add(o *op, lineage uint64) steppers {
	s := all.find(o.sequences)
	if s == nil {
		s = &stepper{of: o.sequences, places: map[*op]kv.Place{}, seconds: map[*op]kv.Place{}}
		all = append(all, s)
	}
	if store := o.store; store != (kv.Store{}) {
		store.Lineage = lineage
		s.places[o] = s.Layout.Add(store)
	}
	if o.second != (kv.Store{}) {
		s.seconds[o] = s.Layout.Add(o.second)
	}
	return all
}

// rowsOf returns the kinds of v's rows, whose owner is nil if it is not known. Rows that no batch
// describes are decoded if there is just one.
func (all steppers) rowsOf(v value, owner Sequences) exec.Rows {
	for _, s := range all {
		if b, ok := s.of.(*Batch); ok && (owner == nil || owner == s.of) && !v.selected && b.rows.Len() == v.tokens() {
			return slices.Clone(b.rows)
		}
	}
	return exec.Uniform(v.tokens(), v.selected || v.tokens() == 1)
}
