package main

//nolint:revive // avo reads as assembly only with dot imports
import (
	"math/bits"
	"slices"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
)

// An entryFormat is a format with a codebook, as VBMI reads it. It looks up 64 entries at once by
// permuting the codebook itself, in which a level is only its code: its place among the sizes.
type entryFormat struct {
	table string          // package cpu's slice of the codes, as packedCodes has them
	steps string          // if their second bytes rise in steps, the slice of those, as codeSteps has them
	low   func(n int) int // the offset of the low byte of the span's n-th entry's number
	top   bitField        // any further bits of that number
	marks bitField        // for each eight levels; by its width, 8 signs, 7 signs whose parity is the eighth, or 1 nudge
	sizes []int           // the codebook's distinct levels, ascending

	factor func(g, h int) int // the place of the first bit of the factor for half h of group g
}

// A levelPair is two neighbouring levels in each byte. Each has a nibble, with its code and its mark.
type levelPair struct {
	vec
	weights order // the first of the two
	code    int   // where a code starts in its nibble
}

func (e entryFormat) multiply(k *planes) {
	k.scalings = e.scalings(k.rowPair)
	eights := orderOf(func(j int) int { return j })
	if k.split { // four groups' first halves, and then their second halves, for splitHalves
		eights = orderOf(func(j int) int { return j/16*16 + j%8/2*4 + j%16/8*2 + j%2 })
	}
	marks := k.bits(eights.through(e.marks.place), e.marks.width, 0)
	var pairs []levelPair
	for part := range 8 / k.coding.values {
		for _, codes := range e.lookUp(k.rowPair, eights.through(func(n int) int { return n*8/k.coding.values + part })) {
			for code := 0; code < 4; code += 16 / k.coding.values {
				first := 2 * len(pairs)
				mask := (1<<e.codeBits() - 1) << code * 0x11
				v := k.choose(mask, codes, e.marksOf(k.rowPair, marks, first, code))
				pairs = append(pairs, levelPair{v, eights.through(func(n int) int { return 8*n + first }), code})
			}
		}
	}
	if k.split {
		pairs = slices.Concat(splitHalves(pairs[0], pairs[2]), splitHalves(pairs[1], pairs[3]))
	}
	for _, pair := range pairs {
		for i := range 2 {
			levels := k.lookUp(shifted(pair.vec, -4*i), func(nibble int) int { return k.zero + e.level(nibble, pair.code) })
			k.add(pair.weights.through(func(w int) int { return w + i }), levels)
		}
	}
}

func (e entryFormat) scalings(p rowPair) (parts []scaling) {
	c, halves, scale := p.coding, YMM(), ZMM()
	VINSERTI128(U8(1), c.scale(p.rows[1]), c.scale(p.rows[0]).AsY(), halves)
	VCVTPH2PS(halves, scale)
	odds := floats512(func(f int) float32 { return float32(f%(1<<c.factorBits)*2+1) * c.unit })
	for h := range p.parts() {
		factors := p.bits(orderOf(func(j int) int { return e.factor(j/4, h) }), c.factorBits, 0)
		parts = append(parts, scaling{scales: op3(VMULPS, scale, op3(VPERMPS, p.held(odds), factors))})
	}
	return parts
}

func (e entryFormat) codeBits() int { return bits.Len(uint(len(e.sizes) - 1)) }

// markBit returns where a nibble has its mark, if its code starts at the given bit.
func markBit(code int) int { return (code + 3) % 4 }

// level returns the one that a nibble stands for.
func (e entryFormat) level(nibble, code int) int {
	size := e.sizes[min(nibble>>code&(1<<e.codeBits()-1), len(e.sizes)-1)]
	sign := 1 - 2*(nibble>>markBit(code)&1)
	if e.marks.width == 1 {
		return size + sign
	}
	return size * sign
}

// lookUp returns the two bytes of codes of each of the entries.
func (e entryFormat) lookUp(p rowPair, entries order) (codes [2]vec) {
	low, table := p.bytes(entries.through(e.low)), pointer(e.table)
	halves := topBits(low)
	var top vec // in the high nibble
	var tops []Op
	if e.top.width > 0 {
		top = p.bits(entries.through(e.top.place), e.top.width, 4)
		for bit := range e.top.width {
			tops = append(tops, K())
			VPTESTMB(p.every(16<<bit), top, tops[bit])
		}
	}
	var among func(first, bits int) vec // the entries from first on that have so many top bits
	among = func(first, bits int) vec {
		if bits == 0 {
			return lookUp256(at(table).Offset(first), low, halves)
		}
		v := among(first, bits-1)
		VPBLENDMB(among(first+128<<bits, bits-1), v, tops[bits-1], v)
		return v
	}
	codes[0] = among(0, e.top.width)
	if e.steps == "" {
		codes[1] = among(256<<e.top.width, e.top.width)
	} else {
		codes[1] = e.lookUpSteps(p, low, top)
	}
	return codes
}

// lookUpSteps returns the second bytes of the entries' codes, in 3 permutations instead of 16.
func (e entryFormat) lookUpSteps(p rowPair, low, top vec) vec {
	table, sixteens, later := pointer(e.steps), p.choose(15, shifted(low, -4), copied(top)), K()
	row := func(n int) vec {
		v := copied(at(table).Offset(128 * n))
		VPERMT2B(at(table).Offset(128*n+64), sixteens, v)
		return v
	}
	before, after := row(0), row(1)
	VPCMPUB(U8(notLess), row(2), op3(VPANDD, p.every(15), low), later)
	VPBLENDMB(after, before, later, before)
	return before
}

// pointer returns where a slice of package cpu starts.
func pointer(slice string) scalar { return clone(variable(slice)) }

// marksOf returns the marks of the first and the next of each eight levels, each in its nibble. A
// product with a matrix of bits moves them, and works out an eighth sign from the seven others.
func (e entryFormat) marksOf(p rowPair, marks vec, first, code int) vec {
	var rows [8]int // by the bit of the result, the marks that it is the parity of
	for i := range 2 {
		row := 1 << (first + i)
		if first+i >= e.marks.width {
			row = 1<<e.marks.width - 1
		}
		rows[4*i+markBit(code)] = row
	}
	v := ZMM()
	VGF2P8AFFINEQB(U8(0), p.held(bytes64(func(i int) int { return rows[7-i%8] })), marks, v)
	return v
}

// splitHalves interleaves two pairs so that the levels in a lane are of one half of a group.
func splitHalves(a, b levelPair) (halves []levelPair) {
	for h, interleave := range []func(...Op){VPUNPCKLWD, VPUNPCKHWD} {
		weights := orderOf(func(j int) int { return []levelPair{a, b}[j/2%2].weights[j/16*16+8*h+j%16/4*2+j%2] })
		halves = append(halves, levelPair{op3(interleave, b.vec, a.vec), weights, a.code})
	}
	return halves
}
