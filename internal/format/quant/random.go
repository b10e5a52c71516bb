package quant

import (
	"encoding/binary"
	"math"
	"math/rand/v2"
)

// scaleFields says where a block keeps its half-precision scale, and how large that is when the
// values have a root mean square of one. Where the type has an offset, it follows the scale, and
// centres the values on zero when it is that many times the scale.
var scaleFields = [...]struct {
	at           int
	size, offset float32
}{
	Q4_0: {0, 1 / 4.6, 0}, Q4_1: {0, 1 / 4.6, -7.5}, Q5_0: {0, 1 / 9.2, 0}, Q5_1: {0, 1 / 9.2, -15.5},
	Q8_0: {0, 1 / 74.0, 0}, Q2_K: {80, 1 / 14.0, 1.5}, Q3_K: {108, 1 / 43.0, 0},
	Q4_K: {0, 1 / 258.0, 7.5}, Q5_K: {0, 1 / 526.0, 15.5}, Q6_K: {208, 1 / 1366.0, 0},
	IQ4_NL: {0, 1 / 68.0, 0}, IQ4_XS: {0, 1 / 1256.0, 0},
}

// Random returns n random values of type t, for tests and benchmarks. They are finite, with a mean
// near zero and a root mean square near RandomSize, and every packed field takes every value.
func Random(t Type, n int, rng *rand.Rand) []byte {
	data := make([]byte, Size(t, n), Size(t, n)+8)
	for i := 0; i < len(data); i += 8 {
		binary.LittleEndian.PutUint64(data[i:i+8], rng.Uint64())
	}
	for b := data; len(b) > 0; b = b[formats[t].bytes:] {
		tame(t, b, rng)
	}
	return data
}

// RandomSize is the typical magnitude of the values from [Random], which is that of real weights.
const RandomSize = 0.05

// tame gives the floating-point fields of a block of random bytes sensible values.
func tame(t Type, block []byte, rng *rand.Rand) {
	normal := RandomSize * float32(rng.NormFloat64())
	switch t {
	case F32:
		binary.LittleEndian.PutUint32(block, math.Float32bits(normal))
	case F16:
		binary.LittleEndian.PutUint16(block, ToHalf(normal))
	case BF16:
		binary.LittleEndian.PutUint16(block, ToBrain(normal))
	case MXFP4:
		block[0] = byte(120 + rng.IntN(3))
	default:
		field := scaleFields[t]
		scale := RandomSize * field.size * (1 + normal*4)
		if rng.IntN(2) == 0 {
			scale = -scale
		}
		binary.LittleEndian.PutUint16(block[field.at:], ToHalf(scale))
		if field.offset != 0 {
			binary.LittleEndian.PutUint16(block[field.at+2:], ToHalf(scale*field.offset))
		}
	}
}
