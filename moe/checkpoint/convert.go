package checkpoint

import (
	"encoding/binary"
	"sync"

	"github.com/sluice/sluice/internal/format/quant"
)

var le = binary.LittleEndian

// bandBytes is how much of a file a conversion holds at a time: little enough to stay in cache.
const bandBytes = 256 << 10

var buffers = sync.Pool{New: func() any { return new([]byte) }}

// borrow returns n bytes of scratch, and the buffer to put back in buffers afterwards.
func borrow(n int) ([]byte, *[]byte) {
	buffer := buffers.Get().(*[]byte)
	if cap(*buffer) < n {
		*buffer = make([]byte, max(n, bandBytes))
	}
	return (*buffer)[:n], buffer
}

// A converted part is made from its file's bytes, whole rows at a time.
type converted struct {
	rowBytes int
	fill     func(expert, firstRow int, dst []byte) error
}

func (c converted) read(expert, offset int, dst []byte) error {
	first, skip := offset/c.rowBytes, offset%c.rowBytes
	if skip == 0 && len(dst)%c.rowBytes == 0 {
		return c.fill(expert, first, dst)
	}
	// One fill and a copy, where filling the ragged ends apart would be three passes over a
	// transposed matrix.
	rows, buffer := borrow((skip + len(dst) + c.rowBytes - 1) / c.rowBytes * c.rowBytes)
	defer buffers.Put(buffer)
	err := c.fill(expert, first, rows)
	copy(dst, rows[skip:])
	return err
}

// widened is a bias of any type as float32. It is small, so it counts as one row.
func widened(at verbatim, typ quant.Type, rows selection) converted {
	return converted{4 * rows.count, func(expert, _ int, dst []byte) error {
		raw, stored := make([]byte, quant.Size(typ, rows.stored)), make([]float32, rows.stored)
		if err := at(expert).read(raw); err != nil {
			return err
		}
		quant.Decode(typ, stored, raw)
		for i := range rows.count {
			stored[i] = stored[rows.first+i*rows.step]
		}
		_, err := binary.Encode(dst, le, stored[:rows.count])
		return err
	}}
}

// The sizes of an MXFP4 block: 32 codes of four bits, after one exponent byte if it is GGUF's.
const (
	codeBytes  = 16
	blockBytes = 1 + codeBytes
)

// joinedMXFP4 is a matrix in GGUF's MXFP4, made from the hub's separate codes and exponents.
func joinedMXFP4(codes, exponents verbatim, rows selection, perRow int) converted {
	rowBytes := perRow * blockBytes
	return converted{rowBytes, func(expert, row int, dst []byte) error {
		band := max(1, bandBytes/(rows.step*rowBytes))
		scratch, buffer := borrow(band * rows.step * rowBytes)
		defer buffers.Put(buffer)
		for ; len(dst) > 0; row += band {
			n := min(band, len(dst)/rowBytes)
			first, count := (rows.first+row*rows.step)*perRow, ((n-1)*rows.step+1)*perRow // in stored blocks
			e, c := scratch[:count], scratch[count:count*blockBytes]
			if err := exponents.read(expert, first, e); err != nil {
				return err
			}
			if err := codes.read(expert, first*codeBytes, c); err != nil {
				return err
			}
			for at := 0; at < count; at += rows.step * perRow {
				quant.Join(quant.MXFP4_APART, dst[:rowBytes], c[at*codeBytes:], e[at:])
				dst = dst[rowBytes:]
			}
		}
		return nil
	}}
}

// picked is a matrix whose rows are some of those stored, each put through copyRow.
func picked(at verbatim, rows selection, rowBytes int, copyRow func(dst, src []byte)) converted {
	return converted{rowBytes, func(expert, row int, dst []byte) error {
		stride := rows.step * rowBytes
		band := max(1, bandBytes/stride)
		scratch, buffer := borrow(band * stride)
		defer buffers.Put(buffer)
		for ; len(dst) > 0; row += band {
			n := min(band, len(dst)/rowBytes)
			if err := at.read(expert, rows.first*rowBytes+row*stride, scratch[:(n-1)*stride+rowBytes]); err != nil {
				return err
			}
			for i := range n {
				copyRow(dst[:rowBytes], scratch[i*stride:][:rowBytes])
				dst = dst[rowBytes:]
			}
		}
		return nil
	}}
}

// reorderBlocks copies whole blocks, and puts their codes from the hub's order into GGUF's.
func reorderBlocks(dst, src []byte) {
	for at := 0; at < len(src); at += blockBytes {
		quant.Join(quant.MXFP4_APART, dst[at:][:blockBytes], src[at+1:], src[at:])
	}
}

// transposed is a matrix of 2- or 4-byte values whose file has a line for each of its columns.
func transposed(at verbatim, rows selection, cols, width int) converted {
	lineBytes, rowBytes := rows.stored*width, cols*width
	return converted{rowBytes, func(expert, row int, dst []byte) error {
		n := len(dst) / rowBytes
		start, wanted := (rows.first+row*rows.step)*width, ((n-1)*rows.step+1)*width // within a line
		const band = 32                                                              // lines: a cache line of each row
		scratch, buffer := borrow(band * lineBytes)
		defer buffers.Put(buffer)
		for col := 0; col < cols; col += band {
			lines := min(band, cols-col)
			if err := readLines(at(expert).add(col*lineBytes+start), scratch, lines, lineBytes, wanted); err != nil {
				return err
			}
			for r := range n {
				gather(dst[r*rowBytes+col*width:][:lines*width], scratch[r*rows.step*width:], lineBytes, width)
			}
		}
		return nil
	}}
}

// readLines reads the first wanted bytes of each line. It reads what lies between them too, unless
// that would cost more than a system call for each.
func readLines(at place, dst []byte, lines, lineBytes, wanted int) error {
	const callBytes = 4 << 10
	if lineBytes-wanted <= callBytes {
		return at.read(dst[:(lines-1)*lineBytes+wanted])
	}
	for i := range lines {
		if err := at.add(i * lineBytes).read(dst[i*lineBytes:][:wanted]); err != nil {
			return err
		}
	}
	return nil
}

// gather fills dst with values that lie stride bytes apart in src.
func gather(dst, src []byte, stride, width int) {
	if width == 2 {
		for i := range len(dst) / 2 {
			le.PutUint16(dst[2*i:], le.Uint16(src[i*stride:]))
		}
		return
	}
	for i := range len(dst) / 4 {
		le.PutUint32(dst[4*i:], le.Uint32(src[i*stride:]))
	}
}
