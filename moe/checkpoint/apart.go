package checkpoint

import "github.com/sluice/sluice/internal/format/quant"

// Routed experts leave a joined tensor's blocks as they lie, so that those can be pinned in place or read
// directly, and have its scales as a part of their own.

// liesApart reports whether some rows of each of the tensor's matrices have a scale for each tile of its type.
func (j *joined) liesApart(rows selection, cols int) bool {
	if j == nil || !quant.Apart(j.typ) || j.rows != rows.stored || j.cols != cols {
		return false
	}
	side := quant.TileRows(j.typ)
	return j.tile[0] >= j.rows || j.tile[0]%side == 0 && (rows.count == rows.stored || rows.count%side == 0)
}

// readApart returns the given rows of each expert, which start at a place, in a type that keeps its scales
// apart. It reports whether there is such a type.
func readApart(at verbatim, experts int, rows selection, cols int) (matrix, bool) {
	for expert := range experts {
		if !at(expert).joined.liesApart(rows, cols) {
			return matrix{}, false
		}
	}
	for expert := range experts {
		at(expert).joined.apart = true
	}
	find := func(expert int) (j *joined, row int) {
		p := at(expert)
		return p.joined, int(p.offset) / p.joined.rowBytes()
	}
	m := matrix{typ: at(0).joined.typ}
	bareBytes, lineBytes := at(0).joined.halves()
	m.blocks = verbatim(func(expert int) place {
		j, row := find(expert)
		return j.blocks.add(row * bareBytes)
	})
	if m.typ == quant.MXFP4_APART {
		m.scales = verbatim(func(expert int) place {
			j, row := find(expert)
			return j.scales.add(row * lineBytes)
		})
		return m, true
	}
	// A table of floats counts as converted even if it is float32 already. It is too small to be worth a read
	// from the disk at each miss, and in a pinned copy an expert's three lie together, for one transfer.
	m.scales = converted{quant.ScalesSize(m.typ, rows.count, cols), func(expert, _ int, dst []byte) error {
		j, row := find(expert)
		return j.readLines(dst, row, quant.TileRows(j.typ))
	}}
	return m, true
}
