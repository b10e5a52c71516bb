package main

//nolint:revive // avo reads as assembly only with dot imports
import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
)

// A wide format's panel holds codes, and its product multiplies words. A level too large for a word
// is a multiple of 256, and an activation times 256 still fits one. So each word of a level has a
// shuffle beside it, which moves the activation's byte up or leaves it, and one product is enough.
//
// A step is two columns of a group: 0 and 2, then 1 and 3, then 4 and 6, and so on.
const (
	largeFrom   = 5 // the three bits below the sign from which on a level is held divided by 256
	wideSteps   = 16
	wideSlabs   = panelRows / 8
	stepBytes   = wideSlabs * 64 // the levels and the shuffle of each slab
	batchTokens = 64             // the most that package cpu gives a product
)

// widePanel emits the kernel that multiplies by a panel of the format. It makes one pass over the tokens
// for each group, so it knows itself how many lines to prefetch.
func (f format) widePanel() string {
	return function("panelWide"+avx2.name, panelSignature, panelDoc, func() {
		allowLargeFrame()
		panelKernel{isa: avx2, format: f}.transposeFactors()
		steps, inputs := local(wideSteps*stepBytes), local(batchTokens*64)
		ahead, g, sums := arg("ahead"), counter(0), arg("sums") // g is four times the group's number
		cells, scales := arg("panel"), arg("panel")
		repeat(arg("groups"), func() {
			repeat(counter(panelRows*32/64+1), func() {
				PREFETCHT1(at(ahead))
				advance(ahead, 64)
			})
			widenInputs(clone(inputs.Base), xValues(slot("x"), g))
			widenLevels(clone(steps.Base), cells)
			p := widePass{steps.Base, clone(inputs.Base), scales, arg("x"), sums}
			ADDQ(g, p.x)
			tokens := arg("tokens")
			while(tokens, 2, func() { p.tile(2) })
			ifAny(tokens, func() { p.tile(1) })
			advance(g, 4)
			advance(scales, quarterBytes)
		})
	})
}

// widenInputs stores one group of each token as words: those in even places, and then the others.
func widenInputs(dst, values scalar) {
	repeat(arg("tokens"), func() {
		v := YMM()
		VBROADCASTI128(at(values), v)
		VINSERTI128(U8(1), at(values).Offset(32), v, v)
		VMOVDQA(op3(VPSRAW, U8(8), op3(VPSLLW, U8(8), v)), at(dst))
		VMOVDQA(op3(VPSRAW, U8(8), v), at(dst).Offset(32))
		advance(values, xBytes)
		advance(dst, 64)
	})
}

// widenLevels stores the steps of the group at cells, and moves cells past it.
func widenLevels(dst, cells scalar) {
	powers := byNibble(func(i int) int { return widePower(i%8) >> (i % 8 / largeFrom * 8) })
	repeat(counter(2), func() {
		repeat(counter(wideSlabs), func() {
			for i, codes := range avx2.transpose(at(cells)) {
				factors := op3(VPSIGNB, codes, wideFactors(codes, load))
				power := op3(VPSHUFB, highNibbles(codes), load(powers))
				for odd := range 2 {
					place, shift := at(dst).Offset((2*i+odd)*stepBytes), 8*odd
					VMOVDQA(op3(VPMADDUBSW, factors, op3(VPAND, pattern(uint16(255)<<shift), power)), place)
					large := op3(VPCMPGTW, pattern(uint16(largeFrom-1)<<4<<shift), op3(VPAND, pattern(uint16(7)<<4<<shift), codes))
					const clearLowAndTakeIt = 0x0180
					shuffle := op3(VPXOR, pattern[uint8](0, 1, 2, 3), op3(VPAND, pattern[uint16](clearLowAndTakeIt), large))
					VMOVDQA(shuffle, place.Offset(32))
				}
			}
			advance(cells, avx2.width())
			advance(dst, 64)
		})
		advance(cells, cellBytes-quarterBytes)
		advance(dst, (wideSteps/2-1)*stepBytes)
	})
}

// A widePass takes the tokens past one group. Its inputs, x and sums move on with them.
type widePass struct {
	steps                   Op
	inputs, scales, x, sums scalar
}

// tile multiplies the next tokens by all the rows.
func (p widePass) tile(tokens int) {
	products, steps := avx2.zeros(tokens, wideSlabs), clone(p.steps)
	repeat(counter(wideSteps/2), func() {
		scheduled(func() {
			for odd := range 2 {
				var inputs []vec
				for t := range tokens {
					inputs = append(inputs, avx2.splat(at(p.inputs).Offset(64*t+32*odd)))
				}
				for i := range wideSlabs {
					place := at(steps).Offset(odd*stepBytes + 64*i)
					levels, shuffle := load(place), load(place.Offset(32))
					for t, v := range inputs {
						VPADDD(op3(VPMADDWD, levels, op3(VPSHUFB, shuffle, v)), products[t][i], products[t][i])
					}
				}
			}
		})
		advance(steps, 2*stepBytes)
		advance(p.inputs, 4)
	})
	advance(p.inputs, 64*tokens-32)
	for _, slabs := range products {
		scale := avx2.splat(at(p.x).Offset(xScales))
		for i, v := range slabs {
			term := weigher{scale: at(p.scales).Offset(panelScales + 32*i)}.term(v, nil)
			VFMADD213PS(at(p.sums).Offset(32*i), scale, term)
			VMOVUPS(term, at(p.sums).Offset(32*i))
		}
		advance(p.sums, sumsBytes)
		advance(p.x, xBytes)
	}
}
