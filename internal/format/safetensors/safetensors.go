// Package safetensors reads the headers of safetensors files, and writes whole files.
//
// A header is untrusted: every length, shape and offset is held to the file's size and to the
// limits below.
package safetensors

import (
	"math/bits"

	"github.com/pkg/errors"
)

// Limits on one file's header.
const (
	MaxHeaderBytes   = 16 << 20
	MaxTensors       = 100_000
	maxMetadataBytes = 1 << 20
	maxEntryBytes    = 4 << 10 // of a tensor's name and description
	maxRank          = 8
	maxValues        = 1 << 48
)

const metadataKey = "__metadata__"

// DType is the type of a tensor's elements, as the file spells it.
type DType string

// The types that Sluice reads. A header may name others.
const (
	F64  DType = "F64"
	F32  DType = "F32"
	F16  DType = "F16"
	BF16 DType = "BF16"
	U8   DType = "U8"
	I8   DType = "I8"
	E4M3 DType = "F8_E4M3"
	E8M0 DType = "F8_E8M0"
	I32  DType = "I32"
	I64  DType = "I64"
)

var widths = map[DType]int64{
	"BOOL": 1, U8: 1, I8: 1, E4M3: 1, "F8_E5M2": 1, E8M0: 1,
	F16: 2, BF16: 2, "I16": 2, "U16": 2, F32: 4, I32: 4, "U32": 4, F64: 8, I64: 8, "U64": 8,
}

// Header is all of a file but its tensors' data.
type Header struct {
	Metadata map[string]string
	Tensors  []Tensor
}

// Tensor describes one array of a file.
type Tensor struct {
	Name   string
	DType  DType
	Shape  []int // outermost first
	Offset int64 // from the start of the file; ignored when writing
}

// Size returns the tensor's length in bytes, or zero if its type is unknown.
func (t Tensor) Size() int64 {
	size := widths[t.DType]
	for _, n := range t.Shape {
		size *= int64(n)
	}
	return size
}

// validate makes sure that Size does not overflow.
func (t Tensor) validate() error {
	values := uint64(1)
	for _, n := range t.Shape {
		over, product := bits.Mul64(values, uint64(n))
		if over != 0 || product > maxValues || uint64(n) > maxValues {
			return errors.Errorf("tensor %q has the impossible shape %v", t.Name, t.Shape)
		}
		values = product
	}
	return nil
}

// entry is a tensor as the header's JSON has it.
type entry struct {
	DType   DType   `json:"dtype"`
	Shape   []int   `json:"shape"`
	Offsets []int64 `json:"data_offsets"`
}
