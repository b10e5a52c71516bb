package main

//nolint:revive // avo reads as assembly only with dot imports
import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
)

// The levels of a wide format are E4M3 floats times 512, which are integers of 18 bits. Its function
// levels returns their codes. It has no panels, so every token goes through its stream.

// wideProducts returns 32-bit sums of the codes' levels times the activations at x. A level is a
// significand of four bits times a power of two, and each of those is multiplied in in its turn.
func (s span) wideProducts(codes vec, x Op) vec {
	table := func(f func(i int) int) vec { return s.held(bytesOf(func(i int) int { return f(i % 16) })) }
	signed, size := op3(VPSIGNB, codes, op2(VMOVUPS, x)), op3(VPAND, pattern[uint8](127), codes)

	// The leading one makes a significand larger than its code only if the code is subnormal, and has none.
	significands := op3(VPMINUB, size, op3(VPSHUFB, size, table(func(i int) int { return 8 | i })))
	even := op3(VPMADDUBSW, signed, op3(VPAND, pattern[uint16](255), significands))
	odd := op3(VPSUBW, even, op3(VPMADDUBSW, signed, significands))

	evenFirst := bytesOf(func(i int) int { return i%8*2 + i%16/8 })
	exponents := op3(VPSHUFB, evenFirst, op3(VPAND, pattern[uint8](15), shifted(size, -3)))
	low := op3(VPSHUFB, exponents, table(func(e int) int { return 1 << max(e-1, 0) }))
	high := op3(VPSHUFB, exponents, table(func(e int) int { return 1 << max(e-1, 0) >> 8 }))
	return op3(VPADDD, op3(VPMADDWD, even, op3(VPUNPCKLBW, high, low)), op3(VPMADDWD, odd, op3(VPUNPCKHBW, high, low)))
}

// wideLevels returns the levels of eight codes as floats, by way of the halves that have their fields.
func wideLevels(codes Mem) vec {
	v := XMM()
	VPMOVSXBW(codes, v)
	return op3(VMULPS, float(0x1p17), op2(VCVTPH2PS, op3(VPAND, pattern[uint16](0xbf80), op3(VPSLLW, U8(7), v))))
}
