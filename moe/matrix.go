package moe

import (
	"bytes"
	"io"
	"unsafe"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/format/quant"
)

// Type is the format that weights are stored in. Weights keep it in memory and on the device.
type Type = quant.Type

// The weight types, laid out as in GGUF.
//
//nolint:revive // users know the formats by these names
const (
	F32    = quant.F32
	F16    = quant.F16
	BF16   = quant.BF16
	Q4_0   = quant.Q4_0
	Q4_1   = quant.Q4_1
	Q5_0   = quant.Q5_0
	Q5_1   = quant.Q5_1
	Q8_0   = quant.Q8_0
	Q2_K   = quant.Q2_K
	Q3_K   = quant.Q3_K
	Q4_K   = quant.Q4_K
	Q5_K   = quant.Q5_K
	Q6_K   = quant.Q6_K
	IQ4_NL = quant.IQ4_NL
	IQ4_XS = quant.IQ4_XS
	MXFP4  = quant.MXFP4

	IQ1_S   = quant.IQ1_S
	IQ1_M   = quant.IQ1_M
	IQ2_XXS = quant.IQ2_XXS
	IQ2_XS  = quant.IQ2_XS
	IQ2_S   = quant.IQ2_S
	IQ3_XXS = quant.IQ3_XXS
	IQ3_S   = quant.IQ3_S
	Q1_0    = quant.Q1_0
	Q2_0    = quant.Q2_0
	TQ1_0   = quant.TQ1_0
	TQ2_0   = quant.TQ2_0
	NVFP4   = quant.NVFP4

	// F8_E4M3 is 8-bit floats, in rows of a multiple of 32.
	F8_E4M3 = quant.F8_E4M3
	// F8_BLOCK, which GGUF lacks, has blocks of a float32 scale and then 128 such floats.
	F8_BLOCK = quant.F8_BLOCK
	// NVFP4_SCALED, which GGUF lacks too, has a float32 factor before each block of NVFP4.
	NVFP4_SCALED = quant.NVFP4_SCALED
)

// maxDimension bounds the rows and columns of a matrix, so that no size overflows.
const maxDimension = 1 << 24

// A Matrix is a dense weight that has not been read yet: Rows outputs by Cols inputs, row by row.
type Matrix struct {
	Type       Type
	Rows, Cols int
	Data       io.ReaderAt
}

// NewMatrix returns a float32 matrix that reads from values, without copying them.
func NewMatrix(rows, cols int, values []float32) (Matrix, error) {
	m := Matrix{Type: F32, Rows: rows, Cols: cols, Data: bytes.NewReader(floatBytes(values))}
	if len(values) != rows*cols {
		return Matrix{}, errors.Errorf("a %d×%d matrix needs %d values, not %d", rows, cols, rows*cols, len(values))
	}
	return m, m.Validate()
}

// Size returns the matrix's length in bytes.
func (m Matrix) Size() int { return m.Rows * quant.Size(m.Type, m.Cols) }

// Validate reports what is wrong with the matrix's type or shape, if anything.
func (m Matrix) Validate() error {
	if m.Data == nil {
		return errors.New("the matrix has no data")
	}
	return checkFormat(m.Type, m.Rows, m.Cols)
}

func checkFormat(t Type, rows, cols int) error {
	switch {
	case !quant.Supported(t) || quant.Apart(t):
		return errors.Errorf("weight %v is not supported", t)
	case rows < 1 || cols < 1 || rows > maxDimension || cols > maxDimension:
		return errors.Errorf("a matrix of %d×%d is outside the range 1 to %d", rows, cols, maxDimension)
	case cols%quant.BlockValues(t) != 0:
		return errors.Errorf("rows of %d values are not whole %v blocks of %d", cols, t, quant.BlockValues(t))
	}
	return nil
}

func floatBytes(values []float32) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(values))), 4*len(values))
}
