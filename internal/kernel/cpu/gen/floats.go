package main

//nolint:revive // avo reads as assembly only with dot imports
import (
	"fmt"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
)

// The two float32 products keep a tile of results in registers. Each result has one chain of
// multiply-adds whatever the tile's shape, so the shape does not change its bits.

// A floatType is a weight type that needs no scales.
type floatType struct {
	name string
	size int
	load func(a access, m Mem) vec // those of 16 bits load whole registers only
}

var (
	f32 = floatType{"F32", 4, access.load}
	f16 = floatType{"F16", 2, func(a access, m Mem) vec {
		v := a.vec()
		VCVTPH2PS(m, v)
		return v
	}}
	bf16 = floatType{"BF16", 2, func(a access, m Mem) vec {
		v := a.vec()
		VPMOVZXWD(m, v)
		return op3(VPSLLD, U8(16), v)
	}}
)

// decode emits the kernel that turns weights into float32.
func (t floatType) decode() string {
	return function("decode"+t.name, decodeSignature, "decodes groups of 32 values.", func() {
		dst, w := arg("dst"), arg("w")
		repeat(arg("groups"), func() {
			readAhead(w, 32*t.size)
			for i := range 4 {
				VMOVUPS(t.load(avx2.whole(), at(w).Offset(8*t.size*i)), at(dst).Offset(32*i))
			}
			advance(w, 32*t.size)
			advance(dst, 128)
		})
	})
}

// dots emits the kernel for the given number of tokens that takes 1 or 4 weight rows at a time.
func (s isa) dots(t floatType, tokens, rows int) string {
	name := fmt.Sprintf("dots%dx%d%s%s", tokens, rows, t.name, s.name)
	signature := "func(out *float32, outStride int, x *float32, xStride int, w *byte, wStride, tiles, n, ahead, pace int)"
	doc := "sets out to the dot products of rows of x with tiles of rows of w.\n" +
		"// It prefetches a tile that lies ahead bytes on, by pace bytes of each row for each register that it reads."
	return function(name, signature, doc, func() {
		out, tile, xStride, wStride := arg("out"), arg("w"), arg("xStride"), arg("wStride")
		repeat(arg("tiles"), func() {
			x, w := newCursor(slot("x"), xStride, tokens), newCursor(tile, wStride, rows)
			next, sums := newCursor(tile, wStride, rows), s.zeros(tokens, rows)
			next.move(slot("ahead"))
			LEAQ(at(tile).Idx(wStride, uint8(rows)), tile)
			step := func(a access) { t.dotStep(a, sums, x, w, next) }
			if t.size == 4 {
				s.sweep(arg("n"), step)
			} else {
				while(arg("n"), s.lanes, func() { step(s.whole()) })
			}
			storeSums(sums, clone(out))
			advance(out, 4*rows)
		})
	})
}

// dotStep adds a register's worth of each row to the sums, and prefetches.
func (t floatType) dotStep(a access, sums [][]vec, x, w, next cursor) {
	var values []vec
	for i := range sums {
		values = append(values, a.load(x.row(i)))
	}
	for r := range sums[0] {
		PREFETCHT1(next.row(r))
		weights := t.load(a, w.row(r))
		for i, v := range values {
			VFMADD231PS(v, weights, sums[i][r])
		}
	}
	x.move(U8(a.width()))
	w.move(U8(a.lanes * t.size))
	next.move(slot("pace"))
}

// storeSums adds up the lanes of each register, and stores the totals a row for each token.
func storeSums(sums [][]vec, out scalar) {
	pair := func(a, b vec) vec { return op3(VADDPS, op3(VUNPCKLPS, b, a), op3(VUNPCKHPS, b, a)) }
	for _, row := range sums {
		left := pair(row[0], row[1%len(row)])
		right, store := left, VMOVSS
		if len(row) == 4 {
			right, store = pair(row[2], row[3]), VMOVUPS
		}
		store(fold(VADDPS, op3(VADDPS, op3(VUNPCKLPD, right, left), op3(VUNPCKHPD, right, left))), at(out))
		ADDQ(slot("outStride"), out)
	}
}

// mixRows is the most rows that mix has registers for.
const mixRows = 6

// mix emits the kernel for the given number of rows of output.
func (s isa) mix(rows int) string {
	name := fmt.Sprintf("mix%d%s", rows, s.name)
	signature := "func(out *float32, outStride int, keep float32, a *float32, down, across int, b *float32, bStride, depth, n, ahead int)"
	return function(name, signature, "sets rows of out to keep·out + a·b. It prefetches ahead bytes on from where it reads b.", func() {
		width := 4
		if s == avx2 && rows > 2 {
			width = 2
		}
		m := mixer{rows: rows, offset: counter(0), ahead: arg("ahead")}
		n := arg("n")
		while(n, width*s.lanes, func() { m.strip(s.whole(), width) })
		s.sweep(n, func(a access) { m.strip(a, 1) })
	})
}

type mixer struct {
	rows   int
	offset scalar // of the next strip of columns
	ahead  scalar
}

// strip computes the next few registers' worth of columns.
func (m mixer) strip(a access, width int) {
	sums, keep := a.zeros(m.rows, width), GP64()
	MOVL(slot("keep"), keep.As32())
	ifAny(keep, func() {
		factor := a.splat(slot("keep"))
		m.eachOutput(a, sums, func(sum vec, p Mem) { VMULPS(a.load(p), factor, sum) })
	})
	factors, b := newCursor(slot("a"), arg("down"), m.rows), arg("b")
	across, stride := arg("across"), arg("bStride")
	ADDQ(m.offset, b)
	repeat(arg("depth"), func() {
		var values []vec
		for j := range width {
			values = append(values, a.load(at(b).Offset(j*a.width())))
		}
		for line := 0; line < width*a.width(); line += 64 {
			PREFETCHT1(at(b).Idx(m.ahead, 1).Offset(line))
		}
		for i, row := range sums {
			factor := a.splat(factors.row(i))
			for j, v := range values {
				VFMADD231PS(v, factor, row[j])
			}
		}
		factors.move(across)
		ADDQ(stride, b)
	})
	m.eachOutput(a, sums, a.store)
	advance(m.offset, width*a.width())
}

func (m mixer) eachOutput(a access, sums [][]vec, f func(sum vec, p Mem)) {
	out := arg("out")
	ADDQ(m.offset, out)
	for _, row := range sums {
		for j, sum := range row {
			f(sum, at(out).Offset(j*a.width()))
		}
		ADDQ(slot("outStride"), out)
	}
}
