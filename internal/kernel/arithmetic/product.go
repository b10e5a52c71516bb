// Package arithmetic defines, to the bit, how a token goes through quantised weights. The CPU's
// kernels and a GPU's decoding kernels are tested against it, which is why either may compute an
// expert and nobody can tell which did.
//
// All numbers are float32. Each operation is rounded on its own, to nearest with ties to even, but
// for fma, which rounds a·b + c once. Subnormal numbers are kept. One NaN is as good as another.
//
// # The product of a row of weights and an input
//
// Both are cut into groups of 32 values. First each group of the input is rounded to 8 bits:
//
//	largest = the largest |x[i]|, or NaN if there is one
//	scale   = largest·(1/127) + (largest − largest)    // NaN unless all are finite
//	q[i]    = the integer nearest to x[i]·(127/max(largest, 2⁻¹²⁰))
//
// A weight is Scale·level + Offset, as [quant.Run] has it. The sums over a group are of integers, so
// they are exact in any order, and they fit a float32:
//
//	term = Scale·Σ level[i]·q[i]
//	term = fma(Offset, Σ q[i], term)                   // if the type has offsets
//
// A type with a scale for each run of 16 has such a term for each, and the group's is their sum. The
// levels of FP8 have 18 bits, so its exact sum needs an int32, and is rounded to a float32 once.
// Eight sums, which start at +0, then take the groups g = 0, 1, 2, … in turn:
//
//	s[g%8] = fma(term, scale, s[g%8])
//
// The product is ((s₀+s₄) + (s₂+s₆)) + ((s₁+s₅) + (s₃+s₇)). A bias, if there is one, is added last.
//
// # Activations
//
// They are made of [TimesSigmoid], as [Activate] spells out.
package arithmetic

import (
	"math"

	"github.com/sluice/sluice/internal/format/quant"
)

// Go may fuse a product with a sum, even across statements, unless the product is converted. That is
// what the conversions of float32 to float32 in this package are for.

// Dot returns the product of a row of quantised weights and x, which is as long.
func Dot(t quant.Type, row []byte, x []float32) float32 {
	var sum Sum
	var weights quant.Group
	for g := range len(x) / quant.GroupValues {
		weights.Unpack(t, row, g)
		input := Round(x[g*quant.GroupValues:])
		sum.Add(t, g, &weights, &input)
	}
	return sum.Total()
}

// Rounded is a group of the input in 8 bits, as two runs.
type Rounded struct {
	Levels [2][quant.RunValues]int8
	Sums   [2]int32 // of each run's levels
	Scale  float32  // if this is NaN, the rest means nothing
}

// Round rounds the group that x starts with.
func Round(x []float32) Rounded {
	x = x[:quant.GroupValues]
	var bits uint32 // magnitudes order as their bits do, with NaN on top
	for _, v := range x {
		bits = max(bits, math.Float32bits(v)&^(1<<31))
	}
	largest := math.Float32frombits(bits)
	r := Rounded{Scale: float32(largest*(1.0/127)) + (largest - largest)}
	inverse := 127 / max(largest, 0x1p-120)
	for i, v := range x {
		level := int8(nearest(v * inverse))
		r.Levels[i/quant.RunValues][i%quant.RunValues] = level
		r.Sums[i/quant.RunValues] += int32(level)
	}
	return r
}

// A Sum is a product under way. The zero value has no groups yet.
type Sum [8]float32

// Add takes in group g, after those before it.
func (s *Sum) Add(t quant.Type, g int, w *quant.Group, x *Rounded) {
	var first, second int32
	if quant.Wide(t) {
		first, second = wideDot(&w[0].Levels, &x.Levels[0]), wideDot(&w[1].Levels, &x.Levels[1])
	} else {
		first, second = dot(&w[0].Levels, &x.Levels[0]), dot(&w[1].Levels, &x.Levels[1])
	}
	var term float32
	if quant.Split(t) {
		term = weigh(t, &w[0], first, x.Sums[0]) + weigh(t, &w[1], second, x.Sums[1])
	} else {
		term = weigh(t, &w[0], first+second, x.Sums[0]+x.Sums[1])
	}
	s[g%8] = fma(term, x.Scale, s[g%8])
}

// Total returns the product.
func (s *Sum) Total() float32 {
	return ((s[0] + s[4]) + (s[2] + s[6])) + ((s[1] + s[5]) + (s[3] + s[7]))
}

// dot is unrolled, since processors without assembly spend most of their time in it.
func dot(a, b *[quant.RunValues]int8) int32 {
	four := func(i int) int32 {
		return int32(a[i])*int32(b[i]) + int32(a[i+1])*int32(b[i+1]) + int32(a[i+2])*int32(b[i+2]) + int32(a[i+3])*int32(b[i+3])
	}
	return four(0) + four(4) + four(8) + four(12)
}

func wideDot(codes, b *[quant.RunValues]int8) (sum int32) {
	for i, code := range codes {
		sum += quant.WideLevel(code) * int32(b[i])
	}
	return sum
}

// weigh returns the term of weights that are scaled as w is, given the two sums of integers.
func weigh(t quant.Type, w *quant.Run, products, inputs int32) float32 {
	term := float32(w.Scale * float32(products))
	if quant.HasOffsets(t) {
		return fma(w.Offset, float32(inputs), term)
	}
	return term
}
