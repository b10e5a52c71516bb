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
		w.evex = s == avx512
		out, rows, k := arg("out"), arg("rows"), streamer{isa: s, room: local(64)}
		stride := arg("groups")
		IMUL3Q(U32(f.bytes), stride, stride)
		SHRQ(U8(3), stride)
		ready := w.cut(arg("groups")).allScales()
		repeat(rows, func() {
			nextRow := clone(w.start)
			ADDQ(stride, nextRow)
			CMPQ(rows, U8(1))
			CMOVQEQ(w.start, nextRow) // the last row must not read past itself
			VMOVSS(k.row(w, ready, nextRow), at(out))
			advance(out, 4)
		})
	})
}

type streamer struct {
	isa
	x       scalar
	sums    []vec // of the groups, in turn
	offsets vec   // the sum that the minimums make
	room    Mem   // holds the span's scales, from where a load can broadcast them
}

// row returns one row's product, and moves w past it. Unpacking scales is a long chain, so those of
// each whole span are made ready during the one before, which may be in the row before.
func (k streamer) row(w span, ready []scaling, nextRow scalar) vec {
	k.x, k.sums, k.offsets = arg("x"), avx2.zeros(1, 4)[0], avx2.zero()
	groups := arg("groups")
	while(groups, 8, func() {
		readAhead(w.start, w.bytes)
		k.takeScales(w, ready, avx2.whole())
		next := w
		next.start = GP64()
		LEAQ(w.at(w.bytes), next.start)
		CMPQ(groups, U8(16))
		CMOVQLT(nextRow, next.start)
		for i, part := range next.allScales() {
			VMOVAPS(part.scales, ready[i].scales)
			if part.minimums != nil {
				VMOVAPS(part.minimums, ready[i].minimums)
			}
		}
		k.addGroups(w)
		advance(w.start, w.bytes)
		advance(k.x, xBytes)
	})
	if w.small {
		ifAny(groups, func() {
			rest := w.cut(groups)
			readAhead(w.start, w.bytes)
			k.takeScales(rest, rest.allScales(), avx2.first(groups))
			k.addGroups(rest)
			IMUL3Q(U8(w.bytes/8), groups, groups)
			ADDQ(groups, w.start)
		})
	}
	if zeroPoint := k.zeroPoint(w.format); zeroPoint != 0 {
		VMULPS(float(float32(zeroPoint)), k.offsets, k.offsets)
	}
	total := op3(VADDPS, op3(VADDPS, k.sums[3], k.sums[2]), op3(VADDPS, k.sums[1], k.sums[0]))
	return reduce(VADDPS, op3(VADDPS, k.offsets, total))
}

// zeroPoint returns the level that stands for zero as the kernel multiplies it, if there is one.
func (k streamer) zeroPoint(f format) int {
	if k.shifts(f) {
		return 128
	}
	return f.zeroPoint
}

// takeScales puts a span's scales, times the activations', in the room, and accounts for its
// minimums. The access covers the groups that it has.
func (k streamer) takeScales(w span, parts []scaling, a access) {
	scalesAt, sumsAt := w.xFactors()
	for i, part := range parts {
		scales := op3(VMULPS, a.operand(at(k.x).Offset(scalesAt+32*i)), part.scales)
		if w.split { // first halves go in the low 128 bits, and second halves in the high ones
			scales = op3(VPERMPS, scales, w.held(pattern[int32](0, 2, 4, 6, 1, 3, 5, 7)))
		}
		VMOVUPS(scales, k.room.Offset(32*i))
		if k.zeroPoint(w.format) != 0 {
			part.minimums = part.scales // until the row ends
		}
		if part.minimums != nil {
			VFNMADD231PS(a.operand(at(k.x).Offset(sumsAt+32*i)), a.trim(part.minimums), k.offsets)
		}
	}
}

func (k streamer) addGroups(w span) {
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
	switch sum := k.sums[g%len(k.sums)]; {
	case w.split:
		VFMADD231PS(op3(VPERMILPS, U8(g%4*0b01_01_01_01), k.room.Offset(g/4*32)), products, sum)
	case w.evex:
		VFMADD231PS_BCST(k.room.Offset(4*g), products, sum)
	default:
		VFMADD231PS(avx2.splat(k.room.Offset(4*g)), products, sum)
	}
}
