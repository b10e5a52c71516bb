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
	line   scalar // where its scales start, if the format has a table
	groups scalar // if it may be cut short, how many groups the row has left; otherwise nil

	held func(Mem) vec // keeps a constant that every group needs in a register
	evex bool          // the kernel may use AVX-512's forms of 256-bit instructions

	loaded  map[int]vec // by offset: the bytes that several calls of levels share
	lookups *lookups    // likewise, if the format has a codebook
}

// reader emits a kernel that reads the format's spans from its parameter w on.
func (f format) reader(name, signature, doc string, body func(s span)) string {
	return function(name, signature, doc, func() {
		hoist(func() Op { return YMM() }, func(held func(Mem) Op) {
			body(span{format: f, start: arg("w"), held: func(m Mem) vec { return held(m).(vec) }})
		})
	})
}

// cut returns the span as one that ends with its row, if the format has such spans.
func (s span) cut(groups scalar) span {
	if s.small() {
		s.groups = groups
	}
	return s
}

// bytesLeft returns how many a span has that is cut short.
func (s span) bytesLeft() scalar {
	bytes := GP64()
	IMUL3Q(U32(s.bytes), s.groups, bytes)
	SHRQ(U8(3), bytes)
	return bytes
}

// andApart returns the span, and the one that lies so many rows on.
func (s span) andApart(rows scalar) [2]span {
	other := s
	other.start = arg("wStride")
	IMULQ(rows, other.start)
	ADDQ(s.start, other.start)
	return [2]span{s, other}
}

func (s span) at(offset int) Mem { return at(s.start).Offset(offset) }

// ifHas emits f, to be run only if the span has group g.
func (s span) ifHas(g int, f func()) {
	if g == 0 || s.groups == nil {
		f()
		return
	}
	end := label("end")
	CMPQ(s.groups, U8(g))
	JLE(LabelRef(end))
	f()
	Label(end)
}

// eachLevels calls f with the result of levels for every g and h, in an order that keeps few
// registers busy. The levels of groups that the span lacks mean nothing.
func (s span) eachLevels(f func(g, h int, levels vec)) {
	s = s.prepared()
	s.loaded = map[int]vec{}
	groups := [4]int{0, 2, 1, 3} // as merge pairs them
	if !s.small() && !s.split {
		groups = [4]int{0, 1, 2, 3} // as they share bytes
	}
	for i := range 8 {
		g, h := groups[i/2], i%2
		if s.split {
			g, h = groups[i%4], i/4
		}
		f(g, h, s.levels(s, g, h))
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

// readNear is readAhead in one stage, for kernels that are short of loads and do not wait for memory.
func readNear(p scalar, bytes, distance int) {
	for line := 0; line < bytes; line += 64 {
		PREFETCHT0(at(p).Offset(distance + line))
	}
}

func (s span) allScales() []scaling {
	parts := make([]scaling, s.parts())
	for h := range parts {
		parts[h] = s.scales(s, h)
	}
	return parts
}

// once returns the bytes at offset, and calls load for them only the first time, if the span keeps any.
func (s span) once(offset int, load func() vec) vec {
	if s.loaded == nil {
		return load()
	}
	if s.loaded[offset] == nil {
		s.loaded[offset] = load()
	}
	return s.loaded[offset]
}

// bytesAt returns the 32 bytes at offset.
func (s span) bytesAt(offset int) vec {
	return s.once(offset, func() vec { return load(s.at(offset)) })
}

// pair returns the 16 bytes at offset, and beside them the 16 that lie apart bytes on.
func (s span) pair(offset, apart int) vec {
	return s.once(offset, func() vec {
		v := s.twice(offset)
		VINSERTI128(U8(1), s.at(offset+apart), v, v)
		return v
	})
}

// ofBlocks returns the pair at the same offset in the small blocks of groups g and g+4.
func (s span) ofBlocks(g, offset int) vec {
	offset += s.blockOf(g)
	if s.groups == nil {
		return s.pair(offset, s.bytes/2)
	}
	return s.once(offset, func() vec { return s.ofGroups(g, offset, g+4, offset+s.bytes/2) })
}

// ofGroups returns 16 bytes of group g beside 16 of a later one, from the given offsets, if the span has them.
func (s span) ofGroups(g, offset, later, laterOffset int) vec {
	v := avx2.zero()
	s.ifHas(g, func() { VBROADCASTI128(s.at(offset), v) })
	s.ifHas(later, func() { VINSERTI128(U8(1), s.at(laterOffset), v, v) })
	return v
}

// eights is ofBlocks for 8 bytes, each of which it repeats.
func (s span) eights(g, offset int) vec {
	offset += s.blockOf(g)
	v := YMM()
	if s.groups != nil {
		v = avx2.zero()
	}
	s.ifHas(g, func() { VPBROADCASTQ(s.at(offset), v) })
	s.ifHas(g+4, func() { VPBLENDD(U8(0xf0), op2(VPBROADCASTQ, s.at(offset+s.bytes/2)), v, v) })
	return v
}

// heads returns in each group's lane the 32 bits at offset in its small block.
func (s span) heads(offset int) vec {
	v := op2(VPBROADCASTD, s.at(offset))
	for g := s.block; g < 8 && s.bytes > 0; g += s.block {
		lanes := 0
		for i := range s.block {
			lanes |= 1 << s.lane(g+i)
		}
		s.ifHas(g, func() { VPBLENDD(U8(lanes), op2(VPBROADCASTD, s.at(s.blockOf(g)+offset)), v, v) })
	}
	return v
}

// whereSet returns all ones in byte i if bit(i) of its side of the bytes is set, and otherwise zero.
func (s span) whereSet(bytes vec, bit func(i int) int) vec {
	masks := s.held(bytesOf(func(i int) int { return 1 << (bit(i) % 8) }))
	return op3(VPCMPEQB, masks, op3(VPAND, masks, op3(VPSHUFB, bytesOf(func(i int) int { return bit(i) / 8 }), bytes)))
}

// twice returns the 16 bytes at offset, and beside them the same again.
func (s span) twice(offset int) vec {
	v := YMM()
	VBROADCASTI128(s.at(offset), v)
	return v
}

// withTopBits adds unit to each level of groups g and g+4 whose byte at offset has that group's bit set.
func (s span) withTopBits(levels vec, offset, g int, unit int8) vec {
	return withBits(levels, s.twice(offset), unit, func(i int) int { return g + i/16*4 })
}

// withBits adds unit to level i if bit(i) of byte i is set.
func withBits(levels, bytes vec, unit int8, bit func(i int) int) vec {
	var masks, units [32]int8
	for i := range masks {
		// A bit that is set gives its sign to the unit, and the eighth is negative.
		if masks[i], units[i] = 1<<bit(i), unit; masks[i] < 0 {
			units[i] = -unit
		}
	}
	return op3(VPOR, levels, op3(VPSIGNB, op3(VPAND, pattern(masks[:]...), bytes), load(pattern(units[:]...))))
}

// field takes the given bits of each byte, and moves them to start at bit to.
func (s span) field(bytes vec, from, bits, to int) vec {
	return op3(VPAND, shifted(bytes, to-from), s.mask(bits, to))
}

// withField is v with such a field added, in bits that v has clear.
func (s span) withField(v, bytes vec, from, bits, to int) vec {
	if !s.evex {
		return op3(VPOR, v, s.field(bytes, from, bits, to))
	}
	const a, b, c = 0xf0, 0xcc, 0xaa // the truth tables of the operands, last first
	VPTERNLOGD(U8(a|b&c), shifted(bytes, to-from), s.mask(bits, to), v)
	return v
}

func (s span) mask(bits, from int) vec { return s.held(pattern(uint8((1<<bits - 1) << from))) }

// shifted returns v's 32-bit lanes moved left by some bits, or right if those are negative.
func shifted(v vec, by int) vec {
	switch {
	case by > 0:
		return op3(VPSLLD, U8(by), v)
	case by < 0:
		return op3(VPSRLD, U8(-by), v)
	}
	return v
}

// nibbles returns the low nibble of each byte, or if high is 1, the high one.
func (s span) nibbles(bytes vec, high int) vec { return s.field(bytes, 4*high, 4, 0) }

// nibblesInOrder returns half h of groups g and g+4, whose blocks are nothing but their nibbles in order.
func (s span) nibblesInOrder(g, h int) vec {
	low := s.ofBlocks(g, 0)
	high := s.once(s.blockOf(g)+1, func() vec { return shifted(low, -4) })
	return s.nibbles(op3([]func(...Op){VPUNPCKLBW, VPUNPCKHBW}[h], high, low), 0)
}

// lookUp returns the table's entry for each nibble.
func (s span) lookUp(nibbles vec, table []int8) vec {
	return op3(VPSHUFB, nibbles, s.held(pattern(table...)))
}

// withFifthBits puts a bit above each nibble. They are half h of the 32 that start each side of a pair.
func withFifthBits(nibbles, pair vec, h int) vec {
	owners := lanesOf(func(i int) int { return (2*h + i%4/2) * 0x01010101 })
	return withBits(nibbles, op3(VPSHUFB, owners, pair), 16, func(i int) int { return i % 8 })
}

// spread returns in lane i the 32 bits at offset, shifted right by shift(i).
func (s span) spread(offset int, shift func(i int) int) vec {
	return op3(VPSRLVD, lanesOf(shift), op2(VPBROADCASTD, s.at(offset)))
}

// words returns the 16 bits at the same offset in each small block. Each is blended in from a load
// that is placed so that it falls in the right lane.
func (s span) words(offset int) vec {
	v := XMM()
	VMOVDQU(s.at(offset), v)
	for g := 1; g < 8; g++ {
		s.ifHas(g, func() { VPBLENDW(U8(1<<g), s.at(g*s.bytes/8+offset-2*g), v, v) })
	}
	return v
}

// firstBytes returns in each group's lane the byte that starts its block.
func (s span) firstBytes() vec {
	switch {
	case s.bytes > 8:
		return op3(VPAND, pattern[int32](255), op2(VPMOVZXWD, s.words(0)))
	case s.groups == nil:
		return op2(VPMOVZXBD, s.at(0))
	}
	v := avx2.zero().AsX()
	for g := range 8 {
		s.ifHas(g, func() { VPINSRB(U8(g), s.at(g), v, v) })
	}
	return op2(VPMOVZXBD, v)
}

// half returns the 16 bits at offset, eight times over.
func (s span) half(offset int) vec {
	v := XMM()
	VPBROADCASTW(s.at(offset), v)
	return v
}

// times returns the scales that are integers times the half-precision float at offset.
func (s span) times(offset int, integers vec) scaling {
	return scaling{scales: op3(VMULPS, op2(VCVTPH2PS, s.half(offset)), op2(VCVTDQ2PS, integers))}
}

// timesPair is times for integers a, with minimums that are b times the next such float.
func (s span) timesPair(offset int, a, b vec) scaling {
	halves := XMM()
	VPBROADCASTD(s.at(offset), halves)
	pairs := op2(VCVTPH2PS, halves)
	return scaling{op3(VMULPS, op2(VMOVSLDUP, pairs), op2(VCVTDQ2PS, a)), op3(VMULPS, op2(VMOVSHDUP, pairs), op2(VCVTDQ2PS, b))}
}

// storeApart stores the two halves of v.
func storeApart(v vec, low Mem, apart int) {
	VMOVDQU(v.AsX(), low)
	VEXTRACTI128(U8(1), v, low.Offset(apart))
}
