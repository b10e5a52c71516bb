package main

//nolint:revive // avo reads as assembly only with dot imports
import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
)

// stream emits the kernel that multiplies rows of weights by one token's 8-bit activations. Its
// speed goes by how many instructions it has, so loads are folded into them wherever they can be.
// Registers of 512 bits gain next to nothing, and AVX-512 only lends it VNNI and more such forms.
func (s isa) stream(f format) string {
	signature := "func(out *float32, x *int8, w *byte, rows, groups int)"
	return f.reader("stream"+f.name+s.name, signature, "sets out to the dot products of x with rows of w.", func(w span) {
		out, k := arg("out"), streamer{isa: s, room: local(64)}
		w.evex = s == avx512
		repeat(arg("rows"), func() {
			k.x, k.sums = arg("x"), avx2.zeros(1, 3)[0]
			groups := arg("groups")
			while(groups, 8, func() {
				k.span(w, avx2.whole())
				advance(w.start, f.bytes)
				advance(k.x, xBytes)
			})
			if f.small {
				ifAny(groups, func() {
					k.span(w.cut(groups), avx2.first(groups))
					IMUL3Q(U8(f.bytes/8), groups, groups)
					ADDQ(groups, w.start)
				})
			}
			VMOVSS(reduce(VADDPS, op3(VADDPS, k.sums[2], op3(VADDPS, k.sums[1], k.sums[0]))), at(out))
			advance(out, 4)
		})
	})
}

type streamer struct {
	isa
	x    scalar
	sums []vec // of even groups, of odd ones, and of the minimums
	room Mem   // holds the span's scales, from where a load can broadcast them
}

// span adds one span's products to the sums. The access covers the groups that it has.
func (k streamer) span(w span, a access) {
	readAhead(w.start, w.bytes)
	scalesAt, sumsAt := w.xFactors()
	for part := range w.parts() {
		scales, minimums := w.factors(part)
		if k.shifts(w.format) {
			minimums = op3(VMULPS, float(128), scales)
		}
		VMOVUPS(op3(VMULPS, a.operand(at(k.x).Offset(scalesAt+32*part)), scales), k.room.Offset(32*part))
		if minimums != nil {
			VFNMADD231PS(a.operand(at(k.x).Offset(sumsAt+32*part)), a.trim(minimums), k.sums[2])
		}
	}
	w.eachGroup(func(g int) { k.addScaled(w, g, op2(VCVTDQ2PS, k.products(w, g))) })
}

// shifts reports whether the format's levels have 128 added, since VNNI takes them unsigned. AVX2
// would overflow if they did, so it moves their signs to the activations instead.
func (s isa) shifts(f format) bool { return s == avx512 && f.signed() }

// products multiplies group g's levels by its activations, and adds each four.
func (k streamer) products(w span, g int) vec {
	levels, x := w.levels(w, g), Op(at(k.x).Offset(32*g))
	if k.shifts(w.format) {
		levels = op3(VPXOR, w.held(pattern[uint8](128)), levels)
	} else if w.signed() {
		levels, x = op2(VPABSB, levels), op3(VPSIGNB, levels, op2(VMOVUPS, x))
	}
	if k.isa == avx2 {
		return op3(VPMADDWD, w.held(pattern[uint16](1)), op3(VPMADDUBSW, x, levels))
	}
	sums := avx2.zero()
	VPDPBUSD(x, levels, sums)
	return sums
}

// addScaled adds group g's products, each times its scale, to the sums.
func (k streamer) addScaled(w span, g int, products vec) {
	switch sum := k.sums[g%2]; {
	case w.split:
		halves := w.held(lanesOf(func(i int) int { return i / 4 }))
		VFMADD231PS(op3(VPERMILPS, halves, op2(VBROADCASTSD, k.room.Offset(8*g))), products, sum)
	case w.evex:
		VFMADD231PS_BCST(k.room.Offset(4*g), products, sum)
	default:
		VFMADD231PS(avx2.splat(k.room.Offset(4*g)), products, sum)
	}
}
