package main

//nolint:revive // avo reads as assembly only with dot imports
import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
)

// stream emits the kernel that multiplies rows of weights by one token's 8-bit activations. A lane
// stands for a group of the span, so that one register holds a row's eight sums. Registers of 512
// bits gain next to nothing, and AVX-512 only lends it VNNI and a few shorter forms.
func (s isa) stream(f format) string {
	signature := "func(out *float32, x *int8, w *byte, rows, groups int)"
	return f.reader("stream"+f.name+s.name, signature, "sets out to the dot products of x with rows of w.", func(w span) {
		w.evex = s == avx512
		out := arg("out")
		repeat(arg("rows"), func() {
			VMOVSS(streamer{s, arg("x")}.row(w), at(out))
			advance(out, 4)
		})
	})
}

type streamer struct {
	isa
	x scalar
}

// row returns one row's product, and moves w past it.
func (k streamer) row(w span) vec {
	sums, groups := avx2.zero(), arg("groups")
	while(groups, 8, func() {
		readAhead(w.start, w.bytes)
		VFMADD231PS(at(k.x).Offset(xScales), k.terms(w), sums)
		advance(w.start, w.bytes)
		advance(k.x, xBytes)
	})
	if w.small {
		ifAny(groups, func() {
			readAhead(w.start, w.bytes)
			added := k.terms(w.cut(groups))
			VFMADD132PS(at(k.x).Offset(xScales), sums, added)
			VBLENDVPS(op2(VMOVUPS, avx2.first(groups).mask), added, sums, sums)
			IMUL3Q(U8(w.bytes/8), groups, groups)
			ADDQ(groups, w.start)
		})
	}
	return reduce(VADDPS, sums)
}

// terms returns the term of each group of the span.
func (k streamer) terms(w span) (terms vec) {
	var partials [4]partial
	scalings := w.allScales()
	w.eachLevels(func(g, h int, levels vec) {
		partials[g] = k.addProducts(w, partials[g], levels, at(k.x).Offset(64*g+32*h))
		if g < 3 || h == 0 && !w.split {
			return
		}
		part := h % w.parts()
		weigh := weigher{scale: scalings[part].scales, minimum: scalings[part].minimums}
		if zero := k.zeroPoint(w.format); zero != 0 {
			weigh.zero = float(float32(zero))
		}
		inputs := func() vec { return load(at(k.x).Offset(w.xSums(part))) }
		terms, partials = accumulate(VADDPS, terms, weigh.term(w.total(partials), inputs)), [4]partial{}
	})
	return terms
}

// A partial is integers that add up to the products of group g, beside those for group g+4.
type partial struct {
	sums     vec
	headroom int // if they are of 16 bits, how many can be added without overflow; 0 if of 32
}

// addProducts adds levels times the activations at x to a partial that may not have been started.
func (k streamer) addProducts(w span, p partial, levels vec, x Mem) partial {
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
	values := Op(x)
	if w.signed() {
		levels, values = op2(VPABSB, levels), op3(VPSIGNB, levels, load(x))
	}
	products := partial{op3(VPMADDUBSW, values, levels), w.headroom()}
	if p.sums == nil {
		return w.withRoom(products)
	}
	return w.withRoom(products).plus(p.sums)
}

// withRoom returns p in a form in which two like it can be added.
func (s span) withRoom(p partial) partial {
	if p.headroom == 1 {
		return s.widened(p)
	}
	return p
}

func (s span) widened(p partial) partial {
	if p.headroom == 0 {
		return p
	}
	return partial{sums: op3(VPMADDWD, s.held(pattern[uint16](1)), p.sums)}
}

// plus adds sums of the same form as p's.
func (p partial) plus(sums vec) partial {
	if p.headroom == 0 {
		return partial{sums: op3(VPADDD, sums, p.sums)}
	}
	return partial{op3(VPADDW, sums, p.sums), p.headroom / 2}
}

// total adds up each group's integers, by transposing. They stay in 16 bits for as long as they fit.
func (s span) total(p [4]partial) vec {
	merge := func(low, high func(...Op), a, b partial) partial {
		a, b = s.withRoom(a), s.withRoom(b)
		return partial{op3(low, b.sums, a.sums), a.headroom}.plus(op3(high, b.sums, a.sums))
	}
	first, second := merge(VPUNPCKLDQ, VPUNPCKHDQ, p[0], p[1]), merge(VPUNPCKLDQ, VPUNPCKHDQ, p[2], p[3])
	return s.widened(merge(VPUNPCKLQDQ, VPUNPCKHQDQ, first, second)).sums
}
