package main

//nolint:revive // avo reads as assembly only with dot imports
import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
)

// Without VBMI, the stream for a format with a codebook is in AVX2, since VNNI does not help with what bounds it.
// It has three stages, which work on different spans at once:
//
//	prepare   works out a span's entry numbers, marks and scales, and puts them in a ring
//	multiply  looks up the entries, and sums their products with the activations
//	weigh     scales those sums, and adds them to the row's
//
// Preparing runs two spans ahead, since a scalar load from a vector store is slow until that store has
// left the core. Rows follow each other in memory, so the stages run on from one to the next.
//
// What bounds these kernels is vector loads, of which every entry takes one. Gathers are slower still,
// and fewer scalar instructions for the numbers gain nothing.

// A lookahead is a format as that stream reads it.
type lookahead struct {
	format
	zeroLevel  float32          // in place of the format's zero, as it need not be whole
	zeroLevels func(s span) vec // in place of that, if each group has its own

	signedNumbers func(s span) []vec // if the codebook has signs, in place of the coding's numbers
	packed        bool               // the codebook has a nibble for each level
}

func newLookahead(f format) lookahead {
	c := *f.coding
	f.coding = &c
	k := lookahead{format: f, zeroLevel: float32(f.zero)}
	switch f.name {
	case "IQ1_S": // a whole group is nudged alike, which only moves its zero
		c.marks = nil
		k.zeroLevels = func(s span) vec {
			v := op2(VPMOVSXWD, s.at(34))
			VBLENDVPS(v, float(k.zeroLevel+2), s.held(float(k.zeroLevel)), v)
			return v
		}
	case "IQ3_XXS":
		k.withSigns("iq3XXSSigned", func(_ span, _ int, signs vec) vec { return signs })
	case "IQ3_S":
		k.withSigns("iq3SSigned", withNinthBits)
		k.packed = true
	}
	if k.signsApart() {
		k.format, k.zeroLevel = k.unsigned(), 0
	}
	return k
}

// withSigns changes to a codebook that has each entry of four under all 16 choices of signs, and holds
// a level l as (l+largest)/2. Tops completes the high bytes of the numbers, given their signs.
func (k *lookahead) withSigns(book string, tops func(s span, half int, signs vec) vec) {
	c := k.coding
	marks := c.marks
	k.signedNumbers = func(s span) (numbers []vec) {
		signs := marks(s)
		first, second := s.nibbles(signs, 0), s.nibbles(signs, 1)
		for half, interleave := range []func(...Op){VPUNPCKLBW, VPUNPCKHBW} {
			high, low := tops(s, half, op3(interleave, second, first)), s.pair(2+16*half, 32)
			numbers = append(numbers, op3(VPUNPCKLBW, high, low), op3(VPUNPCKHBW, high, low))
		}
		return numbers
	}
	k.top, k.zeroLevel = c.largest, float32(c.largest)/2
	c.book, c.marks, c.largest, c.unit = book, nil, 0, 2*c.unit
}

// withNinthBits puts above the signs of IQ3_S the ninth bit of each number.
func withNinthBits(s span, half int, signs vec) vec {
	bits := s.once(66, func() vec { return op2(VPBROADCASTQ, s.at(66)) })
	return op3(VPOR, signs, op3(VPAND, s.mask(1, 4), s.whereSet(bits, func(i int) int { return i/16*32 + 16*half + i%16 })))
}

// The ring has four slots, of cells that hold a register each. A slot takes 64 bytes of every 256, so
// a pointer goes round the ring by adding to its low byte.
const (
	marksCell  = 2 // or the zero levels; no format that has either needs it for numbers
	scalesCell = 4
	ringBytes  = 3 * 256
)

func cell(slot scalar, n int) Mem { return at(slot).Offset(n/2*256 + n%2*32) }

func nextSlot(slot scalar) { ADDB(U8(64), slot.As8()) }

// stream emits a kernel like that of isa.stream.
func (k lookahead) stream() string {
	return k.reader("stream"+k.name+avx2.name, streamSignature, streamDoc, func(w span) {
		allowLargeFrame()
		rows, last := AllocLocal(8), AllocLocal(8)
		n := arg("rows")
		ADDQ(slot("apart"), n)
		MOVQ(n, rows)
		IMULQ(slot("wStride"), n)
		LEAQ(w.at(-k.bytes).Idx(n, 1), n)
		MOVQ(n, last)

		x, book, read := arg("x"), GP64(), aligned(ringBytes, 256)
		LEAQ(variable(k.coding.book), book)
		write := clone(read)
		moveOn := func() { // the last span is prepared again in place of those that do not exist
			advance(w.start, k.bytes)
			CMPQ(w.start, last)
			CMOVQHI(last, w.start)
			nextSlot(write)
		}
		repeat(counter(3), func() {
			k.prepare(w, write)
			moveOn()
		})
		products := k.multiply(w, book, read, x)
		repeat(rows, func() {
			sum, spans := avx2.zero(), arg("groups")
			SHRQ(U8(3), spans)
			repeat(spans, func() {
				oldX, oldSlot := clone(x), clone(read)
				nextSlot(read)
				ADDQ(slot("xStride"), x)
				CMPQ(spans, U8(1))
				CMOVQEQ(slot("x"), x)
				scheduled(func() {
					k.weigh(sum, products, oldSlot, oldX)
					readNear(w.start, k.bytes, 1024)
					for h, v := range k.multiply(w, book, read, x) {
						VMOVDQA(v, products[h])
					}
					k.prepare(w, write)
				})
				moveOn()
			})
			VMOVSS(reduce(VADDPS, sum), at(arg("out")))
			ADDQ(U8(4), slot("out"))
		})
	})
}

func (k lookahead) prepare(w span, slot scalar) {
	c := k.coding
	w.loaded = map[int]vec{}
	scale, factors := op2(VCVTPH2PS, c.scale(w)), c.factors(w)
	for h := range k.parts() {
		odd := c.floatFactors(factors(h))
		VFMADD132PS(float(2*c.unit), w.held(float(c.unit)), odd)
		VMOVDQA(op3(VMULPS, scale, odd), cell(slot, scalesCell+h))
	}
	if k.signedNumbers != nil {
		for i, v := range k.signedNumbers(w) {
			VMOVDQA(v, cell(slot, i))
		}
	} else {
		sixteen := c.numbers(w)
		for i := range 2 {
			VMOVDQA(sixteen(16*i), cell(slot, i))
		}
	}
	if c.marks != nil {
		VMOVDQA(c.marks(w), cell(slot, marksCell))
	} else if k.zeroLevels != nil {
		VMOVDQA(k.zeroLevels(w), cell(slot, marksCell))
	}
}

// multiply returns the integer sums of the span in a slot, for each part of its scales.
func (k lookahead) multiply(w span, book, slot, x scalar) (products []vec) {
	w.lookups = &lookups{book: book, entries: k.entries(slot)}
	switch {
	case k.signsApart():
		w.lookups.marks = load(cell(slot, marksCell))
	case k.coding.marks != nil:
		w.levels = nudgedLevels(cell(slot, marksCell))
	case k.packed:
		w.levels = packedLevels
	default:
		w.levels = k.coding.sizes
	}
	s := streamer{avx2, x, w.held(pattern[uint16](1))}
	s.products(w, func() {}, func(_ int, sums vec) { products = append(products, sums) })
	return products
}

// entries reads the numbers in a slot. Loads are scarce, so it takes four at once if they are used together.
func (k lookahead) entries(slot scalar) entries {
	rest := map[int]scalar{} // by the first number in them, the 64 bits that have been loaded
	return func(n int) (scalar, scalar) {
		place := cell(slot, n/16).Offset(n % 16 * 2)
		if k.signedNumbers != nil { // they come by groups, with g beside g+4
			place = cell(slot, n/8%4).Offset(n/32*16 + n%8*2)
		}
		both := GP64()
		switch {
		case k.split:
			MOVL(place, both.As32())
		case n%4 == 0:
			rest[n] = clone(place)
			MOVL(rest[n].As32(), both.As32())
		default:
			both = rest[n-2]
			SHRQ(U8(32), both)
		}
		return splitWords(GP64(), both)
	}
}

// nudgedLevels adds the marks at the given place to the entries. Loading those for groups g and g+2
// together lets two shuffles serve the whole span.
func nudgedLevels(marks Mem) func(s span, g, h int) vec {
	return func(s span, g, h int) vec {
		sizes, offset := s.coding.sizes(s, g, h), g%2*4+2*h
		own := s.once(offset, func() vec { return load(marks.Offset(offset)) })
		return op3(VPADDB, op3(VPSHUFB, s.held(byNibble(func(i int) int { return g/2*8 + i/8 })), own), sizes)
	}
}

// packedLevels looks up both halves of the groups at once. An entry's first two levels are the low
// nibbles of its two bytes.
func packedLevels(s span, g, h int) vec {
	packed := s.once(g, func() vec {
		v := YMM()
		VINSERTI128(U8(1), packedGroup(s.lookups, g+4), packedGroup(s.lookups, g).AsY(), v)
		return v
	})
	high := s.once(g+4, func() vec { return shifted(packed, -4) })
	return s.nibbles(op3([]func(...Op){VPUNPCKLWD, VPUNPCKHWD}[h], high, packed), 0)
}

func packedGroup(l *lookups, g int) vec {
	v := XMM()
	for i := 0; i < 8; i += 2 {
		first, second := l.entries(8*g + i)
		if i == 0 {
			VMOVD(at(l.book).Idx(first, 2), v)
		} else {
			VPINSRW(U8(i), at(l.book).Idx(first, 2), v, v)
		}
		VPINSRW(U8(i+1), at(l.book).Idx(second, 2), v, v)
	}
	return v
}

// weigh adds to sum the terms of the span in a slot, and uses up its products.
func (k lookahead) weigh(sum vec, products []vec, slot, x scalar) {
	var terms vec
	for h, v := range products {
		w := weigher{scale: cell(slot, scalesCell+h)}
		if k.zeroLevels != nil {
			w.zero = cell(slot, marksCell)
		} else if k.zeroLevel != 0 {
			w.zero = float(k.zeroLevel)
		}
		terms = accumulate(VADDPS, terms, w.term(v, func() vec { return load(at(x).Offset(k.xSums(h))) }))
	}
	VFMADD231PS(at(x).Offset(xScales), terms, sum)
}
