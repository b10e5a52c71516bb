package train

import (
	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/moe"
)

// decodePiece is how many values are read at a time: whole blocks of any type.
const decodePiece = 1 << 16

// A rangeReader fills dst with the bytes of an array, from offset on.
type rangeReader func(offset int, dst []byte) error

// decode fills dst with values that read supplies in the given type, a piece at a time.
func decode(dst []float32, typ moe.Type, read rangeReader) error {
	buffer := make([]byte, quant.Size(typ, min(len(dst), decodePiece)))
	for at := 0; at < len(dst); at += decodePiece {
		values := dst[at:min(at+decodePiece, len(dst))]
		raw := buffer[:quant.Size(typ, len(values))]
		if err := read(quant.Size(typ, at), raw); err != nil {
			return err
		}
		quant.Decode(typ, values, raw)
	}
	return nil
}

// decodeApart is decode for a matrix of so many columns, in a type that keeps its scales apart.
func decodeApart(dst []float32, typ moe.Type, cols int, readBlocks, readScales rangeReader) error {
	rows, rowBytes, band := len(dst)/cols, quant.Size(typ, cols), max(decodePiece/cols, 1)
	scales := make([]byte, quant.ScalesSize(typ, rows, cols))
	if err := readScales(0, scales); err != nil {
		return err
	}
	blocks := make([]byte, band*rowBytes)
	for row := range rows {
		if row%band == 0 {
			if err := readBlocks(row*rowBytes, blocks[:min(band, rows-row)*rowBytes]); err != nil {
				return err
			}
		}
		quant.DecodeWith(typ, dst[row*cols:][:cols], blocks[row%band*rowBytes:], scales[quant.ScaleOffset(typ, cols, row, 0):])
	}
	return nil
}
