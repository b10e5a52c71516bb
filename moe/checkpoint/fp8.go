package checkpoint

import (
	"math"

	"github.com/sluice/sluice/internal/format/quant"
)

// fp8Values is how many a block of [quant.F8_BLOCK] has, after its scale.
const fp8Values = 128

// An fp8 is a matrix of E4M3 codes with a scale for each tile, or several such matrices stacked.
type fp8 struct {
	codes, scales place
	rows, cols    int // of one matrix
	tile          [2]int

	scaleType quant.Type
	exponents bool // each scale is a byte, e for 2^(e−127), and scaleType means nothing

	// typ is what it is read as: F8_BLOCK, or F32 if its tiles are not whole blocks of that.
	typ quant.Type
}

// fill makes whole rows, which it counts through all the matrices. It takes one row of tiles at a time.
func (m fp8) fill(_, row int, dst []byte) error {
	rowBytes, band := quant.Size(m.typ, m.cols), max(1, bandBytes/m.cols)
	scratch, buffer := borrow(band * m.cols)
	defer buffers.Put(buffer)
	scales := make([]float32, (m.cols+m.tile[1]-1)/m.tile[1])
	for len(dst) > 0 {
		matrix, r := row/m.rows, row%m.rows
		n := min(band, len(dst)/rowBytes, m.tile[0]-r%m.tile[0], m.rows-r)
		if err := m.readScales(scales, matrix*((m.rows+m.tile[0]-1)/m.tile[0])+r/m.tile[0]); err != nil {
			return err
		}
		if err := m.codes.add(row * m.cols).read(scratch[:n*m.cols]); err != nil {
			return err
		}
		for i := range n {
			m.joinRow(dst[i*rowBytes:], scratch[i*m.cols:][:m.cols], scales)
		}
		row, dst = row+n, dst[n*rowBytes:]
	}
	return nil
}

// readScales reads those of one row of tiles.
func (m fp8) readScales(dst []float32, row int) error {
	size := len(dst)
	if !m.exponents {
		size = quant.Size(m.scaleType, size)
	}
	raw, buffer := borrow(size)
	defer buffers.Put(buffer)
	if err := m.scales.add(row * size).read(raw); err != nil {
		return err
	}
	if !m.exponents {
		quant.Decode(m.scaleType, dst, raw)
		return nil
	}
	for i, e := range raw {
		dst[i] = float32(math.Ldexp(1, int(e)-127))
	}
	return nil
}

func (m fp8) joinRow(dst, codes []byte, scales []float32) {
	if m.typ == quant.F32 {
		for i, code := range codes {
			le.PutUint32(dst[4*i:], math.Float32bits(scales[i/m.tile[1]]*quant.FromE4M3(code)))
		}
		return
	}
	for col := 0; col < len(codes); col, dst = col+fp8Values, dst[4+fp8Values:] {
		le.PutUint32(dst, math.Float32bits(scales[col/m.tile[1]]))
		copy(dst[4:], codes[col:][:fp8Values])
	}
}
