package main

//nolint:revive // avo reads as assembly only with dot imports
import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
)

// The levels of a wide format are E4M3 floats times 512, which are integers of 18 bits. Its function
// levels returns their codes. A level is a factor of five bits, which mostly follows from the code's low
// nibble, times a power of two, which follows from the high one.

// fp8 describes a wide format whose blocks have so many groups, and may start with a scale of so many bytes.
func fp8(name string, block, scale int) format {
	return format{
		name: name, bytes: 256 + 8/block*scale, block: block, wide: true, onlyAVX2: true, reorder: true,
		planes: fromE4M3(inOrderFields(8, 32*block, 32*block+scale, scale)),
		levels: func(s span, g, h int) vec { return s.ofBlocks(g, scale+g%block*32+16*h) },
		scales: func(s span, _ int) scaling {
			if scale == 0 && s.table == nil {
				return scaling{scales: load(float(0x1p-9))}
			}
			return scaling{scales: op3(VMULPS, float(0x1p-9), s.leads().heads(0))}
		},
	}
}

// paired returns a wide format as its stream reads it, with group 2g+1 beside group 2g. The runs in
// which the two meet then take one load, and the other two a blend, so neither needs a shuffle.
func (f format) paired() format {
	f.inPairs = true
	f.levels = func(s span, g, h int) vec {
		first := 32*2*g + (2*g/f.block+1)*(f.bytes-256)*f.block/8
		switch {
		case s.groups != nil:
			return s.ofGroups(2*g, first+16*h, 2*g+1, first+48-16*h)
		case h == 1:
			return load(s.at(first + 16))
		}
		ends := load(s.at(first))
		VPBLENDD(U8(0xf0), s.at(first+32), ends, ends)
		return ends
	}
	return f
}

// wideFactors returns each code's factor. That of a code below 16, subnormal or not, is the code itself.
func wideFactors(codes vec, held func(Mem) vec) vec {
	size := op3(VPAND, pattern[uint8](127), codes)
	return op3(VPMINUB, size, op3(VPSHUFB, size, held(byNibble(func(i int) int { return (8 + i%8) << (i / 8) }))))
}

// widePower returns the power, with its sign, for a high nibble.
func widePower(nibble int) int { return (1 - nibble/8*2) << max(nibble%8*2-1, 0) }

func highNibbles(codes vec) vec { return op3(VPAND, pattern[uint8](15), shifted(codes, -4)) }

// wideProducts returns 32-bit sums of the codes' levels times the activations. Those at x have zero in
// every odd place, and those one span on in every even place, so that each product gets 16 bits to
// itself before its power is multiplied in.
func (s span) wideProducts(codes vec, x Mem) vec {
	factors := wideFactors(codes, s.held)
	evenFirst := op3(VPSHUFB, byNibble(func(i int) int { return i%8*2 + i/8 }), highNibbles(codes))
	low := op3(VPSHUFB, evenFirst, s.held(byNibble(widePower)))
	high := op3(VPSHUFB, evenFirst, s.held(byNibble(func(i int) int { return widePower(i) >> 8 })))
	even := op3(VPMADDWD, op3(VPMADDUBSW, x, factors), op3(VPUNPCKLBW, high, low))
	odd := op3(VPMADDWD, op3(VPMADDUBSW, x.Offset(xBytes), factors), op3(VPUNPCKHBW, high, low))
	return op3(VPADDD, even, odd)
}

// wideLevels returns the levels of eight codes as floats, by way of the halves that have their fields.
func wideLevels(codes Mem) vec {
	v := XMM()
	VPMOVSXBW(codes, v)
	return op3(VMULPS, float(0x1p17), op2(VCVTPH2PS, op3(VPAND, pattern[uint16](0xbf80), op3(VPSLLW, U8(7), v))))
}
