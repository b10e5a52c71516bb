package main

//nolint:revive // avo reads as assembly only with dot imports
import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
)

// A format says how to read one weight type. Kernels read a span of 256 weights at a time, as
// eight groups of 32, whatever the type's block. A weight is scale·level − minimum.
//
// Package quant documents the layouts.
type format struct {
	name  string
	bytes int  // of a span
	small bool // a block is one group, so a row's last span may be cut short
	split bool // each half of a group has its own scale and minimum

	// levels returns group g's, a byte each. They are from 0 to top, or if that is zero, signed.
	levels func(s span, g int) vec
	top    int

	// scales returns the eight groups'. If they are split, it returns the first eight halves' or,
	// for part 1, the last eight's. Without minimums, each minimum is its scale times zero point.
	scales    func(s span, part int) (scales, minimums vec)
	zeroPoint int
}

var formats = []format{
	{
		name: "Q4_0", bytes: 8 * 18, small: true, top: 15, zeroPoint: 8, scales: blockScales,
		levels: func(s span, g int) vec { return s.nibbles(18*g + 2) },
	},
	{
		name: "Q4_1", bytes: 8 * 20, small: true, top: 15, scales: blockScalesAndOffsets,
		levels: func(s span, g int) vec { return s.nibbles(20*g + 4) },
	},
	{
		name: "Q5_0", bytes: 8 * 22, small: true, top: 31, zeroPoint: 16, scales: blockScales,
		levels: func(s span, g int) vec { return s.withFifthBits(s.nibbles(22*g+6), 22*g+2) },
	},
	{
		name: "Q5_1", bytes: 8 * 24, small: true, top: 31, scales: blockScalesAndOffsets,
		levels: func(s span, g int) vec { return s.withFifthBits(s.nibbles(24*g+8), 24*g+4) },
	},
	{
		name: "Q8_0", bytes: 8 * 34, small: true, scales: blockScales,
		levels: func(s span, g int) vec { return load(s.at(34*g + 2)) },
	},
	{
		name: "IQ4_NL", bytes: 8 * 18, small: true, scales: blockScales,
		levels: func(s span, g int) vec { return nonlinear(s, 18*g+2) },
	},
	{
		name: "MXFP4", bytes: 8 * 17, small: true, top: 24, zeroPoint: 12, scales: exponentScales,
		levels: func(s span, g int) vec {
			return s.lookUp(17*g+1, 12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0)
		},
	},
	{
		name: "Q2_K", bytes: 84, split: true, top: 3,
		levels: func(s span, g int) vec { return s.crumbs(16, g, 0) },
		scales: func(s span, part int) (vec, vec) {
			packed := op2(VPMOVZXBD, s.at(8*part))
			return s.timesPair(80, op3(VPAND, pattern[int32](15), packed), op3(VPSRLD, U8(4), packed))
		},
	},
	{
		name: "Q3_K", bytes: 110, split: true, top: 7, zeroPoint: 4,
		levels: func(s span, g int) vec { return s.withField(s.crumbs(32, g, 0), 0, g, 1, 2) },
		scales: func(s span, part int) (vec, vec) {
			low := op3(VPSRLD, U8(4*part), op2(VPMOVZXBD, s.at(96)))
			high := s.spread(104, func(i int) int { return i%4*8 + i/4*2 + 4*part })
			return s.times(108, sixBits(low, high)), nil
		},
	},
	{
		name: "Q4_K", bytes: 144, top: 15, scales: packedScales,
		levels: func(s span, g int) vec { return s.field(16+g/2*32, g%2*4, 4, 0) },
	},
	{
		name: "Q5_K", bytes: 176, top: 31, scales: packedScales,
		levels: func(s span, g int) vec { return s.withField(s.field(48+g/2*32, g%2*4, 4, 0), 16, g, 1, 4) },
	},
	{
		name: "Q6_K", bytes: 210, split: true, top: 63, zeroPoint: 32,
		levels: func(s span, g int) vec { return s.withField(s.crumbs(128, g, 4), g/4*64+g%2*32, g/2%2*4, 4, 0) },
		scales: func(s span, part int) (vec, vec) { return s.times(208, op2(VPMOVSXBD, s.at(192+8*part))), nil },
	},
	{
		name: "IQ4_XS", bytes: 136,
		levels: func(s span, g int) vec { return nonlinear(s, 8+16*g) },
		scales: func(s span, _ int) (vec, vec) {
			low, high := s.spread(4, func(i int) int { return 4 * i }), s.spread(2, func(i int) int { return 2 * i })
			return s.times(0, sixBits(low, high)), nil
		},
	},
}

func nonlinear(s span, offset int) vec {
	return s.lookUp(offset, -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
}

func blockScales(s span, _ int) (scales, minimums vec) { return op2(VCVTPH2PS, s.words(0)), nil }

func blockScalesAndOffsets(s span, _ int) (scales, minimums vec) {
	return op2(VCVTPH2PS, s.words(0)), op2(VCVTPH2PS, op3(VPXOR, pattern[uint16](0x8000), s.words(2)))
}

// exponentScales returns 2^(e−128) for each block's first byte e. Of the two ways in which it makes
// the bits, the second is for the subnormal numbers, and only there is it the greater.
func exponentScales(s span, _ int) (scales, minimums vec) {
	e := op3(VPAND, pattern[int32](255), op2(VPMOVZXWD, s.words(0)))
	normal := op3(VPSLLD, U8(23), op3(VPSUBD, pattern[int32](1), e))
	return op3(VPMAXSD, normal, op3(VPSLLD, U8(21), op3(VPADDD, pattern[int32](1), e))), nil
}

// packedScales reads the six-bit scales and minimums of Q4_K and Q5_K, four to a 32-bit lane.
func packedScales(s span, _ int) (scales, minimums vec) {
	head, upper := XMM(), XMM()
	VMOVDQU(s.at(0), head)
	low := op3(VPSRLVD, pattern[int32](0, 0, 0, 4), op3(VPSHUFD, U8(0b11_10_11_01), head))
	low = op3(VPAND, pattern[int32](0x3f3f3f3f, 0x0f0f0f0f), low)
	high := op3(VPSRLD, U8(2), op3(VPSHUFD, U8(0b10_00_01_00), head))
	both := op3(VPOR, low, op3(VPAND, pattern[int32](0, 0x30303030), high))
	VPUNPCKHQDQ(both, both, upper)
	return s.timesPair(0, op2(VPMOVZXBD, both), op2(VPMOVZXBD, upper))
}

// sixBits returns the scales, less 32, whose nibbles and top crumbs start the lanes of low and high.
func sixBits(low, high vec) vec {
	top := op3(VPAND, pattern[int32](0x30), op3(VPSLLD, U8(4), high))
	return op3(VPSUBD, pattern[int32](32), op3(VPOR, top, op3(VPAND, pattern[int32](15), low)))
}
