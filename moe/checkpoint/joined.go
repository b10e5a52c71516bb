package checkpoint

import (
	"math"

	"github.com/sluice/sluice/internal/format/quant"
)

// A joined tensor is stacked matrices that lie as bare blocks, with a scale for each tile in a tensor of its
// own. The two are put together as they are read, but for routed experts: see [readApart].
//
// Rows are counted through all the matrices. A line is the scales of one row, as typ wants them.
type joined struct {
	// typ is one of [quant.ApartTypes], or F32 for FP8 whose tiles are not whole blocks.
	typ            quant.Type
	blocks, scales place
	rows, cols     int // of one matrix
	tile           [2]int

	scaleType quant.Type
	exponents bool // each scale is a byte, e for 2^(e−127), and scaleType means nothing
	apart     bool // a layer reads it so
}

// join makes t the joined tensor j.
func (t *tensor) join(j *joined) {
	t.typ, t.place = quant.Joined(j.typ), place{file: j.blocks.file, joined: j}
}

func (j *joined) rowBytes() int { return quant.Size(quant.Joined(j.typ), j.cols) }

// halves returns the bytes of a row's blocks, and of its line.
func (j *joined) halves() (bareBytes, lineBytes int) {
	if j.typ == quant.F32 {
		return j.cols, 4 * j.cols
	}
	return quant.Size(j.typ, j.cols), quant.ScalesSize(j.typ, 1, j.cols)
}

func (j *joined) read(offset int, dst []byte) error {
	return converted{j.rowBytes(), j.fill}.read(0, offset, dst)
}

func (j *joined) fill(_, row int, dst []byte) error {
	rowBytes := j.rowBytes()
	bareBytes, lineBytes := j.halves()
	band := max(1, bandBytes/(bareBytes+lineBytes))
	scratch, buffer := borrow(band * (bareBytes + lineBytes))
	defer buffers.Put(buffer)
	for len(dst) > 0 {
		n, inTile := min(band, len(dst)/rowBytes, j.rows-row%j.rows), row%j.rows%j.tile[0]
		bare, lines := scratch[:n*bareBytes], scratch[n*bareBytes:][:tiles(inTile+n, j.tile[0])*lineBytes]
		if err := j.readLines(lines, row-inTile, j.tile[0]); err != nil {
			return err
		}
		if err := j.blocks.add(row * bareBytes).read(bare); err != nil {
			return err
		}
		for i := range n {
			j.joinRow(dst[i*rowBytes:][:rowBytes], bare[i*bareBytes:][:bareBytes], lines[(inTile+i)/j.tile[0]*lineBytes:])
		}
		row, dst = row+n, dst[n*rowBytes:]
	}
	return nil
}

func (j *joined) joinRow(dst, bare, line []byte) {
	if j.typ != quant.F32 {
		quant.Join(j.typ, dst, bare, line)
		return
	}
	for i, code := range bare {
		le.PutUint32(dst[4*i:], math.Float32bits(math.Float32frombits(le.Uint32(line[4*i:]))*quant.FromE4M3(code)))
	}
}

// readLines fills dst with the lines of every step-th row from the given one on, all of one matrix.
func (j *joined) readLines(dst []byte, row, step int) error {
	_, lineBytes := j.halves()
	if j.typ == quant.MXFP4_APART { // its file has a line for each row
		return j.scales.add(row * lineBytes).read(dst)
	}
	across, span := tiles(j.cols, j.tile[1]), quant.BlockValues(j.typ)
	start := func(line int) int {
		return (row/j.rows*tiles(j.rows, j.tile[0]) + (row%j.rows+line*step)/j.tile[0]) * across
	}
	lines, first := len(dst)/lineBytes, start(0)
	stored := make([]float32, start(lines-1)+across-first)
	if err := j.readScales(stored, first); err != nil {
		return err
	}
	for line := range lines {
		from, to := stored[start(line)-first:], dst[line*lineBytes:]
		for i := range lineBytes / 4 {
			le.PutUint32(to[4*i:], math.Float32bits(from[i*span/j.tile[1]]))
		}
	}
	return nil
}

// readScales reads those of some tiles, from the given one on.
func (j *joined) readScales(dst []float32, first int) error {
	size := 1
	if !j.exponents {
		size = quant.Size(j.scaleType, 1)
	}
	raw := make([]byte, len(dst)*size)
	if err := j.scales.add(first * size).read(raw); err != nil {
		return err
	}
	if !j.exponents {
		quant.Decode(j.scaleType, dst, raw)
		return nil
	}
	for i, e := range raw {
		dst[i] = float32(math.Ldexp(1, int(e)-127))
	}
	return nil
}

// tiles returns how many of the given side it takes to cover n values.
func tiles(n, side int) int { return (n + side - 1) / side }
