package main

//nolint:revive // avo reads as assembly only with dot imports
import (
	"sync"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
)

// A coding says how a format takes its levels from a codebook. Entries are loaded one by one, which
// beats a gather on most processors.
type coding struct {
	book   string // package cpu's variable
	values int    // in an entry

	// numbers returns the means to work out those of the span's entries, as 16 words from the first on.
	numbers func(s span) func(first int) vec
	entries func(s span) entries // if they are whole bytes, and can be read where they lie

	// marks returns a byte for each eight levels: their signs or, if they are nudged, what to add to them.
	marks   func(s span) vec
	largest int // of the levels, if they have signs; zero if they are nudged

	// A scale is 2f+1 units times the block's, for a factor f of so many bits.
	scale      func(s span) vec             // the block's, as eight halves
	factors    func(s span) func(h int) vec // in the low bits of each group's lane
	factorBits int
	unit       float32
}

// entries returns the numbers of a span's entries n and n+1. It takes them apart in registers, since
// loads are what these kernels run short of.
type entries func(n int) (first, second scalar)

// lookups is what all the levels of a span need.
type lookups struct {
	book    scalar
	entries entries
	marks   vec
}

// coded completes a format that has the given coding.
func coded(c coding, f format) format {
	f.levels, f.scales, f.coding = c.levels, c.scales, &c
	return f
}

// prepared returns the span with its lookups, if it needs any.
func (s span) prepared() span {
	if c := s.coding; c != nil && s.lookups == nil {
		s.lookups = &lookups{GP64(), c.entriesOf(s), c.marks(s)}
		LEAQ(variable(c.book), s.lookups.book)
	}
	return s
}

// sizes returns the levels as the codebook has them.
func (c coding) sizes(s span, g, h int) vec {
	l, v := s.lookups, YMM()
	VINSERTI128(U8(1), c.run(l, 2*g+8+h), c.run(l, 2*g+h).AsY(), v)
	return v
}

// marksOf returns the mark that goes with each of those levels.
func (s span) marksOf(g, h int) vec {
	return op3(VPSHUFB, bytesOf(func(i int) int { return 4*g + 2*h + i%16/8 }), s.lookups.marks)
}

// signs returns a byte for each level that has its sign, and is never zero.
func (s span) signs(g, h int) vec {
	return op3(VPADDB, s.held(pattern[uint8](127)), op3(VPAND, s.held(bytesOf(func(i int) int { return 1 << (i % 8) })), s.marksOf(g, h)))
}

func (c coding) levels(s span, g, h int) vec {
	sizes := c.sizes(s, g, h)
	if c.largest == 0 {
		return op3(VPADDB, s.marksOf(g, h), sizes)
	}
	return op3(VPADDB, s.held(pattern(uint8(s.zero))), op3(VPSIGNB, s.signs(g, h), sizes))
}

// signsApart reports whether the format keeps signs apart from sizes.
func (f format) signsApart() bool { return f.coding != nil && f.coding.largest > 0 }

// unsigned returns such a format without its signs, which a stream gives to the activations instead.
// That needs no zero point, and leaves more headroom.
func (f format) unsigned() format {
	f.levels, f.top, f.zero = f.coding.sizes, f.coding.largest, 0
	return f
}

// run returns the entries that make up the r-th 16 levels of a span.
func (c coding) run(l *lookups, r int) vec {
	v := XMM()
	entry := func(n scalar) Mem { return at(l.book).Idx(n, uint8(c.values)) }
	first, second := l.entries(16 / c.values * r)
	if c.values == 8 {
		VMOVQ(entry(first), v)
		VMOVHPS(entry(second), v, v)
		return v
	}
	VMOVD(entry(first), v)
	VPINSRD(U8(1), entry(second), v, v)
	third, fourth := l.entries(4*r + 2)
	VPINSRD(U8(2), entry(third), v, v)
	VPINSRD(U8(3), entry(fourth), v, v)
	return v
}

// byteEntries are a byte each, in runs of so many with a period.
func byteEntries(offset, run, period int) func(s span) entries {
	return func(s span) entries {
		return func(n int) (scalar, scalar) {
			first, second := GP64(), GP64()
			MOVWLZX(s.at(offset+n/run*period+n%run), second.As32())
			MOVBLZX(second.As8(), first.As32())
			SHRL(U8(8), second.As32())
			return first, second
		}
	}
}

// entriesOf reads the numbers where they lie, or else works them all out and keeps them on the stack.
func (c coding) entriesOf(s span) entries {
	if c.entries != nil {
		return c.entries(s)
	}
	count, sixteen := 256/c.values, c.numbers(s)
	room := AllocLocal(2 * count)
	for first := 0; first < count; first += 16 {
		VMOVDQU(sixteen(first), room.Offset(2*first))
	}
	return func(n int) (scalar, scalar) {
		first, both := GP64(), GP64()
		MOVL(room.Offset(2*n), both.As32())
		return splitWords(first, both)
	}
}

// splitWords moves the low word of both to first, and the next word down in its place.
func splitWords(first, both scalar) (scalar, scalar) {
	MOVWLZX(both.As16(), first.As32())
	SHRL(U8(16), both.As32())
	return first, both
}

// toppedNumbers are a byte each from low on. Entry n has more bits, from bit(n) of the 16 bytes at high.
func toppedNumbers(low, high, more int, bit func(n int) int) func(s span) func(first int) vec {
	return func(s span) func(first int) vec {
		tops := s.twice(high)
		return func(first int) vec {
			var shifts []uint16
			for i := range 16 {
				shifts = append(shifts, 256>>(bit(first+i)%8))
			}
			top := op3(VPSHUFB, bytesOf(func(i int) int { return bit(first+i/2)/8 + i%2 }), tops)
			top = op3(VPAND, pattern(uint16(1<<more-1)<<8), op3(VPMULLW, pattern(shifts...), top))
			return op3(VPOR, top, op2(VPMOVZXBW, s.at(low+first)))
		}
	}
}

func storedSigns(offset int) func(s span) vec { return func(s span) vec { return load(s.at(offset)) } }

// sevens moves the four fields of seven bits in each lane to a byte each.
func sevens(v vec) vec {
	words := shifted(v, 2) // first two to a word, which saves loads
	VPBLENDW(U8(0xaa), words, v, words)
	return op3(VPOR, op3(VPAND, pattern[uint16](127), words), op3(VPAND, pattern[uint16](127<<8), op3(VPADDW, words, words)))
}

// evenSigns completes the seven signs in each byte with an eighth, so that an even number are set.
func evenSigns(v vec) vec {
	const odd = 0x6996 // bit i is the parity of i
	folded := op3(VPAND, pattern[uint8](15), op3(VPXOR, v, shifted(v, -4)))
	return op3(VPOR, v, op3(VPSHUFB, folded, load(bytesOf(func(i int) int { return odd >> (i % 16) << 7 }))))
}

// nudges returns −2 for the n-th eight levels if bit(n) of the 16 bytes at offset is set. The
// codebook has them nudged up.
func nudges(offset int, bit func(n int) int) func(s span) vec {
	return func(s span) vec {
		s.held = load
		return op3(VPAND, pattern[int8](-2), s.whereSet(s.twice(offset), bit))
	}
}

// floatFactors takes the factors from the low bits of v's lanes.
func (c coding) floatFactors(v vec) vec {
	return op2(VCVTDQ2PS, op3(VPAND, pattern(int32(1)<<c.factorBits-1), v))
}

func (c coding) scales(s span, h int) scaling {
	factors, halves := c.factors(s), c.scale(s)
	odd := op3(VADDPS, float(c.unit), op3(VMULPS, float(2*c.unit), c.floatFactors(factors(h))))
	return scaling{scales: op3(VMULPS, op2(VCVTPH2PS, halves), odd)}
}

func leadingScale(s span) vec { return s.half(0) }

// runFactors returns the factors of IQ2 that are a nibble for each run at offset.
func runFactors(offset int) func(s span) func(h int) vec {
	return func(s span) func(h int) vec {
		bytes := sync.OnceValue(func() vec { return op2(VPMOVZXBD, s.at(offset)) })
		return func(h int) vec { return shifted(bytes(), -4*h) }
	}
}

// groupFactors returns the factors of a format that has one for each group.
func groupFactors(factors func(s span) vec) func(s span) func(h int) vec {
	return func(s span) func(int) vec { return func(int) vec { return factors(s) } }
}

// inOrder undoes what working within 128-bit lanes does to the 64-bit parts of two registers.
func inOrder(v vec) vec { return op3(VPERMQ, U8(0b11_01_10_00), v) }

// secondWords returns the signs and the factor of each group of IQ2_XXS.
func secondWords(s span) vec {
	return s.once(2, func() vec {
		v := load(s.at(2))
		VSHUFPS(U8(0b11_01_11_01), s.at(34), v, v)
		return inOrder(v)
	})
}

// scatteredScale returns the scale of IQ1_M, whose nibbles top four words. A product gathers them.
func scatteredScale(s span) vec {
	v, half := clone(U64(0xf000f000f000f000)), XMM()
	ANDQ(s.at(48), v)
	SHRQ(U8(12), v)
	IMULQ(clone(U64(1<<36|1<<24|1<<12|1)), v)
	SHRQ(U8(36), v)
	VMOVQ(v, half)
	VPBROADCASTW(half, half)
	return half
}
