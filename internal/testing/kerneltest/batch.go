package kerneltest

import (
	"fmt"
	"slices"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
)

// A Sequence is Rows rows that follow Past positions. The arrays of an operation hold the rows of its
// last sequence first, so that no kernel can take a span's index for its place.
type Sequence struct {
	Past, Rows int
	idle       bool // it has its rows in the arrays, but no span
}

// Decoding returns sequences of one row each.
func Decoding(pasts ...int) []Sequence {
	return generate(len(pasts), func(i int) Sequence { return Sequence{Past: pasts[i], Rows: 1} })
}

func rowCount(sequences []Sequence) (n int) {
	for _, q := range sequences {
		n += q.Rows
	}
	return n
}

// batchName names a case by its sequences, as in 300+1,0+70.
func batchName(sequences []Sequence) (name string) {
	if len(sequences) > 5 {
		return fmt.Sprint(",", len(sequences), "spans")
	}
	for _, q := range sequences {
		name += fmt.Sprint(",", q.Past, "+", q.Rows, flag(q.idle, "idle"))
	}
	return name
}

// over returns the tolerance for a result of the sequences, in which idle ones leave gaps.
func (t tolerance) over(sequences []Sequence) tolerance {
	t.gaps = slices.ContainsFunc(sequences, func(q Sequence) bool { return q.idle })
	return t
}

// Positions uploads the position of each row.
func (r *Rig) Positions(sequences ...Sequence) device.Ptr {
	var positions []int32
	for _, q := range slices.Backward(sequences) {
		positions = append(positions, generate(q.Rows, func(t int) int32 { return int32(q.Past + t) })...)
	}
	return r.Ints(positions)
}

// spansOf returns the spans of the sequences, with neither pages nor states.
func spansOf(sequences []Sequence) (spans []kernel.Span) {
	first := rowCount(sequences)
	for _, q := range sequences {
		if first -= q.Rows; !q.idle {
			spans = append(spans, kernel.Span{First: int32(first), Rows: int32(q.Rows), Past: int32(q.Past)})
		}
	}
	return spans
}

// batch uploads spans, and gives them the tightest bounds.
func (r *Rig) batch(spans []kernel.Span) kernel.Batch {
	b := kernel.Batch{Spans: r.Bytes(cast[byte](spans)), Count: len(spans)}
	for _, s := range spans {
		b.Rows, b.Length = max(b.Rows, int(s.Rows)), max(b.Length, int(s.Past+s.Rows))
	}
	return b
}

func (r *Rig) spans(b kernel.Batch) []kernel.Span { return download[kernel.Span](r, b.Spans, b.Count) }
