package main

//nolint:revive // avo reads as assembly only with dot imports
import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
)

// codedFormats are the formats that have a codebook.
var codedFormats = []format{
	coded(coding{
		book: "iq1Codebook", values: 8,
		numbers: toppedNumbers(2, 34, 3, func(n int) int { return n/4*16 + n%4*3 }),
		marks:   nudges(34, func(n int) int { return n/4*16 + 15 }),
		scale:   leadingScale, unit: 1.0 / 8, factorBits: 3,
		factors: groupFactors(func(s span) vec { return shifted(op2(VPMOVZXWD, s.at(34)), -12) }),
	}, format{name: "IQ1_S", bytes: 50, top: 24, zero: 12, planes: entryFormat{
		table: "iq1Codes", steps: "iq1Steps", low: func(n int) int { return 2 + n },
		top:    bitField{3, func(n int) int { return 8*34 + n/4*16 + n%4*3 }},
		marks:  bitField{1, func(n int) int { return 8*34 + n/4*16 + 15 }},
		sizes:  []int{-8, 0, 8},
		factor: func(g, _ int) int { return 8*(34+2*g) + 12 },
	}.multiply}),
	coded(coding{
		book: "iq1Codebook", values: 8,
		numbers: toppedNumbers(0, 32, 3, func(n int) int { return 4 * n }),
		marks:   nudges(32, func(n int) int { return 4*n + 3 }),
		scale:   scatteredScale, unit: 1.0 / 8, factorBits: 3,
		factors: func(s span) func(h int) vec {
			words := op3(VPSHUFB, bytesOf(func(i int) int { return i/8*2 + i%2 }), op2(VPBROADCASTQ, s.at(48)))
			return func(h int) vec { return op3(VPSRLVD, lanesOf(func(g int) int { return g%2*6 + 3*h }), words) }
		},
	}, format{name: "IQ1_M", bytes: 56, split: true, top: 24, zero: 12, planes: entryFormat{
		table: "iq1Codes", steps: "iq1Steps", low: func(n int) int { return n },
		top:    bitField{3, func(n int) int { return 8*32 + 4*n }},
		marks:  bitField{1, func(n int) int { return 8*32 + 4*n + 3 }},
		sizes:  []int{-8, 0, 8},
		factor: func(g, h int) int { return 8*48 + g/2*16 + g%2*6 + 3*h },
	}.multiply}),
	coded(coding{
		book: "iq2XXSCodebook", values: 8, largest: 43, entries: byteEntries(2, 4, 8),
		numbers: func(s span) func(first int) vec {
			firstFours := byNibble(func(i int) int { return i/8*8 + i%8/2 | -(i % 2) })
			return func(first int) vec { return op3(VPSHUFB, firstFours, load(s.at(2+2*first))) }
		},
		marks: func(s span) vec { return evenSigns(sevens(secondWords(s))) },
		scale: leadingScale, unit: 1.0 / 8, factorBits: 4,
		factors: groupFactors(func(s span) vec { return shifted(secondWords(s), -28) }),
	}, format{name: "IQ2_XXS", bytes: 66, top: 126, zero: 64, planes: entryFormat{
		table: "iq2XXSCodes", low: func(n int) int { return 2 + n/4*8 + n%4 },
		marks:  bitField{7, func(n int) int { return 8*(6+n/4*8) + n%4*7 }},
		sizes:  []int{8, 25, 43},
		factor: func(g, _ int) int { return 8*(6+8*g) + 28 },
	}.multiply}),
	coded(coding{
		book: "iq2XSCodebook", values: 8, largest: 43,
		numbers: func(s span) func(first int) vec {
			return func(first int) vec { return op3(VPAND, pattern[uint16](511), s.bytesAt(2+2*first)) }
		},
		marks: func(s span) vec {
			tops := func(offset int) vec { return op3(VPSRLW, U8(9), s.bytesAt(offset)) }
			return evenSigns(inOrder(op3(VPACKUSWB, tops(34), tops(2))))
		},
		scale: leadingScale, unit: 1.0 / 8, factorBits: 4, factors: runFactors(66),
	}, format{name: "IQ2_XS", bytes: 74, split: true, top: 126, zero: 64, planes: entryFormat{
		table: "iq2XSCodes", low: func(n int) int { return 2 + 2*n },
		top:    bitField{1, func(n int) int { return 8 * (3 + 2*n) }},
		marks:  bitField{7, func(n int) int { return 8*(3+2*n) + 1 }},
		sizes:  []int{8, 25, 43},
		factor: func(g, h int) int { return 8*(66+g) + 4*h },
	}.multiply}),
	coded(coding{
		book: "iq2SCodebook", values: 8, largest: 43, marks: storedSigns(34),
		numbers: toppedNumbers(2, 66, 2, func(n int) int { return 2 * n }),
		scale:   leadingScale, unit: 1.0 / 8, factorBits: 4, factors: runFactors(74),
	}, format{name: "IQ2_S", bytes: 82, split: true, top: 126, zero: 64, planes: entryFormat{
		table: "iq2SCodes", low: func(n int) int { return 2 + n },
		top:    bitField{2, func(n int) int { return 8*66 + 2*n }},
		marks:  bitField{8, func(n int) int { return 8 * (34 + n) }},
		sizes:  []int{8, 25, 43},
		factor: func(g, h int) int { return 8*(74+g) + 4*h },
	}.multiply}),
	coded(coding{
		book: "iq3XXSCodebook", values: 4, largest: 62, entries: byteEntries(2, 8, 8),
		marks: func(s span) vec { return evenSigns(sevens(s.bytesAt(66))) },
		scale: leadingScale, unit: 1.0 / 4, factorBits: 4,
		factors: groupFactors(func(s span) vec { return shifted(s.bytesAt(66), -28) }),
	}, format{name: "IQ3_XXS", bytes: 98, top: 126, zero: 64, planes: entryFormat{
		table: "iq3XXSCodes", low: func(n int) int { return 2 + n },
		marks:  bitField{7, func(n int) int { return 8*(66+n/4*4) + n%4*7 }},
		sizes:  []int{4, 12, 20, 28, 36, 44, 52, 62},
		factor: func(g, _ int) int { return 8*(66+4*g) + 28 },
	}.multiply}),
	coded(coding{
		book: "iq3SCodebook", values: 4, largest: 15, marks: storedSigns(74),
		numbers: toppedNumbers(2, 66, 1, func(n int) int { return n }),
		scale:   leadingScale, unit: 1, factorBits: 4,
		factors: groupFactors(func(s span) vec { return s.spread(106, func(g int) int { return 4 * g }) }),
	}, format{name: "IQ3_S", bytes: 110, top: 31, zero: 16, planes: entryFormat{
		table: "iq3SCodes", low: func(n int) int { return 2 + n },
		top:    bitField{1, func(n int) int { return 8*66 + n }},
		marks:  bitField{8, func(n int) int { return 8 * (74 + n) }},
		sizes:  []int{1, 3, 5, 7, 9, 11, 13, 15},
		factor: func(g, _ int) int { return 8*106 + 4*g },
	}.multiply}),
}
