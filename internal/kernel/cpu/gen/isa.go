package main

//nolint:revive // avo reads as assembly only with dot imports
import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
)

// An isa is an instruction set. AVX2 includes FMA and F16C, and AVX-512 includes VNNI.
type isa struct {
	name      string
	lanes     int // of float32 in a register
	dotTokens int // the most that dots has registers for
	slabs     int // the most that a panel product has registers for
}

var (
	avx2   = isa{"AVX2", 8, 3, 1}
	avx512 = isa{"AVX512", 16, 6, 2}
)

// vbmi names AVX-512 with VBMI and GFNI, which has only streams of its own.
const vbmi = "VBMI"

// width returns the bytes in a register.
func (s isa) width() int { return 4 * s.lanes }

func (s isa) vec() vec {
	if s == avx512 {
		return ZMM()
	}
	return YMM()
}

func (s isa) zero() vec {
	v := s.vec()
	VXORPS(v, v, v)
	return v
}

// splat returns the 32 bits at m in every lane.
func (s isa) splat(m Mem) vec {
	v := s.vec()
	VBROADCASTSS(m, v)
	return v
}

// zeros returns a matrix of cleared registers.
func (s isa) zeros(rows, cols int) [][]vec {
	m := make([][]vec, rows)
	for i := range m {
		for range cols {
			m[i] = append(m[i], s.zero())
		}
	}
	return m
}

// An access loads and stores whole registers, or if it has a mask, only their first lanes. The
// others read as zero and cannot fault.
type access struct {
	isa
	// AVX2 keeps its mask in memory, since its busiest kernels have no register to spare.
	mask Op
}

func (s isa) whole() access { return access{isa: s} }

// first returns the access to the first n lanes, where n is at most a register's.
func (s isa) first(n scalar) access {
	bits := GP64()
	if s == avx512 {
		k := K()
		MOVQ(I32(-1), bits)
		BZHIQ(n, bits, bits)
		KMOVW(bits.As32(), k)
		return access{s, k}
	}
	back := clone(n)
	NEGQ(back)
	LEAQ(pattern[int32](-1, -1, -1, -1, -1, -1, -1, -1, 0, 0, 0, 0, 0, 0, 0, 0), bits)
	LEAQ(Mem{Base: bits, Index: back, Scale: 4, Disp: 32}, bits)
	return access{s, at(bits)}
}

func (a access) load(m Mem) vec {
	v := a.vec()
	switch {
	case a.mask == nil:
		VMOVUPS(m, v)
	case a.isa == avx512:
		VMOVUPS_Z(m, a.mask, v)
	default:
		VMOVUPS(a.mask, v)
		VMASKMOVPS(m, v, v)
	}
	return v
}

func (a access) store(v vec, m Mem) {
	switch {
	case a.mask == nil:
		VMOVUPS(v, m)
	case a.isa == avx512:
		VMOVUPS(v, a.mask, m)
	default:
		VMASKMOVPS(v, op2(VMOVUPS, a.mask), m)
	}
}

// trim clears the lanes of an AVX2 register that lie outside the access.
func (a access) trim(v vec) vec {
	if a.mask == nil {
		return v
	}
	return op3(VANDPS, a.mask, v)
}

// sweep emits step for each whole register of n floats, and once more for what is left over.
func (s isa) sweep(n scalar, step func(a access)) {
	while(n, s.lanes, func() { step(s.whole()) })
	ifAny(n, func() { step(s.first(n)) })
}

// A cursor moves along several rows of a matrix at once, with a register for every three.
type cursor struct {
	bases  []scalar
	stride scalar
}

func newCursor(first Op, stride scalar, rows int) cursor {
	c := cursor{[]scalar{clone(first)}, stride}
	for i := 3; i < rows; i += 3 {
		next := GP64()
		LEAQ(c.row(i-1), next)
		ADDQ(stride, next)
		c.bases = append(c.bases, next)
	}
	return c
}

func (c cursor) row(i int) Mem {
	if i%3 == 0 {
		return at(c.bases[i/3])
	}
	return at(c.bases[i/3]).Idx(c.stride, uint8(i%3))
}

func (c cursor) move(bytes Op) {
	for _, base := range c.bases {
		ADDQ(bytes, base)
	}
}
