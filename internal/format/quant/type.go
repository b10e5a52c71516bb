// Package quant describes the block formats that weights are stored in, and decodes them.
package quant

import "fmt"

// Type is a weight format. The values are GGUF's.
type Type uint32

// The formats that Sluice computes with, named as GGUF names them.
//
//nolint:revive // users know the formats by these names
const (
	F32    Type = 0
	F16    Type = 1
	Q4_0   Type = 2
	Q4_1   Type = 3
	Q5_0   Type = 6
	Q5_1   Type = 7
	Q8_0   Type = 8
	Q2_K   Type = 10
	Q3_K   Type = 11
	Q4_K   Type = 12
	Q5_K   Type = 13
	Q6_K   Type = 14
	IQ4_NL Type = 20
	IQ4_XS Type = 23
	BF16   Type = 30
	MXFP4  Type = 39
)

type format struct {
	name          string
	values, bytes int // per block
}

var formats = [...]format{
	F32:    {"F32", 1, 4},
	F16:    {"F16", 1, 2},
	BF16:   {"BF16", 1, 2},
	Q4_0:   {"Q4_0", 32, 18},
	Q4_1:   {"Q4_1", 32, 20},
	Q5_0:   {"Q5_0", 32, 22},
	Q5_1:   {"Q5_1", 32, 24},
	Q8_0:   {"Q8_0", 32, 34},
	Q2_K:   {"Q2_K", 256, 84},
	Q3_K:   {"Q3_K", 256, 110},
	Q4_K:   {"Q4_K", 256, 144},
	Q5_K:   {"Q5_K", 256, 176},
	Q6_K:   {"Q6_K", 256, 210},
	IQ4_NL: {"IQ4_NL", 32, 18},
	IQ4_XS: {"IQ4_XS", 256, 136},
	MXFP4:  {"MXFP4", 32, 17},
}

// Types returns every supported format.
func Types() []Type {
	var types []Type
	for t := range Type(len(formats)) {
		if Supported(t) {
			types = append(types, t)
		}
	}
	return types
}

// Supported reports whether t is one of [Types]. The other functions require that it is.
func Supported(t Type) bool { return int(t) < len(formats) && formats[t].values > 0 }

// BlockValues returns how many values a block of t holds. A row is a whole number of blocks.
func BlockValues(t Type) int { return formats[t].values }

// Size returns the bytes that n values of t take, where n is a multiple of [BlockValues].
func Size(t Type, n int) int { return n / formats[t].values * formats[t].bytes }

// String returns the format's GGUF name.
func (t Type) String() string {
	if !Supported(t) {
		return fmt.Sprintf("type %d", uint32(t))
	}
	return formats[t].name
}
