package main

//nolint:revive // avo reads as assembly only with dot imports
import (
	"math"
	"slices"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// A rowPair is the next span of two rows, with the means to read any of its bits into any byte of a
// 512-bit register. The first row has the low 32 bytes, and the second has the others in the same order.
type rowPair struct {
	format
	rows [2]span
	held func(Mem) Op // keeps a constant of 64 bytes in a register, or in memory if none is left

	windows  map[window][]vec
	gathered map[order]vec
}

// The predicates of VPCMP that are needed.
const unequal, notLess = 4, 5

// An order has a number for each of a row's 32 bytes in a register: an offset, a bit's place or a weight's.
type order [32]int

func orderOf(f func(j int) int) (o order) {
	for j := range o {
		o[j] = f(j)
	}
	return o
}

// through returns f of each of o's numbers.
func (o order) through(f func(n int) int) order { return orderOf(func(j int) int { return f(o[j]) }) }

// inRuns reports whether each n numbers go up by step from the first.
func (o order) inRuns(n, step int) bool {
	return o == orderOf(func(j int) int { return o[j-j%n] + j%n*step })
}

// A window is 32 or 64 bytes of the span, which is as far as one permutation reaches.
type window struct{ first, size int }

func (w window) has(offsets order) bool {
	return slices.Min(offsets[:]) >= w.first && slices.Max(offsets[:]) < w.first+w.size
}

// windowOf returns a window that has the offsets, if there is any. It prefers small ones, and then those that are loaded.
func (p rowPair) windowOf(offsets order) (window, bool) {
	for _, size := range []int{32, 64} {
		start := min(slices.Min(offsets[:]), p.format.bytes-size)
		for first := range start + 1 {
			if w := (window{first, size}); w.has(offsets) && (p.windows[w] != nil || first == start) {
				return w, true
			}
		}
	}
	return window{}, false
}

// load returns a register with both rows' part of a small window, or one for each row's of a large one.
func (p rowPair) load(w window) []vec {
	if p.windows[w] != nil {
		return p.windows[w]
	}
	both, present := []vec{ZMM(), ZMM()}, p.present(w)
	for i, row := range p.rows {
		part := Op(both[i])
		if w.size == 32 {
			part = both[i].AsY()
		}
		if present == nil {
			VMOVDQU64(row.at(w.first), part)
		} else {
			VMOVDQU8_Z(row.at(w.first), present, part)
		}
	}
	if w.size == 32 {
		both = []vec{joined(both[0], both[1])}
	}
	p.windows[w] = both
	return both
}

// present returns the mask of the window's bytes that a span has if it is cut short, and otherwise nil.
func (p rowPair) present(w window) Op {
	if p.rows[0].groups == nil {
		return nil
	}
	n, none, bits, k := p.rows[0].bytesLeft(), counter(0), GP64(), K()
	SUBQ(U32(w.first), n)
	CMOVQLT(none, n)
	MOVQ(I32(-1), bits)
	BZHIQ(n, bits, bits)
	KMOVQ(bits, k)
	return k
}

// bytes returns the span's bytes at the offsets, which must lie in one window.
func (p rowPair) bytes(offsets order) vec {
	if p.gathered[offsets] != nil {
		return p.gathered[offsets]
	}
	w, ok := p.windowOf(offsets)
	if !ok {
		panic(p.name + " takes bytes from too far apart")
	}
	sources := p.load(w)
	places := offsets.through(func(offset int) int { return offset - w.first })
	index, ofOne, ofTwo := func(i int) int { return i/32*w.size + places[i%32] }, VPERMB, VPERMI2B
	if places == orderOf(func(j int) int { return places[j&^3]&^3 + j%4 }) {
		// Whole lanes move for less on Intel's cores.
		ofByte := index
		index, ofOne, ofTwo = func(i int) int { return ofByte(i&^3) / 4 }, VPERMD, VPERMI2D
	}
	v := ZMM()
	switch {
	case w.size == 32 && places.inRuns(32, 1):
		v = sources[0]
	case len(sources) == 1:
		ofOne(sources[0], p.inRegister(bytes64(index)), v)
	default:
		VMOVDQA64(p.inRegister(bytes64(index)), v)
		ofTwo(sources[1], sources[0], v)
	}
	p.gathered[offsets] = v
	return v
}

// bits returns in byte j the field of the given width that starts at bit places[j] of the span,
// shifted left by to. The byte's other bits mean nothing.
func (p rowPair) bits(places order, width, to int) vec {
	shifts := places.through(func(bit int) int { return bit%8 - to })
	if shifts.inRuns(4, 0) && slices.Max(shifts[:])+to+width <= 8 {
		v := p.bytes(places.through(func(bit int) int { return bit / 8 }))
		if shifts.inRuns(32, 0) {
			return shifted(v, -shifts[0])
		}
		return op3(VPRORVD, p.held(bytes64(func(i int) int { return shifts[i%32] })), v)
	}
	// Each eight fields are cut out of the eight bytes, or fewer, that they touch.
	var offsets order
	for lane := 0; lane < len(places); lane += 8 {
		var touched []int
		for _, bit := range places[lane:][:8] {
			touched = append(touched, bit/8, (bit+width-1)/8)
		}
		touched = slices.Compact(slices.Sorted(slices.Values(touched)))
		for j := lane; j < lane+8; j++ {
			offsets[j] = touched[min(j-lane, len(touched)-1)]
			shifts[j] += 8 * slices.Index(touched, places[j]/8)
		}
	}
	v := ZMM()
	VPMULTISHIFTQB(p.bytes(offsets), p.inRegister(bytes64(func(i int) int { return shifts[i%32] })), v)
	return v
}

// lookUp returns the entry for the low six bits of each byte.
func (p rowPair) lookUp(bytes vec, entry func(i int) int) vec {
	return op3(VPERMB, p.held(bytes64(entry)), bytes)
}

// choose replaces the bits of other that are in the mask by those of v.
func (p rowPair) choose(mask int, v, other vec) vec {
	const a, b, c = 0xf0, 0xcc, 0xaa // the truth tables of the operands, last first
	VPTERNLOGD(U8(b&c|a&^c), p.every(mask), v, other)
	return other
}

// every returns a constant with the given value in every byte.
func (p rowPair) every(value int) Op { return p.held(bytes64(func(int) int { return value })) }

func (p rowPair) everyFloat(f float32) Op { return p.held(floats512(func(int) float32 { return f })) }

func (p rowPair) inRegister(m Mem) Op {
	v := p.held(m)
	if IsMem(v) {
		return copied(v)
	}
	return v
}

// each returns what f makes of the first row beside what it makes of the second.
func (p rowPair) each(f func(s span) vec) vec { return joined(f(p.rows[0]), f(p.rows[1])) }

func joined(low, high vec) vec {
	v := ZMM()
	VINSERTI64X4(U8(1), high.AsY(), low.AsZ(), v)
	return v
}

func copied(src Op) vec {
	v := ZMM()
	VMOVDQU64(src, v)
	return v
}

// forBoth returns the 32 bytes at m for both rows.
func forBoth(m Mem) vec {
	v := ZMM()
	VBROADCASTI64X4(m, v)
	return v
}

// bytes64 is bytesOf for 512 bits.
func bytes64(f func(i int) int) Mem { return tabulated(64, f) }

// floats512 returns a constant whose i-th lane is f(i).
func floats512(f func(i int) float32) Mem {
	return bytes64(func(i int) int { return int(math.Float32bits(f(i/4)) >> (i % 4 * 8)) })
}

// upperRegisters hands out those that only AVX-512 has, and then nil. The others are left to avo,
// which would give any register to an instruction that can name only the first 16.
func upperRegisters() func() Op {
	left := []Op{
		reg.Z16, reg.Z17, reg.Z18, reg.Z19, reg.Z20, reg.Z21, reg.Z22, reg.Z23,
		reg.Z24, reg.Z25, reg.Z26, reg.Z27, reg.Z28, reg.Z29, reg.Z30, reg.Z31,
	}
	return func() (next Op) {
		if len(left) > 0 {
			next, left = left[0], left[1:]
		}
		return next
	}
}
