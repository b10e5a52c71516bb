package main

//nolint:revive // avo reads as assembly only with dot imports
import (
	"math/bits"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
)

// A table holds the scales that would otherwise lead a format's blocks, with a line for each row of tiles.
type table struct {
	tileRows  int // a power of two
	spanBytes int // how far along its line a span moves
}

// tableParameters end the signature of a kernel that takes several rows: the table from the column that
// w starts at, the size of a line, and the number of w's first row. Formats without a table ignore them.
const tableParameters = "scales *byte, scalesStride, top int"

// with returns the format with its leading scales in the table.
func (f format) with(t table) format {
	f.table = &t
	return f
}

// inRow returns the span with the line of the row that lies so many past row top, if it needs one.
func (s span) inRow(past Op) span {
	if s.table != nil {
		s.line = arg("top")
		ADDQ(past, s.line)
		SHRQ(U8(bits.TrailingZeros(uint(s.table.tileRows))), s.line)
		IMULQ(slot("scalesStride"), s.line)
		ADDQ(slot("scales"), s.line)
	}
	return s
}

// inNextRows is inRow for row top and the one that lies apart rows on. It then moves top on.
func inNextRows(rows [2]span, apart scalar) [2]span {
	if rows[0].table != nil {
		rows = [2]span{rows[0].inRow(U8(0)), rows[1].inRow(apart)}
		INCQ(slot("top"))
	}
	return rows
}

// leads returns a span whose blocks start with their scales: s, or its part of the table.
func (s span) leads() span {
	if s.table != nil {
		s.start, s.bytes = s.line, s.table.spanBytes
	}
	return s
}

// next moves on to the row's next span.
func (s span) next() {
	advance(s.start, s.bytes)
	if s.table != nil && s.table.spanBytes > 0 {
		advance(s.line, s.table.spanBytes)
	}
}
