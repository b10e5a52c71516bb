package kv

import (
	"slices"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/ops/internal/exec"
)

// A Span is the rows that a step adds to one cache.
type Span struct {
	Cache  *Cache
	Rows   int // at least one, and only one if Decode
	Decode bool
}

// A Step adds rows to the caches of a graph, run after run. Kernels learn of them from one input:
//
//	for each group, a kernel.Span for each span, those that decode first
//	the position of each row
//	the page tables, which the spans point to
type Step struct {
	Layout Layout
	Spans  []Span // of the next run, in the order of their rows

	// These are kept from one run to the next, for their memory.
	growths []growth
	input   []byte
	end     func(ok bool)
}

// Length returns a bound on the length of any cache after the step. It moves in large strides, because
// a plan lasts only as long as it holds.
func (s *Step) Length() int {
	bound := 256
	for _, span := range s.Spans {
		for n := span.Cache.Len() + span.Rows; bound < n; {
			bound *= 4
		}
	}
	return bound
}

// Inputs are where a step's kernels find its description.
type Inputs struct {
	Rows      int // of all spans
	Positions device.Ptr

	all      kernel.Batch // of the first group
	decoding int          // how many of the spans
}

// Paged returns the spans that decode, and the others, with the page tables of a store.
func (in Inputs) Paged(p Place) (decoded, prompts kernel.Batch) {
	decoded, prompts = in.all, in.all
	decoded.Spans = in.all.Spans.Add(p.group * in.all.Count * exec.SizeOf[kernel.Span]())
	prompts.Spans = decoded.Spans.Add(in.decoding * exec.SizeOf[kernel.Span]())
	decoded.Rows, decoded.Count, prompts.Count = 1, in.decoding, in.all.Count-in.decoding
	return decoded, prompts
}

// Recurrent returns all spans, with their states.
func (in Inputs) Recurrent() kernel.Batch { return in.all }

// List has each run of l claim the caches, and advance them if it succeeds. What it lists serves any
// later spans with the same rows and the same Length.
func (s *Step) List(l exec.List) Inputs {
	in := Inputs{all: kernel.Batch{Count: len(s.Spans), Length: s.Length()}}
	for _, span := range s.Spans {
		in.Rows, in.all.Rows = in.Rows+span.Rows, max(in.all.Rows, span.Rows)
		if span.Decode {
			in.decoding++
		}
	}
	positions := max(len(s.Layout.groups), 1) * len(s.Spans) * exec.SizeOf[kernel.Span]()
	tables := positions + 4*(in.Rows+in.Rows%2)
	size := tables + len(s.Layout.groups)*len(s.Spans)*Pages(in.all.Length)*exec.SizeOf[device.Ptr]()
	b := l.Input(size, func(r *exec.Run, at device.Ptr) []byte {
		if s.claim(r); r.Err() != nil {
			return nil
		}
		s.input = slices.Grow(s.input[:0], size)[:tables]
		s.describe(r, at, exec.Values[kernel.Span](s.input[:positions]), exec.Values[int32](s.input[positions:]), in.decoding)
		return s.input
	})
	defer b.Release()
	in.all.Spans = l.Hold(b)
	in.Positions = in.all.Spans.Add(positions)
	return in
}

func (s *Step) claim(r *exec.Run) {
	if s.end == nil {
		s.end = s.endAll
	}
	r.AtEnd(s.end)
	for i, span := range s.Spans {
		if err := span.Cache.claim(&s.Layout); err != nil {
			if len(s.Spans) > 1 {
				err = errors.Wrapf(err, "span %d", i)
			}
			r.Fail(err)
			return
		}
		if span.Cache.now.length == 0 {
			exec.StartSequence(r)
		}
		s.growths = slices.Grow(s.growths, 1)[:i+1]
		g := &s.growths[i]
		g.Cache, g.rows = span.Cache, span.Rows
		g.begin(r)
	}
}

func (s *Step) endAll(ok bool) {
	for i := range s.growths {
		g := &s.growths[i]
		g.end(ok)
		g.Cache, g.state = nil, nil
	}
	s.growths = s.growths[:0]
}

// describe fills in the spans and the positions, and appends the page tables to the input.
func (s *Step) describe(r *exec.Run, at device.Ptr, spans []kernel.Span, positions []int32, decoding int) {
	row, decoded, prompt := 0, 0, decoding
	for i, g := range s.growths {
		next := &prompt
		if s.Spans[i].Decode {
			next = &decoded
		}
		span := kernel.Span{
			First: int32(row), Rows: int32(g.rows), Past: int32(g.now.length),
			Before: r.Hold(g.now.state), After: r.Hold(g.state),
		}
		spans[*next] = span
		for j, group := range s.Layout.groups {
			span.Pages = at.Add(len(s.input))
			spans[j*len(s.Spans)+*next] = span
			s.appendTable(r, g.now.tables[j], group.firstPage(g.now.length))
		}
		for j := range g.rows {
			positions[row+j] = span.Past + int32(j)
		}
		row += g.rows
		*next++
	}
}

func (s *Step) appendTable(r *exec.Run, table []*exec.Buffer, first int) {
	start := len(s.input)
	s.input = s.input[:start+len(table)*exec.SizeOf[device.Ptr]()]
	addresses := exec.Values[device.Ptr](s.input[start:])
	clear(addresses[:first])
	for i := first; i < len(table); i++ {
		addresses[i] = r.Hold(table[i])
	}
}
