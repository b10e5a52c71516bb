// Package quant describes the block formats that weights are stored in, and decodes them.
package quant

import "fmt"

// Type is a weight format. The values are GGUF's.
type Type uint32

// The formats that Sluice computes with, named as GGUF names them.
//
//nolint:revive // users know the formats by these names
const (
	F32     Type = 0
	F16     Type = 1
	Q4_0    Type = 2
	Q4_1    Type = 3
	Q5_0    Type = 6
	Q5_1    Type = 7
	Q8_0    Type = 8
	Q2_K    Type = 10
	Q3_K    Type = 11
	Q4_K    Type = 12
	Q5_K    Type = 13
	Q6_K    Type = 14
	IQ2_XXS Type = 16
	IQ2_XS  Type = 17
	IQ3_XXS Type = 18
	IQ1_S   Type = 19
	IQ4_NL  Type = 20
	IQ3_S   Type = 21
	IQ2_S   Type = 22
	IQ4_XS  Type = 23
	IQ1_M   Type = 29
	BF16    Type = 30
	TQ1_0   Type = 34
	TQ2_0   Type = 35
	MXFP4   Type = 39
	NVFP4   Type = 40
	Q1_0    Type = 41
	Q2_0    Type = 42
	F8_E4M3 Type = 43

	// GGUF has no numbers for the rest. These keep their scales [Apart].
	MXFP4_APART Type = 59 // two codes to a byte, in order, and an exponent for each 32
	NVFP4_APART Type = 60 // NVFP4, and one float32 factor
	F8_APART    Type = 61 // F8_E4M3, and a float32 for each 128 × 128

	// The blocks of these are a float32 factor, and then values of another type.
	NVFP4_SCALED Type = 62 // one block of NVFP4
	F8_BLOCK     Type = 63 // 128 of F8_E4M3
)

// Limit is above every type, so that a set of them fits a word.
const Limit = 64

// A format is all that there is to know of a type. With its entry in formats, a type works on every CPU.
type format struct {
	name          string
	values, bytes int // per block
	traits        traits

	// unpack sets g to group i of a block of a quantised type. The comment of each such method lists
	// the block's fields in order, with their sizes in bytes.
	unpack func(g *Group, block []byte, i int)
	tame   tamer
}

type traits uint8

const (
	split traits = 1 << iota
	offsets
	wide
)

var formats = [Limit]format{
	F32:  {"F32", 1, 4, 0, nil, tameF32},
	F16:  {"F16", 1, 2, 0, nil, tame16(ToHalf)},
	BF16: {"BF16", 1, 2, 0, nil, tame16(ToBrain)},

	Q4_0:   {"Q4_0", 32, 18, 0, (*Group).unpackQ40, scaleAt(0, 4.6)},
	Q4_1:   {"Q4_1", 32, 20, offsets, (*Group).unpackQ41, scaleAndOffsetAt(0, 4.6, -7.5)},
	Q5_0:   {"Q5_0", 32, 22, 0, (*Group).unpackQ50, scaleAt(0, 9.2)},
	Q5_1:   {"Q5_1", 32, 24, offsets, (*Group).unpackQ51, scaleAndOffsetAt(0, 9.2, -15.5)},
	Q8_0:   {"Q8_0", 32, 34, 0, (*Group).unpackQ80, scaleAt(0, 74)},
	IQ4_NL: {"IQ4_NL", 32, 18, 0, (*Group).unpackIQ4NL, scaleAt(0, 68)},
	MXFP4:  {"MXFP4", 32, 17, 0, (*Group).unpackMXFP4, tameMXFP4},

	Q2_K:   {"Q2_K", 256, 84, split | offsets, (*Group).unpackQ2K, scaleAndOffsetAt(80, 14, 1.5)},
	Q3_K:   {"Q3_K", 256, 110, split, (*Group).unpackQ3K, scaleAt(108, 43)},
	Q4_K:   {"Q4_K", 256, 144, offsets, (*Group).unpackQ4K, scaleAndOffsetAt(0, 258, 7.5)},
	Q5_K:   {"Q5_K", 256, 176, offsets, (*Group).unpackQ5K, scaleAndOffsetAt(0, 526, 15.5)},
	Q6_K:   {"Q6_K", 256, 210, split, (*Group).unpackQ6K, scaleAt(208, 1366)},
	IQ4_XS: {"IQ4_XS", 256, 136, 0, (*Group).unpackIQ4XS, scaleAt(0, 1256)},

	IQ1_S:   {"IQ1_S", 256, 50, 0, (*Group).unpackIQ1S, scaleAt(0, 7.2)},
	IQ1_M:   {"IQ1_M", 256, 56, split, (*Group).unpackIQ1M, tameIQ1M},
	IQ2_XXS: {"IQ2_XXS", 256, 66, 0, (*Group).unpackIQ2XXS, scaleAt(0, 50)},
	IQ2_XS:  {"IQ2_XS", 256, 74, split, (*Group).unpackIQ2XS, scaleAt(0, 53)},
	IQ2_S:   {"IQ2_S", 256, 82, split, (*Group).unpackIQ2S, scaleAt(0, 55)},
	IQ3_XXS: {"IQ3_XXS", 256, 98, 0, (*Group).unpackIQ3XXS, scaleAt(0, 150)},
	IQ3_S:   {"IQ3_S", 256, 110, 0, (*Group).unpackIQ3S, scaleAt(0, 145)},

	Q1_0:  {"Q1_0", 128, 18, 0, (*Group).unpackQ10, scaleAt(0, 1)},
	Q2_0:  {"Q2_0", 64, 18, 0, (*Group).unpackQ20, scaleAt(0, 1.2)},
	TQ1_0: {"TQ1_0", 256, 54, 0, (*Group).unpackTQ10, scaleAt(52, 0.8)},
	TQ2_0: {"TQ2_0", 256, 66, 0, (*Group).unpackTQ20, scaleAt(64, 1.2)},

	NVFP4:        {"NVFP4", 64, 36, split, (*Group).unpackNVFP4, tameNVFP4},
	NVFP4_SCALED: {"NVFP4_SCALED", 64, 40, split, (*Group).unpackNVFP4Scaled, tameNVFP4Scaled},
	F8_E4M3:      {"F8_E4M3", 32, 32, wide, (*Group).unpackF8, tameF8},
	F8_BLOCK:     {"F8_BLOCK", 128, 132, wide, (*Group).unpackF8Block, tameF8Block},

	MXFP4_APART: {"MXFP4_APART", 32, 16, 0, nil, nil},
	NVFP4_APART: {"NVFP4_APART", 64, 36, split, nil, nil},
	F8_APART:    {"F8_APART", 128, 128, wide, nil, nil},
}

// Types returns every supported format but the [ApartTypes].
func Types() []Type {
	var types []Type
	for t := range Type(len(formats)) {
		if Supported(t) && !Apart(t) {
			types = append(types, t)
		}
	}
	return types
}

// Supported reports whether t is one of [Types] or [ApartTypes]. The other functions require that it is.
func Supported(t Type) bool { return int(t) < len(formats) && formats[t].values > 0 }

// InGGUF reports whether t is supported, and is what a GGUF means by its number.
func InGGUF(t Type) bool { return Supported(t) && t < MXFP4_APART }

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
