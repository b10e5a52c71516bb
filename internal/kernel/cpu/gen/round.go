package main

//nolint:revive // avo reads as assembly only with dot imports
import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
)

// The layout of package cpu's span of 8-bit activations, whose values come first.
const (
	xScales   = 256
	xSums     = xScales + 8*4
	xHalfSums = xSums + 8*4
	xBytes    = xHalfSums + 16*4
)

// xSums returns where the activations keep the sums that go with the given part of the format's scales.
func (f format) xSums(part int) int {
	if f.split {
		return xHalfSums + 8*4*part
	}
	return xSums
}

// xValues returns where a group's first 16 values lie in the span at x, given four times its number.
// The others are 32 bytes on.
func xValues(x Op, g scalar) scalar {
	p, side := clone(g), clone(g)
	ANDQ(U8(4*3), p)
	SHLQ(U8(4), p)
	ANDQ(U8(4*4), side)
	ADDQ(side, p)
	ADDQ(x, p)
	return p
}

func round() {
	signature := "func(dst *int8, first int, x *float32, groups int)"
	function("roundGroups", signature, "rounds x into groups of the span at dst, from the first on.", func() {
		dst, g, x := at(arg("dst")), arg("first"), arg("x")
		SHLQ(U8(2), g) // four times the group's number
		repeat(arg("groups"), func() {
			var values [4]vec
			for i := range values {
				values[i] = load(at(x).Offset(32 * i))
			}
			largest := magnitude(values)
			scale := op3(VADDPS, op3(VSUBPS, largest, largest), op3(VMULPS, float(1.0/127), largest))
			inverse := op3(VDIVPS, op2(VBROADCASTSS, op3(VPMAXSD, float(0x1p-120), largest)), load(float(127)))
			for i, v := range values {
				values[i] = op2(VCVTPS2DQ, op3(VMULPS, inverse, v))
			}
			bytes := op3(VPACKSSWB, op3(VPACKSSDW, values[3], values[2]), op3(VPACKSSDW, values[1], values[0]))
			storeApart(op3(VPERMD, bytes, load(pattern[int32](0, 4, 1, 5, 2, 6, 3, 7))), at(xValues(dst.Base, g)), 32)

			sums := fold(VPADDD, op3(VPHADDD, op3(VPADDD, values[3], values[2]), op3(VPADDD, values[1], values[0])))
			VCVTDQ2PS(op3(VPHADDD, sums, sums), sums)
			VMOVSS(scale, dst.Idx(g, 1).Offset(xScales))
			VMOVSS(op3(VHADDPS, sums, sums), dst.Idx(g, 1).Offset(xSums))
			VMOVSS(sums, dst.Idx(g, 1).Offset(xHalfSums))
			VEXTRACTPS(U8(1), sums, dst.Idx(g, 1).Offset(xHalfSums+8*4))
			advance(g, 4)
			advance(x, 128)
		})
	})
}

// magnitude returns the largest absolute value. It compares bits, by which a NaN is the largest.
func magnitude(values [4]vec) vec {
	for i, v := range values {
		values[i] = op3(VPAND, pattern[int32](0x7fffffff), v)
	}
	return reduce(VPMAXSD, op3(VPMAXSD, op3(VPMAXSD, values[0], values[1]), op3(VPMAXSD, values[2], values[3])))
}
