package quant

import (
	"encoding/binary"
	"math"
)

// Decode fills dst, a whole number of blocks long, with the values at the start of src.
func Decode(t Type, dst []float32, src []byte) {
	switch t {
	case F32:
		for i := range dst {
			dst[i] = math.Float32frombits(binary.LittleEndian.Uint32(src[4*i:]))
		}
	case F16:
		for i := range dst {
			dst[i] = half(src[2*i:])
		}
	case BF16:
		for i := range dst {
			dst[i] = FromBrain(binary.LittleEndian.Uint16(src[2*i:]))
		}
	default:
		f := formats[t]
		for ; len(dst) > 0; dst, src = dst[f.values:], src[f.bytes:] {
			decoders[t](dst[:f.values], src[:f.bytes])
		}
	}
}

// decoders holds the function that decodes one block of each quantised type. Each one's comment
// lists the block's fields in order, with their sizes in bytes.
var decoders = [...]func(dst []float32, block []byte){
	Q4_0: decodeQ40, Q4_1: decodeQ41, Q5_0: decodeQ50, Q5_1: decodeQ51, Q8_0: decodeQ80,
	Q2_K: decodeQ2K, Q3_K: decodeQ3K, Q4_K: decodeQ4K, Q5_K: decodeQ5K, Q6_K: decodeQ6K,
	IQ4_NL: decodeIQ4NL, IQ4_XS: decodeIQ4XS, MXFP4: decodeMXFP4,
}

// The levels that a nibble stands for.
var (
	centred   = [16]int8{-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7}
	nonlinear = [16]int8{-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}
	// fp4 holds the E2M1 floats doubled, which makes them integers.
	fp4 = [16]int8{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}
)

func half(b []byte) float32 { return FromHalf(binary.LittleEndian.Uint16(b)) }

// lookUp decodes 32 values: the low nibbles of 16 bytes, and then the high ones.
func lookUp(dst []float32, nibbles []byte, levels *[16]int8, scale float32) {
	for i, b := range nibbles[:16] {
		dst[i] = scale * float32(levels[b&15])
		dst[i+16] = scale * float32(levels[b>>4])
	}
}

// fiveBits decodes 32 values whose nibbles lie as for lookUp, with bit i of top above the i-th.
func fiveBits(dst []float32, nibbles []byte, top uint32, scale, offset float32) {
	for i, b := range nibbles[:16] {
		dst[i] = scale*float32(uint32(b&15)|top>>i&1<<4) + offset
		dst[i+16] = scale*float32(uint32(b>>4)|top>>(i+16)&1<<4) + offset
	}
}

// scale 2, nibbles 16.
func decodeQ40(dst []float32, b []byte) { lookUp(dst, b[2:], &centred, half(b)) }

// scale 2, offset 2, nibbles 16.
func decodeQ41(dst []float32, b []byte) { fiveBits(dst, b[4:], 0, half(b), half(b[2:])) }

// scale 2, top bits 4, nibbles 16.
func decodeQ50(dst []float32, b []byte) {
	fiveBits(dst, b[6:], binary.LittleEndian.Uint32(b[2:]), half(b), -16*half(b))
}

// scale 2, offset 2, top bits 4, nibbles 16.
func decodeQ51(dst []float32, b []byte) {
	fiveBits(dst, b[8:], binary.LittleEndian.Uint32(b[4:]), half(b), half(b[2:]))
}

// scale 2, signed bytes 32.
func decodeQ80(dst []float32, b []byte) {
	scale := half(b)
	for i, q := range b[2:] {
		dst[i] = scale * float32(int8(q))
	}
}

// scale 2, nibbles 16.
func decodeIQ4NL(dst []float32, b []byte) { lookUp(dst, b[2:], &nonlinear, half(b)) }

// exponent 1, nibbles 16. The scale is 2^(exponent−127), halved here to make up for fp4.
func decodeMXFP4(dst []float32, b []byte) {
	bits := uint32(b[0]-1) << 23
	if b[0] < 2 {
		bits = 1 << (21 + b[0]) // subnormal
	}
	lookUp(dst, b[1:], &fp4, math.Float32frombits(bits))
}
