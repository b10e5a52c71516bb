package main

//nolint:revive // avo reads as assembly only with dot imports
import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
)

// A span is the next 256 weights of a row, with the means to read their fields. Offsets are in
// bytes from its start. Nothing reads past the row's end.
type span struct {
	format
	start  scalar
	groups scalar // if it may be cut short, how many groups the row has left; otherwise nil

	held func(Mem) vec // keeps a constant that every group needs in a register
	evex bool          // the kernel may use AVX-512's forms of 256-bit instructions
}

// reader emits a kernel that reads the format's spans from its parameter w on.
func (f format) reader(name, signature, doc string, body func(s span)) string {
	return function(name, signature, doc, func() {
		hoist(func(held func(Mem) vec) { body(span{format: f, start: arg("w"), held: held}) })
	})
}

// cut returns the span as one that ends with its row, if the format has such spans.
func (s span) cut(groups scalar) span {
	if s.small {
		s.groups = groups
	}
	return s
}

func (s span) at(offset int) Mem { return at(s.start).Offset(offset) }

// eachGroup emits f for each group that the span has.
func (s span) eachGroup(f func(g int)) {
	end := label("end")
	for g := range 8 {
		if g > 0 && s.groups != nil {
			CMPQ(s.groups, U8(g))
			JE(LabelRef(end))
		}
		f(g)
	}
	if s.groups != nil {
		Label(end)
	}
}

// readAhead prefetches for a step of the given bytes through a stream of weights. It does so in two
// stages, because the second-level cache can wait for many more lines at once than the first.
func readAhead(p scalar, bytes int) {
	for line := 0; line < bytes; line += 64 {
		PREFETCHT1(at(p).Offset(8192 + line))
		PREFETCHT0(at(p).Offset(1024 + line))
	}
}

// parts returns how many registers the span's scales fill.
func (f format) parts() int {
	if f.split {
		return 2
	}
	return 1
}

func (f format) signed() bool { return f.top == 0 }

// factors is the format's scales, with the minimums worked out unless they are all zero.
func (s span) factors(part int) (scales, minimums vec) {
	scales, minimums = s.scales(s, part)
	if s.zeroPoint != 0 {
		minimums = op3(VMULPS, float(float32(s.zeroPoint)), scales)
	}
	return scales, minimums
}

// A scaling is one part of a span's scales, with its minimums if the format stores any.
type scaling struct{ scales, minimums vec }

func (s span) allScales() []scaling {
	parts := make([]scaling, s.parts())
	for i := range parts {
		parts[i].scales, parts[i].minimums = s.scales(s, i)
	}
	return parts
}

// field takes the given bits of each of 32 bytes, and moves them to start at bit to.
func (s span) field(offset, from, bits, to int) vec {
	return op3(VPAND, s.shifted(offset, to-from), s.mask(bits, to))
}

// withField is v with such a field added, in bits that v has clear.
func (s span) withField(v vec, offset, from, bits, to int) vec {
	if !s.evex {
		return op3(VPOR, v, s.field(offset, from, bits, to))
	}
	const a, b, c = 0xf0, 0xcc, 0xaa // the truth tables of the operands, last first
	VPTERNLOGD(U8(a|b&c), s.shifted(offset, to-from), s.mask(bits, to), v)
	return v
}

func (s span) mask(bits, from int) vec { return s.held(pattern(uint8((1<<bits - 1) << from))) }

// shifted returns 32 bytes moved left by some bits, or right if those are negative.
func (s span) shifted(offset, by int) Op {
	src, shift := Op(s.at(offset)), VPSLLD
	if by == 0 {
		return src
	} else if by < 0 {
		shift, by = VPSRLD, -by
	}
	if !s.evex {
		src = load(s.at(offset))
	}
	return op3(shift, U8(by), src)
}

// crumbs returns group g's two-bit fields, of which 32 bytes hold four groups'.
func (s span) crumbs(offset, g, to int) vec { return s.field(offset+g/4*32, g%4*2, 2, to) }

// nibbles returns the low nibbles of 16 bytes, and then the high ones.
func (s span) nibbles(offset int) vec {
	twice := YMM()
	VBROADCASTI128(s.at(offset), twice)
	shifts := s.held(lanesOf(func(i int) int { return i / 4 * 4 }))
	return op3(VPAND, s.held(pattern[uint8](15)), op3(VPSRLVD, shifts, twice))
}

// lookUp returns the table's entries for the nibbles at offset.
func (s span) lookUp(offset int, table ...int8) vec {
	return op3(VPSHUFB, s.nibbles(offset), s.held(pattern(table...)))
}

// withFifthBits puts each of 32 bits above its nibble.
func (s span) withFifthBits(nibbles vec, offset int) vec {
	owners := s.held(lanesOf(func(i int) int { return i / 2 * 0x01010101 }))
	bits := op3(VPAND, s.held(pattern[uint8](1, 2, 4, 8, 16, 32, 64, 128)), op3(VPSHUFB, owners, op2(VPBROADCASTD, s.at(offset))))
	// Each is now zero, or else gives its sign to a sixteen. The eighth is negative.
	return op3(VPOR, nibbles, op3(VPSIGNB, bits, s.held(pattern[int8](16, 16, 16, 16, 16, 16, 16, -16))))
}

// spread returns in lane i the 32 bits at offset, shifted right by shift(i).
func (s span) spread(offset int, shift func(i int) int) vec {
	return op3(VPSRLVD, lanesOf(shift), op2(VPBROADCASTD, s.at(offset)))
}

// words returns the 16 bits at the same offset in each small block. Each is blended in from a load
// that is placed so that it falls in the right lane.
func (s span) words(offset int) vec {
	v := XMM()
	s.eachGroup(func(g int) {
		if g == 0 {
			VMOVDQU(s.at(offset), v)
		} else {
			VPBLENDW(U8(1<<g), s.at(g*s.bytes/8+offset-2*g), v, v)
		}
	})
	return v
}

// times multiplies integers by the half-precision float at offset.
func (s span) times(offset int, integers vec) vec {
	half := XMM()
	VPBROADCASTW(s.at(offset), half)
	return op3(VMULPS, op2(VCVTPH2PS, half), op2(VCVTDQ2PS, integers))
}

// timesPair multiplies integers a by the half-precision float at offset, and b by the next one.
func (s span) timesPair(offset int, a, b vec) (vec, vec) {
	halves := XMM()
	VPBROADCASTD(s.at(offset), halves)
	pairs := op2(VCVTPH2PS, halves)
	return op3(VMULPS, op2(VMOVSLDUP, pairs), op2(VCVTDQ2PS, a)), op3(VMULPS, op2(VMOVSHDUP, pairs), op2(VCVTDQ2PS, b))
}

const decodeSignature = "func(dst *float32, w *byte, groups int)"

// decode emits the kernel that turns weights into float32.
func (f format) decode() string {
	return f.reader("decode"+f.name, decodeSignature, "decodes groups of 32 values.", func(s span) {
		dst, groups, room := arg("dst"), arg("groups"), local(256+2*64)
		levels, scales, minimums := room, room.Offset(256), room.Offset(256+64)
		s, top := s.cut(groups), label("span")
		Label(top)
		readAhead(s.start, f.bytes)
		for part := range f.parts() {
			scale, minimum := s.factors(part)
			if minimum == nil {
				minimum = avx2.zero()
			}
			VMOVUPS(scale, scales.Offset(32*part))
			VMOVUPS(minimum, minimums.Offset(32*part))
		}
		s.eachGroup(func(g int) { VMOVDQU(f.levels(s, g), levels.Offset(32*g)) })
		left := counter(8)
		CMPQ(groups, left)
		CMOVQLT(groups, left)
		f.expand(dst, left, levels, scales, minimums)
		advance(s.start, f.bytes)
		SUBQ(U8(8), groups)
		JG(LabelRef(top))
	})
}

// expand stores the weights of some groups at dst, and moves dst past them.
func (f format) expand(dst, groups scalar, levels, scales, minimums Mem) {
	extend := VPMOVZXBD
	if f.signed() {
		extend = VPMOVSXBD
	}
	g := counter(0) // four times the group's number
	repeat(groups, func() {
		for part := range f.parts() {
			scale := avx2.splat(scales.Idx(g, uint8(f.parts())).Offset(4 * part))
			minimum := avx2.splat(minimums.Idx(g, uint8(f.parts())).Offset(4 * part))
			for i := part * 2; i < part*2+4/f.parts(); i++ {
				v := op2(VCVTDQ2PS, op2(extend, levels.Idx(g, 8).Offset(8*i)))
				VFMSUB213PS(minimum, scale, v)
				VMOVUPS(v, at(dst).Offset(32*i))
			}
		}
		advance(g, 4)
		advance(dst, 128)
	})
}
