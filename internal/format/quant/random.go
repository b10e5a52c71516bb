package quant

import (
	"encoding/binary"
	"math"
	"math/rand/v2"
)

// Random returns n random values of type t, for tests and benchmarks. They are finite, with a mean
// near zero and a root mean square near RandomSize, and every packed field takes every value.
// Those of a type that keeps its scales apart need [RandomScales].
func Random(t Type, n int, rng *rand.Rand) []byte {
	data := make([]byte, Size(t, n), Size(t, n)+8)
	for i := 0; i < len(data); i += 8 {
		binary.LittleEndian.PutUint64(data[i:i+8], rng.Uint64())
	}
	if !Apart(t) {
		formats[t].tame.each(data, formats[t].bytes, rng)
	}
	return data
}

// RandomScales returns the table for a matrix from [Random], which is empty if its type has none.
func RandomScales(t Type, rows, cols int, rng *rand.Rand) []byte {
	scales := make([]byte, ScalesSize(t, rows, cols))
	if Apart(t) {
		formats[Joined(t)].tame.each(scales, scaleBytes(t), rng) // it touches only the scale
	}
	return scales
}

// RandomSize is the typical magnitude of the values from [Random], which is that of real weights.
const RandomSize = 0.05

// A tamer gives the floating-point fields of a block of random bytes sensible values. Normal is a
// random value of the typical size.
type tamer func(block []byte, normal float32, rng *rand.Rand)

func (tame tamer) each(blocks []byte, size int, rng *rand.Rand) {
	for ; len(blocks) > 0; blocks = blocks[size:] {
		tame(blocks[:size], RandomSize*float32(rng.NormFloat64()), rng)
	}
}

func tameF32(block []byte, normal float32, _ *rand.Rand) {
	binary.LittleEndian.PutUint32(block, math.Float32bits(normal))
}

func tame16(narrow func(float32) uint16) tamer {
	return func(block []byte, normal float32, _ *rand.Rand) { binary.LittleEndian.PutUint16(block, narrow(normal)) }
}

// randomScale returns a scale, of either sign, for values whose root mean square is size without it.
func randomScale(size, normal float32, rng *rand.Rand) float32 {
	return RandomSize * (1 / size) * (1 + normal*4) * float32(2*rng.IntN(2)-1)
}

// scaleAt tames a block that has a half-precision scale at the given byte. Size is as for randomScale.
func scaleAt(at int, size float32) tamer { return scaleAndOffsetAt(at, size, 0) }

// scaleAndOffsetAt is scaleAt where an offset follows, which centres the values on zero when it is so
// many times the scale.
func scaleAndOffsetAt(at int, size, times float32) tamer {
	return func(block []byte, normal float32, rng *rand.Rand) {
		scale := randomScale(size, normal, rng)
		binary.LittleEndian.PutUint16(block[at:], ToHalf(scale))
		if times != 0 {
			binary.LittleEndian.PutUint16(block[at+2:], ToHalf(scale*times))
		}
	}
}

func tameIQ1M(block []byte, normal float32, rng *rand.Rand) {
	scale := ToHalf(randomScale(7.2, normal, rng))
	for i := range 4 {
		block[49+2*i] = block[49+2*i]&15 | byte(scale>>(4*i))<<4
	}
}

func tameMXFP4(block []byte, _ float32, rng *rand.Rand) { block[0] = byte(120 + rng.IntN(3)) }

func tameNVFP4(block []byte, _ float32, _ *rand.Rand) {
	for i := range block[:4] {
		block[i] %= 17 // up to 2⁻⁵
	}
}

func tameNVFP4Scaled(block []byte, normal float32, rng *rand.Rand) {
	tameF32(block, randomScale(300, normal, rng), rng)
}

func tameF8(block []byte, _ float32, _ *rand.Rand) {
	for i := range block {
		block[i] &^= 0x60 // below 2⁻³
	}
}

func tameF8Block(block []byte, normal float32, rng *rand.Rand) {
	tameF32(block, randomScale(110, normal, rng), rng)
}
