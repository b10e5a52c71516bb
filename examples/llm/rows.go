package llm

import (
	"io"
	"slices"

	"github.com/sluice/sluice/moe"
)

// A rowSet picks rows of a stored matrix.
type rowSet struct {
	label  string // tells it from the others of that matrix
	stored int
	parts  []stripes // in the order of the result
}

// stripes are count runs of rows, period apart from first on.
type stripes struct{ first, run, period, count int }

func allRows(n int) rowSet { return rowSet{stored: n, parts: []stripes{{0, n, n, 1}}} }

// A grouping is a matrix whose rows come in groups, such as heads, that each have parts of the same widths.
type grouping struct {
	groups int
	widths []int
}

// rows picks one part of every group, and then likewise any further parts.
func (g grouping) rows(label string, parts ...int) rowSet {
	starts := []int{0}
	for i, width := range g.widths {
		starts = append(starts, starts[i]+width)
	}
	period := starts[len(g.widths)]
	r := rowSet{label: " (" + label + ")", stored: g.groups * period}
	for _, part := range parts {
		r.parts = append(r.parts, stripes{starts[part], g.widths[part], period, g.groups})
	}
	return r
}

// within returns r for a matrix that is stored as part of a larger one, from a row on.
func (r rowSet) within(label string, stored, first int) rowSet {
	r.label, r.stored, r.parts = " "+label+r.label, stored, slices.Clone(r.parts)
	for i := range r.parts {
		r.parts[i].first += first
	}
	return r
}

// locate returns where a row of the result is stored, and how many rows are adjacent from there on.
func (r rowSet) locate(row int) (stored, adjacent int) {
	for _, s := range r.parts {
		if row < s.run*s.count {
			return s.first + row/s.run*s.period + row%s.run, s.run - row%s.run
		}
		row -= s.run * s.count
	}
	return r.stored, 0
}

func (r rowSet) len() (n int) {
	for _, s := range r.parts {
		n += s.run * s.count
	}
	return n
}

// list returns where each row of the result is stored.
func (r rowSet) list() []int {
	rows := make([]int, r.len())
	for i := range rows {
		rows[i], _ = r.locate(i)
	}
	return rows
}

func (r rowSet) ofMatrix(m moe.Matrix) moe.Matrix {
	m.Rows, m.Data = r.len(), rowReader{m.Data, r, m.Size() / m.Rows}
	return m
}

func (r rowSet) ofBias(bias []float32) (picked []float32) {
	if bias != nil {
		for _, stored := range r.list() {
			picked = append(picked, bias[stored])
		}
	}
	return picked
}

// A rowReader reads some rows of a matrix as if they were adjacent.
type rowReader struct {
	data     io.ReaderAt
	rows     rowSet
	rowBytes int
}

func (r rowReader) ReadAt(dst []byte, offset int64) (done int, err error) {
	for done < len(dst) && err == nil {
		at := int(offset) + done
		stored, adjacent := r.rows.locate(at / r.rowBytes)
		if adjacent == 0 {
			return done, io.EOF
		}
		skip := at % r.rowBytes
		n := min(adjacent*r.rowBytes-skip, len(dst)-done)
		n, err = r.data.ReadAt(dst[done:done+n], int64(stored*r.rowBytes+skip))
		done += n
	}
	return done, err
}
