package quant

import "math"

// FromHalf returns the value of the IEEE 754 half-precision number with the given bits.
func FromHalf(h uint16) float32 {
	sign, rest := uint32(h&0x8000)<<16, uint32(h&0x7fff)
	switch {
	case rest >= 0x7c00: // infinity or NaN
		return math.Float32frombits(sign | 0x7f800000 | rest<<13)
	case rest >= 0x0400:
		return math.Float32frombits(sign | (rest<<13 + (127-15)<<23))
	default: // zero or subnormal
		return math.Float32frombits(sign | math.Float32bits(float32(rest)*0x1p-24))
	}
}

// ToHalf returns the bits of the half-precision number nearest to f, with ties to even.
func ToHalf(f float32) uint16 {
	bits := math.Float32bits(f)
	sign, rest := uint16(bits>>16)&0x8000, bits&0x7fffffff
	switch size := math.Float32frombits(rest); {
	case rest > 0x7f800000:
		return sign | 0x7e00
	case size >= 65520:
		return sign | 0x7c00
	case size >= 0x1p-14:
		return sign | uint16(roundOff(rest-(127-15)<<23, 13))
	default:
		return sign | uint16(math.RoundToEven(float64(size)*0x1p24))
	}
}

// FromBrain returns the value of the bfloat16 number with the given bits.
func FromBrain(b uint16) float32 { return math.Float32frombits(uint32(b) << 16) }

// ToBrain returns the bits of the bfloat16 number nearest to f, with ties to even.
func ToBrain(f float32) uint16 {
	bits := math.Float32bits(f)
	if bits&0x7fffffff > 0x7f800000 {
		return uint16(bits>>16) | 0x40 // rounding might carry a NaN into an infinity
	}
	return uint16(roundOff(bits, 16))
}

// roundOff drops the low n bits, rounding to nearest with ties to even.
func roundOff(bits uint32, n int) uint32 { return (bits + 1<<(n-1) - 1 + bits>>n&1) >> n }
