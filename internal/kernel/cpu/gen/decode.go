package main

//nolint:revive // avo reads as assembly only with dot imports
import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
)

const decodeSignature = "func(dst *float32, w *byte, groups int, scales *byte)"

// decode emits the kernel that turns weights into float32.
func (f format) decode() string {
	return f.reader("decode"+f.name, decodeSignature, "decodes groups of 32 values.", func(s span) {
		dst, groups, room := arg("dst"), arg("groups"), local(256+2*64)
		levels, scales, minimums := room, room.Offset(256), room.Offset(256+64)
		if f.table != nil {
			s.line = arg("scales")
		}
		s, top := s.cut(groups), label("span")
		Label(top)
		readAhead(s.start, f.bytes)
		for h, part := range s.allScales() {
			VMOVUPS(part.scales, scales.Offset(32*h))
			if f.minimums {
				VMOVUPS(part.minimums, minimums.Offset(32*h))
			}
		}
		s.eachLevels(func(g, h int, v vec) {
			if f.zero != 0 {
				v = op3(VPSUBB, pattern(uint8(f.zero)), v)
			}
			storeApart(v, levels.Offset(32*g+16*h), 4*32)
		})
		left := counter(8)
		CMPQ(groups, left)
		CMOVQLT(groups, left)
		f.expand(dst, left, levels, scales, minimums)
		s.next()
		SUBQ(U8(8), groups)
		JG(LabelRef(top))
	})
}

// expand stores the weights of some groups at dst, and moves dst past them.
func (f format) expand(dst, groups scalar, levels, scales, minimums Mem) {
	g := counter(0) // four times the group's number
	repeat(groups, func() {
		for h := range f.parts() {
			var minimum vec
			scale := avx2.splat(scales.Idx(g, 1).Offset(32 * h))
			if f.minimums {
				minimum = avx2.splat(minimums.Idx(g, 1).Offset(32 * h))
			}
			for i := 2 * h; i < 2*h+4/f.parts(); i++ {
				var v vec
				if eight := levels.Idx(g, 8).Offset(8 * i); f.wide {
					v = wideLevels(eight)
				} else {
					v = op2(VCVTDQ2PS, op2(VPMOVSXBD, eight))
				}
				if f.minimums {
					VFMSUB213PS(minimum, scale, v)
				} else {
					VMULPS(scale, v, v)
				}
				VMOVUPS(v, at(dst).Offset(32*i))
			}
		}
		advance(g, 4)
		advance(dst, 128)
	})
}
