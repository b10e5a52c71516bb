// Package gguf reads the headers of GGUF files, versions 2 and 3, and writes whole files.
//
// A header is untrusted: every count, length and offset is held to the file's size and to the
// limits below before anything is allocated for it.
package gguf

import (
	"fmt"
	"math/bits"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/format/quant"
)

// Magic is what a GGUF file starts with.
const Magic = "GGUF"

// Limits on one file's header. Published models stay under half of each.
const (
	MaxHeaderBytes = 32 << 20
	MaxKeys        = 1 << 16
	MaxTensors     = 1 << 18
	maxName        = 1 << 10 // of a key or a tensor
	maxList        = 1 << 20 // entries, in a list that is decoded
	maxRank        = 4
	maxNesting     = 4 // of arrays
	maxValues      = 1 << 48
)

const (
	alignmentKey     = "general.alignment"
	defaultAlignment = 32
)

// OllamaMXFP4 is the type of the experts in Ollama's first files of gpt-oss: MXFP4, but that byte j of
// a block's codes holds codes 2j and 2j+1.
const OllamaMXFP4 quant.Type = 4

// Header is all of a file but its tensors' data.
type Header struct {
	Metadata Metadata
	Tensors  []Tensor
}

// Tensor describes one array of a file.
type Tensor struct {
	Name   string
	Type   quant.Type // possibly one that package quant does not support
	Shape  []int      // outermost first, as NumPy has it; the file stores the reverse
	Offset int64      // from the start of the file; ignored when writing
}

// Blocks returns the type that the tensor's blocks have the size of.
func (t Tensor) Blocks() quant.Type {
	if t.Type == OllamaMXFP4 {
		return quant.MXFP4
	}
	return t.Type
}

// Size returns the tensor's length in bytes, or zero if its type is not supported.
func (t Tensor) Size() int64 {
	if !quant.InGGUF(t.Blocks()) {
		return 0
	}
	values := 1
	for _, n := range t.Shape {
		values *= n
	}
	return int64(quant.Size(t.Blocks(), values))
}

// validate makes sure that Size is exact and does not overflow.
func (t Tensor) validate() error {
	values, row := uint64(1), 1
	for _, row = range t.Shape {
		over, product := bits.Mul64(values, uint64(row))
		if over != 0 || product > maxValues || uint64(row) > maxValues {
			return errors.Errorf("tensor %q has the impossible shape %v", t.Name, t.Shape)
		}
		values = product
	}
	if typ := t.Blocks(); quant.InGGUF(typ) && row%quant.BlockValues(typ) != 0 {
		return errors.Errorf("tensor %q has rows of %d values, which are not whole %v blocks of %d",
			t.Name, row, typ, quant.BlockValues(typ))
	}
	return nil
}

var otherTypes = map[quant.Type]string{
	9: "Q8_1", 15: "Q8_K", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64",
}

// TypeName returns the name that users know a type by, even one that package quant lacks.
func TypeName(t quant.Type) string {
	if name, ok := otherTypes[t]; ok {
		return name
	}
	if !quant.InGGUF(t) {
		return fmt.Sprintf("type %d", uint32(t))
	}
	return t.String()
}

func alignUp(n, alignment int64) int64 { return (n + alignment - 1) / alignment * alignment }
