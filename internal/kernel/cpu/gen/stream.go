package main

//nolint:revive // avo reads as assembly only with dot imports
import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
)

const (
	streamSignature = "func(out *float32, x *int8, xStride int, w *byte, wStride, rows, apart, groups int, " + tableParameters + ")"
	streamDoc       = "sets out to the dot products of x with rows of w, and with as many that lie apart rows on."
)

// stream emits the kernel that multiplies rows of weights by one token's 8-bit activations. A lane
// stands for a group of the span, so that one register holds a row's eight sums. Registers of 512
// bits gain next to nothing without VBMI, so AVX-512 only lends it VNNI and a few shorter forms.
//
// It reads two rows at once, from far apart. That gives the processor two chains of instructions to
// choose from, and memory delivers two streams faster than one.
func (s isa) stream(f format) string {
	if f.wide {
		f = f.paired()
	}
	return f.reader("stream"+f.name+s.name, streamSignature, streamDoc, func(w span) {
		w.evex = s == avx512
		out, apart := arg("out"), arg("apart")
		rows := w.andApart(apart)
		repeat(arg("rows"), func() {
			sums := streamer{s, arg("x"), pattern[uint16](1)}.sums(inNextRows(rows, apart))
			if f.inPairs {
				for _, v := range sums {
					VPERMPS(v, load(lanesOf(f.lane)), v)
				}
			}
			VMOVSS(reduce(VADDPS, sums[0]), at(out))
			VMOVSS(reduce(VADDPS, sums[1]), at(out).Idx(apart, 4))
			advance(out, 4)
		})
	})
}

type streamer struct {
	isa
	x    scalar
	ones Op // words
}

// sums returns the eight sums of each row, and moves past the rows.
func (k streamer) sums(rows [2]span) []vec {
	sums, groups, f := avx2.zeros(1, len(rows))[0], arg("groups"), rows[0].format
	both := func() {
		inTurns(len(rows), func(i int, yield func()) {
			if f.wide {
				readNear(rows[i].start, f.bytes, 2048)
			} else {
				readAhead(rows[i].start, f.bytes)
			}
			VFMADD231PS(at(k.x).Offset(xScales), k.terms(rows[i], yield), sums[i])
			rows[i].next()
		})
	}
	while(groups, 8, func() {
		if k.isa == avx2 && f.reorder {
			scheduled(both)
		} else {
			both()
		}
		ADDQ(slot("xStride"), k.x)
	})
	if f.small() {
		ifAny(groups, func() {
			present := avx2.first(groups).mask
			bytes := rows[0].cut(groups).bytesLeft()
			for i, w := range rows {
				readAhead(w.start, f.bytes)
				added := k.terms(w.cut(groups), func() {})
				VFMADD132PS(at(k.x).Offset(xScales), sums[i], added)
				mask := op2(VMOVUPS, present)
				if f.inPairs {
					VPERMPS(mask, load(lanesOf(func(lane int) int { return lane%4*2 + lane/4 })), mask)
				}
				VBLENDVPS(mask, added, sums[i], sums[i])
				ADDQ(bytes, w.start)
			}
		})
	}
	return sums
}

// terms returns the term of each group of the span. It yields between steps.
func (k streamer) terms(w span, yield func()) (terms vec) {
	k.products(w, yield, func(part int, products vec) {
		yield()
		scaling := w.scales(w, part)
		yield()
		weigh := weigher{scale: scaling.scales, minimum: scaling.minimums}
		if zero := k.zeroPoint(w.format); zero != 0 {
			weigh.zero = float(float32(zero))
		}
		inputs := func() vec { return load(at(k.x).Offset(w.xSums(part))) }
		terms = accumulate(VADDPS, terms, weigh.term(products, inputs))
	})
	return terms
}

// products calls done with each group's sum of levels times activations, for each part of the scales.
// It yields between steps.
func (k streamer) products(w span, yield func(), done func(part int, products vec)) {
	var partials [4]partial
	w.eachLevels(func(g, h int, levels vec) {
		partials[g] = k.addProducts(w, partials[g], levels, g, h)
		yield()
		if g < 2 || h == 0 && !w.split {
			return
		}
		partials[g-2] = k.merge(partials[g-2], partials[g])
		yield()
		if g == 3 {
			done(h%w.parts(), k.widened(k.merge(partials[0], partials[1])).sums)
			partials = [4]partial{}
		}
	})
}

// A partial is integers that add up to the products of group g, beside those for group g+4.
type partial struct {
	sums     vec
	headroom int // if they are of 16 bits, how many can be added without overflow; 0 if of 32
}

// addProducts adds the levels for g and h, times their activations, to a partial that may not have been started.
func (k streamer) addProducts(w span, p partial, levels vec, g, h int) partial {
	values := at(k.x).Offset(64*g + 32*h)
	if w.wide {
		return partial{sums: accumulate(VPADDD, p.sums, w.wideProducts(levels, values))}
	}
	x := Op(values)
	if w.signsApart() {
		x = op3(VPSIGNB, w.signs(g, h), op2(VMOVUPS, x))
	}
	if k.isa == avx512 {
		if k.shifts(w.format) {
			levels = op3(VPXOR, w.held(pattern[uint8](128)), levels)
		}
		if p.sums == nil {
			p.sums = avx2.zero()
		}
		VPDPBUSD(x, levels, p.sums)
		return p
	}
	if w.signed() {
		levels, x = op2(VPABSB, levels), op3(VPSIGNB, levels, op2(VMOVUPS, x))
	}
	products := partial{op3(VPMADDUBSW, x, levels), w.headroom()}
	if p.sums == nil {
		return products
	}
	return k.withRoom(products).plus(k.withRoom(p).sums)
}

// withRoom returns p in a form in which two like it can be added.
func (k streamer) withRoom(p partial) partial {
	if p.headroom == 1 {
		return k.widened(p)
	}
	return p
}

func (k streamer) widened(p partial) partial {
	if p.headroom == 0 {
		return p
	}
	return partial{sums: op3(VPMADDWD, k.ones, p.sums)}
}

// plus adds sums of the same form as p's.
func (p partial) plus(sums vec) partial {
	if p.headroom == 0 {
		return partial{sums: op3(VPADDD, sums, p.sums)}
	}
	return partial{op3(VPADDW, sums, p.sums), p.headroom / 2}
}

// merge interleaves the 32-bit lanes of two partials, and halves the number that each has by adding.
// Merging groups 0 and 2, groups 1 and 3, and then the results, leaves each group in its own lane.
func (k streamer) merge(a, b partial) partial {
	a, b = k.withRoom(a), k.withRoom(b)
	return partial{op3(VPUNPCKLDQ, b.sums, a.sums), a.headroom}.plus(op3(VPUNPCKHDQ, b.sums, a.sums))
}
