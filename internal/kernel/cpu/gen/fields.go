package main

//nolint:revive // avo reads as assembly only with dot imports
import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
)

// These are the ways in which a format without a codebook takes its levels into planes.

// A bitField is so many bits for each weight or entry of a span. Place counts bits from the span's start.
type bitField struct {
	width int
	place func(n int) int
}

// inOrderFields follow each other from an offset on, in blocks of so many values and bytes.
func inOrderFields(width, values, bytes, offset int) bitField {
	return bitField{width, func(w int) int { return 8*(w/values*bytes+offset) + w%values*width }}
}

// stackedFields fill each 32 bytes from their low bits up, a group at a time.
func stackedFields(width, offset int) bitField {
	return bitField{width, func(w int) int { return 8*(offset+w/32*width/8*32+w%32) + w/32*width%8 }}
}

// blockNibbles are a group's first half in the low nibbles of 16 bytes, and its second in the high ones.
func blockNibbles(bytes, offset int) bitField {
	return bitField{4, func(w int) int { return 8*(w/32*bytes+offset+w%16) + w/16%2*4 }}
}

// planesOf cuts a span into eight planes, each of as many groups as one window of every field allows.
func (p rowPair) planesOf(fields ...bitField) []order {
	for groups := 8; ; groups /= 2 {
		all, each, fits := make([]order, 8), 32/groups, true
		for i := range all {
			all[i] = orderOf(func(j int) int { return (i/groups*groups+j/each)*32 + i%groups*each + j%each })
			for _, f := range fields {
				_, ok := p.windowOf(all[i].through(func(w int) int { return f.place(w) / 8 }))
				fits = fits && ok
			}
		}
		if fits {
			return all
		}
	}
}

// fromFields takes a level to be the fields put together, the lowest first, or the table's entry for that.
func fromFields(table []int8, fields ...bitField) func(k *planes) {
	return func(k *planes) {
		for _, weights := range k.planesOf(fields...) {
			levels, width := k.bits(weights.through(fields[0].place), fields[0].width, 0), fields[0].width
			for _, f := range fields[1:] {
				levels = k.choose(1<<width-1, levels, copied(k.bits(weights.through(f.place), f.width, width)))
				width += f.width
			}
			if table == nil {
				levels = op3(VPANDD, k.every(1<<width-1), levels)
			} else {
				levels = k.lookUp(levels, func(i int) int { return int(table[i%len(table)]) + avx512.zeroPoint(k.format) - k.zero })
			}
			k.add(weights, levels)
		}
	}
}

// fromNibblesInOrder is fromFields for a span of nothing but nibbles. A plane takes every other weight,
// so that its nibbles are all low or all high.
func fromNibblesInOrder(table []int8) func(k *planes) {
	nibbles := blockNibbles(16, 0)
	return func(k *planes) {
		for _, plane := range k.planesOf(nibbles) {
			places := plane.through(nibbles.place)
			levels := k.lookUp(k.bits(places, 4, 0), func(i int) int { return int(table[i%16]) })
			k.add(places.through(func(bit int) int { return bit / 4 }), levels)
		}
	}
}

// fromNVFP4 reads blocks that may start with a factor of so many bytes.
func fromNVFP4(factor int) func(k *planes) {
	nibbles := bitField{4, func(w int) int { return 8*(w/64*(factor+36)+factor+4+w%64/16*8+w%8) + w/8%2*4 }}
	return func(k *planes) {
		scales := k.runScales(k.each(func(s span) vec { return s.heads(factor) }))
		if factor > 0 || k.table != nil {
			factors := k.each(func(s span) vec { return s.leads().heads(0) })
			VMULPS(factors, scales[0], scales[0])
			VMULPS(factors, scales[1], scales[1])
		}
		k.scalings = []scaling{{scales: scales[0]}, {scales: scales[1]}}
		fromFields(fp4, nibbles)(k)
	}
}

// runScales returns those of NVFP4 for each half of the groups, given in each group's lane its block's four codes.
// Without its sign, and shifted left by 7, a code is a half that is 1/128 of its scale. NaN counts as zero.
func (p rowPair) runScales(heads vec) (scales [2]vec) {
	nan := p.held(bytes64(func(i int) int { return 127 - i%2*127 }))
	codes := op3(VPERMB, heads, p.inRegister(bytes64(func(i int) int { return i%32/2*4 + i/2%2*2 + i/32 }))) // a word each
	VPANDD(nan, codes, codes)
	halves, second, numbers := ZMM(), YMM(), K()
	VPCMPW(U8(unequal), nan, codes, numbers)
	VPSLLW_Z(U8(7), codes, numbers, halves)
	VEXTRACTI64X4(U8(1), halves, second)
	for h, v := range []Op{halves.AsY(), second} {
		scales[h] = ZMM()
		VCVTPH2PS(v, scales[h])
		VMULPS(p.everyFloat(128), scales[h], scales[h])
	}
	return scales
}

// fromE4M3 looks up each of the three bytes of a wide level's size, and gives its sign to the activation.
func fromE4M3(field bitField) func(k *planes) {
	digits := func(digit, first int) Mem {
		return bytes64(func(i int) int {
			code := first + i
			if code >= 8 {
				code = (8 + code%8) << (code/8 - 1)
			}
			return code >> (8 * digit)
		})
	}
	return func(k *planes) {
		all := k.planesOf(field)
		for ; len(all) > 0; all = all[2:] { // two planes have the same sums
			var codes, x []vec
			for i, weights := range all[:2] {
				codes, x = append(codes, k.bits(weights.through(field.place), 8, 0)), append(x, k.activations(weights))
				negative := K()
				VPMOVB2M(codes[i], negative)
				VPSUBB(x[i], k.every(0), negative, x[i])
			}
			sums := k.sumsFor(all[0])
			for digit := 2; digit >= 0; digit-- {
				for i := range codes {
					sizes := copied(codes[i])
					VPERMI2B(k.held(digits(digit, 64)), k.inRegister(digits(digit, 0)), sizes)
					VPDPBUSD(x[i], sizes, sums)
				}
				if digit > 0 {
					VPSLLD(U8(8), sums, sums)
				}
			}
		}
	}
}
