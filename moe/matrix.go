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

// These types keep their scales apart from their blocks, as files do, and only routed experts may have them. The
// scales are a [Part] of their own, in the order of the rows. Each gives the very results of the type that it names.
//
//nolint:revive // as above
const (
	// F8_APART is F8_BLOCK as bare codes, with a float32 for each tile of 128×128. The last row of tiles may be short.
	F8_APART = quant.F8_APART
	// MXFP4_APART is MXFP4 as bare codes, two to a byte and the low one first, with an exponent byte for each 32.
	MXFP4_APART = quant.MXFP4_APART
	// NVFP4_APART is NVFP4_SCALED as blocks of NVFP4, with one float32 factor.
	NVFP4_APART = quant.NVFP4_APART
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
	return checkJoined(m.Type, m.Rows, m.Cols)
}

// checkJoined is checkFormat for a matrix that has no part for its scales.
func checkJoined(t Type, rows, cols int) error {
	if quant.Apart(t) {
		return errors.Errorf("only routed experts may have type %v, which keeps its scales apart: use %v", t, quant.Joined(t))
	}
	return checkFormat(t, rows, cols)
}

func checkFormat(t Type, rows, cols int) error {
	switch {
	case !quant.Supported(t):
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
