package main

//nolint:revive // avo reads as assembly only with dot imports
import (
	"math"
	"math/bits"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
)

// A format says how to read one weight type. Kernels read a span of 256 weights at a time, as
// eight groups of 32, whatever the type's block. A weight is scale·(level − zero) − minimum.
//
// Package quant documents the layouts.
type format struct {
	name     string
	bytes    int  // of a span
	block    int  // the groups in a block that is smaller than a span, so that a row's last span may be cut short
	wide     bool // its levels are as wide.go describes
	split    bool // each half of a group has its own scale and minimum
	minimums bool // it stores some; otherwise they are zero
	onlyAVX2 bool // AVX-512 has no stream of its own
	reorder  bool // AVX2's stream gains from being scheduled
	inPairs  bool // levels has groups 2g and 2g+1 in place of g and g+4, and so have the lanes

	// levels returns half h of group g < 4, and beside it the same half of group g+4. The levels are
	// a byte each, from 0 to top, or if that is zero, signed.
	levels    func(s span, g, h int) vec
	top, zero int
	coding    *coding // if they come from a codebook

	// scales returns the eight groups', or if they are split, those of their halves h.
	scales func(s span, h int) scaling
	table  *table // if those that would lead the blocks lie apart

	// planes takes in a span's levels with VBMI. Without it, such processors use AVX-512's stream.
	planes func(k *planes)
}

// A scaling has a lane for each group of a span.
type scaling struct{ scales, minimums vec }

var formats = []format{
	{
		name: "Q4_0", bytes: 8 * 18, block: 1, top: 15, zero: 8, scales: blockScales,
		planes: fromFields(nil, blockNibbles(18, 2)),
		levels: func(s span, g, h int) vec { return s.nibbles(s.ofBlocks(g, 2), h) },
	},
	{
		name: "Q4_1", bytes: 8 * 20, block: 1, minimums: true, top: 15, scales: blockScalesAndOffsets,
		planes: fromFields(nil, blockNibbles(20, 4)),
		levels: func(s span, g, h int) vec { return s.nibbles(s.ofBlocks(g, 4), h) },
	},
	{
		name: "Q5_0", bytes: 8 * 22, block: 1, top: 31, zero: 16, scales: blockScales,
		planes: fromFields(nil, blockNibbles(22, 6), inOrderFields(1, 32, 22, 2)),
		levels: func(s span, g, h int) vec {
			return withFifthBits(s.nibbles(s.ofBlocks(g, 6), h), s.ofBlocks(g, 2), h)
		},
	},
	{
		name: "Q5_1", bytes: 8 * 24, block: 1, minimums: true, top: 31, scales: blockScalesAndOffsets,
		planes: fromFields(nil, blockNibbles(24, 8), inOrderFields(1, 32, 24, 4)),
		levels: func(s span, g, h int) vec {
			return withFifthBits(s.nibbles(s.ofBlocks(g, 8), h), s.ofBlocks(g, 4), h)
		},
	},
	{
		name: "Q8_0", bytes: 8 * 34, block: 1, scales: blockScales,
		levels: func(s span, g, h int) vec { return s.ofBlocks(g, 2+16*h) },
	},
	{
		name: "IQ4_NL", bytes: 8 * 18, block: 1, reorder: true, scales: blockScales,
		planes: fromFields(nonlinear, blockNibbles(18, 2)),
		levels: func(s span, g, h int) vec { return s.lookUp(s.nibbles(s.ofBlocks(g, 2), h), nonlinear) },
	},
	{
		name: "MXFP4", bytes: 8 * 17, block: 1, top: 24, zero: 12, reorder: true, scales: exponentScales,
		planes: fromFields(fp4, blockNibbles(17, 1)),
		levels: func(s span, g, h int) vec { return s.lookUp(s.nibbles(s.ofBlocks(g, 1), h), fp4) },
	},
	{
		name: "MXFP4_APART", bytes: 8 * 16, block: 1, top: 24, zero: 12, reorder: true, scales: exponentScales,
		table:  &table{tileRows: 1, spanBytes: 8},
		planes: fromNibblesInOrder(fp4),
		levels: func(s span, g, h int) vec { return s.lookUp(s.nibblesInOrder(g, h), fp4) },
	},
	{
		name: "Q2_K", bytes: 84, split: true, minimums: true, top: 3,
		planes: fromFields(nil, stackedFields(2, 16)),
		levels: func(s span, g, h int) vec { return s.field(s.pair(16+16*h, 32), 2*g, 2, 0) },
		scales: func(s span, h int) scaling {
			packed := op2(VPMOVZXWD, s.at(0))
			nibble := func(i int) vec { return op3(VPAND, pattern[int32](15), shifted(packed, -4*i)) }
			return s.timesPair(80, nibble(2*h), nibble(2*h+1))
		},
	},
	{
		name: "Q3_K", bytes: 110, split: true, top: 7, zero: 4,
		planes: fromFields(nil, stackedFields(2, 32), stackedFields(1, 0)),
		levels: func(s span, g, h int) vec {
			return s.withTopBits(s.field(s.pair(32+16*h, 32), 2*g, 2, 0), 16*h, g, 4)
		},
		scales: func(s span, h int) scaling {
			twice := XMM()
			VPBROADCASTQ(s.at(96), twice)
			low := op3(VPSRLVD, lanesOf(func(g int) int { return 8*h + g/4*4 }), op2(VPMOVZXWD, twice))
			high := s.spread(104, func(g int) int { return (2*g+h)%4*8 + g/2*2 })
			return s.times(108, sixBits(low, high))
		},
	},
	{
		name: "Q4_K", bytes: 144, minimums: true, top: 15, scales: packedScales,
		planes: fromFields(nil, stackedFields(4, 16)),
		levels: func(s span, g, h int) vec { return s.nibbles(s.pair(16+g/2*32+16*h, 64), g%2) },
	},
	{
		name: "Q5_K", bytes: 176, minimums: true, top: 31, scales: packedScales,
		planes: fromFields(nil, stackedFields(4, 48), stackedFields(1, 16)),
		levels: func(s span, g, h int) vec {
			return s.withTopBits(s.nibbles(s.pair(48+g/2*32+16*h, 64), g%2), 16+16*h, g, 16)
		},
	},
	{
		name: "Q6_K", bytes: 210, split: true, top: 63, zero: 32,
		planes: fromFields(nil, bitField{4, func(w int) int { return 8*(w/128*64+w%64) + w/64%2*4 }}, stackedFields(2, 128)),
		levels: func(s span, g, h int) vec {
			return s.withField(s.nibbles(s.pair(g%2*32+16*h, 64), g/2), s.pair(128+16*h, 32), 2*g, 2, 4)
		},
		scales: func(s span, h int) scaling {
			onTop := op3(VPSHUFB, lanesOf(func(g int) int { return (2*g + h) << 24 }), s.twice(192))
			return s.times(208, op3(VPSRAD, U8(24), onTop))
		},
	},
	{
		name: "IQ4_XS", bytes: 136, reorder: true,
		planes: fromFields(nonlinear, blockNibbles(16, 8)),
		levels: func(s span, g, h int) vec { return s.lookUp(s.nibbles(s.pair(8+16*g, 64), h), nonlinear) },
		scales: func(s span, _ int) scaling {
			low, high := s.spread(4, func(g int) int { return 4 * g }), s.spread(2, func(g int) int { return 2 * g })
			return s.times(0, sixBits(low, high))
		},
	},
	{
		name: "Q1_0", bytes: 2 * 18, block: 4, top: 3, zero: 1, scales: headScales,
		planes: fromFields([]int8{0, 2}, inOrderFields(1, 128, 18, 2)),
		levels: func(s span, g, h int) vec {
			return op3(VPAND, s.mask(1, 1), s.whereSet(s.ofBlocks(0, 2), func(i int) int { return 32*g + 16*h + i%16 }))
		},
	},
	{
		name: "Q2_0", bytes: 4 * 18, block: 2, top: 3, zero: 1, scales: headScales,
		planes: fromFields(nil, inOrderFields(2, 64, 18, 2)),
		levels: func(s span, g, h int) vec {
			owners := op3(VPSHUFB, bytesOf(func(i int) int { return 4*h + i%16/4 }), s.eights(g, 2+g%2*8))
			crumbs := op3(VPAND, s.held(pattern[uint8](3, 3<<2, 3<<4, 3<<6)), owners)
			return s.lookUp(s.nibbles(op3(VPOR, crumbs, shifted(crumbs, -4)), 0), []int8{0, 1, 2, 3, 1, 0, 0, 0, 2, 0, 0, 0, 3, 0, 0, 0})
		},
	},
	{
		name: "TQ1_0", bytes: 54, top: 2, zero: 1, onlyAVX2: true, reorder: true, levels: ternaryDigits,
		scales: func(s span, _ int) scaling { return scaling{scales: op2(VCVTPH2PS, s.half(52))} },
	},
	{
		name: "TQ2_0", bytes: 66, top: 3, zero: 1,
		planes: fromFields(nil, stackedFields(2, 0)),
		levels: func(s span, g, h int) vec { return s.field(s.pair(16*h, 32), 2*g, 2, 0) },
		scales: func(s span, _ int) scaling { return scaling{scales: op2(VCVTPH2PS, s.half(64))} },
	},
	nvfp4("NVFP4", 0),
	nvfp4("NVFP4_SCALED", 4),
	nvfp4("NVFP4_APART", 0).with(table{tileRows: 1 << 30}),
	fp8("F8_E4M3", 1, 0),
	fp8("F8_BLOCK", 4, 4),
	fp8("F8_APART", 4, 0).with(table{tileRows: 128, spanBytes: 2 * 4}),
}

// The levels that a nibble stands for.
var (
	nonlinear = []int8{-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}
	fp4       = []int8{12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0}
)

// parts returns how many scales a group has.
func (f format) parts() int {
	if f.split {
		return 2
	}
	return 1
}

func (f format) signed() bool { return f.top == 0 && !f.wide }

func (f format) small() bool { return f.block > 0 }

// lane returns the one that stands for group g.
func (f format) lane(g int) int {
	if f.inPairs {
		return g/2 + g%2*4
	}
	return g
}

// blockOf returns where the small block that has group g starts.
func (f format) blockOf(g int) int { return (g - g%f.block) * f.bytes / 8 }

// headroom returns how many sums of two products, of a level and an activation, fit in 16 bits.
func (f format) headroom() int {
	if f.signed() {
		return 1
	}
	return 1 << (bits.Len(uint(math.MaxInt16/(2*127*f.top))) - 1) // a power of two
}

func blockScales(s span, _ int) scaling { return scaling{scales: op2(VCVTPH2PS, s.words(0))} }

func blockScalesAndOffsets(s span, _ int) scaling {
	return scaling{op2(VCVTPH2PS, s.words(0)), op2(VCVTPH2PS, op3(VPXOR, pattern[uint16](0x8000), s.words(2)))}
}

// headScales is blockScales for blocks of several groups.
func headScales(s span, _ int) scaling {
	return scaling{scales: fromHalves(op3(VPAND, pattern[int32](0xffff), s.heads(0)))}
}

// nvfp4 describes NVFP4, whose blocks may start with a factor of so many bytes.
func nvfp4(name string, factor int) format {
	return format{
		name: name, bytes: 4 * (factor + 36), block: 2, split: true, top: 24, zero: 12, reorder: true,
		planes: fromNVFP4(factor),
		levels: func(s span, g, h int) vec {
			lowThenHigh := op3(VPSRLVD, pattern[int32](0, 0, 4, 4), s.eights(g, factor+4+g%2*16+8*h))
			return s.lookUp(s.nibbles(lowThenHigh, 0), fp4)
		},
		scales: func(s span, h int) scaling {
			codes := op3(VPAND, pattern[int32](127), op3(VPSRLVD, lanesOf(func(g int) int { return g%2*16 + 8*h }), s.heads(factor)))
			codes = op3(VPANDN, codes, op3(VPCMPEQD, pattern[int32](127), codes))
			scales := op3(VMULPS, float(128), fromHalves(shifted(codes, 7))) // a half with its fields is 1/256 of an E4M3
			if factor > 0 || s.table != nil {
				VMULPS(s.leads().heads(0), scales, scales)
			}
			return scaling{scales: scales}
		},
	}
}

// ternaryDigits returns the levels of TQ1_0. A byte is a fraction of 256: times a power of three it
// loses its first digits, and times three more it carries out the next. Words do that for every other byte.
func ternaryDigits(s span, g, h int) vec {
	var bytes vec
	digit := func(int) int { return 2*(g-1) + h } // which of its bytes' digits word i of group g+4 wants
	switch {
	case g == 0:
		bytes, digit = s.twice(16*h), func(int) int { return 4 }
	case g == 3 && h == 1:
		bytes, digit = s.twice(16), func(i int) int { return i / 2 }
		VPBLENDD(U8(0xf0), op2(VPBROADCASTD, s.at(48)), bytes, bytes)
	default:
		bytes = s.pair(16*h, 32-16*h)
	}
	carry := func(words vec, shift int) vec {
		powers := make([]uint16, 16)
		for i := range 8 {
			powers[i], powers[8+i] = uint16(math.Pow(3, float64(g)))<<shift, uint16(math.Pow(3, float64(digit(i))))<<shift
		}
		return op3(VPMULHUW, s.held(pattern[uint16](3)), op3(VPMULLW, pattern(powers...), words))
	}
	return op3(VPOR, carry(bytes, 8), shifted(carry(op3(VPAND, s.held(pattern[uint16](0xff00)), bytes), 0), 8))
}

// fromHalves widens the half-precision float that each lane holds, with nothing above it.
func fromHalves(v vec) vec { return op2(VCVTPH2PS, inOrder(op3(VPACKUSDW, v, v)).AsX()) }

// exponentScales returns 2^(e−128) for each block's first byte e. Of the two ways in which it makes
// the bits, the second is for the subnormal numbers, and only there is it the greater.
func exponentScales(s span, _ int) scaling {
	e := s.leads().firstBytes()
	normal := op3(VPSLLD, U8(23), op3(VPSUBD, pattern[int32](1), e))
	return scaling{scales: op3(VPMAXSD, normal, op3(VPSLLD, U8(21), op3(VPADDD, pattern[int32](1), e)))}
}

// packedScales reads the six-bit scales and minimums of Q4_K and Q5_K, at first four to a 32-bit lane.
func packedScales(s span, _ int) scaling {
	head := s.twice(0)
	// The first four groups are in the low 128 bits, and the others in the high ones.
	low := op3(VPSRLVD, pattern[int32](0, 0, 0, 0, 0, 0, 4, 0), op3(VPERMILPS, pattern[int32](0, 1, 2, 0, 0, 3, 3, 0), head))
	low = op3(VPAND, lanesOf(func(i int) int { return []int{0x3f3f3f3f, 0x0f0f0f0f}[i/4] }), low)
	both := op3(VPOR, low, op3(VPAND, lanesOf(func(i int) int { return i / 4 * 0x30303030 }), shifted(head, -2)))
	widen := func(lane int) vec { return op3(VPSHUFB, lanesOf(func(i int) int { return -256 + 4*lane + i%4 }), both) }
	return s.timesPair(0, widen(1), widen(2))
}

// sixBits returns the scales, less 32, whose nibbles and top crumbs start the lanes of low and high.
func sixBits(low, high vec) vec {
	top := op3(VPAND, pattern[int32](0x30), op3(VPSLLD, U8(4), high))
	return op3(VPSUBD, pattern[int32](32), op3(VPOR, top, op3(VPAND, pattern[int32](15), low)))
}
