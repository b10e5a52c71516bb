package main

//nolint:revive // avo reads as assembly only with dot imports
import (
	"fmt"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
)

// For many tokens, one span of 32 weight rows is first unpacked into a panel, which looks the same
// for every format. The product then gives each row a lane. It holds a group's levels in registers
// while all the tokens go by, four activations to an instruction.
//
// A panel is a series of cells: 16 of levels, then the scales, and then the minimums. A cell has 16
// bytes of every row. Its first quarter has those of rows 0, 4, 8, …, its second those of rows
// 1, 5, 9, …, and so on, so that transposing within 128-bit lanes puts the rows in order.
const (
	panelRows    = 32
	cellBytes    = 16 * panelRows
	quarterBytes = cellBytes / 4
	panelScales  = 16 * cellBytes
)

func (f format) panelMinimums() int { return panelScales + 2*f.parts()*cellBytes }

// unpack emits the kernel that fills a panel.
func (f format) unpack() string {
	signature := "func(panel, w *byte, stride, rows, groups int)"
	return f.reader("unpack"+f.name, signature, "fills the panel from the first span of rows of w.", func(s span) {
		s, row := s.cut(arg("groups")), counter(0)
		repeat(arg("rows"), func() {
			place := rowPlace(row)
			store := func(v vec, offset int) {
				VMOVDQU(v.AsX(), place.Offset(offset))
				VEXTRACTI128(U8(1), v, place.Offset(offset+cellBytes))
			}
			for part := range f.parts() {
				scales, minimums := s.factors(part)
				store(scales, panelScales+2*part*cellBytes)
				if minimums != nil {
					store(minimums, f.panelMinimums()+2*part*cellBytes)
				}
			}
			s.eachGroup(func(g int) { store(f.levels(s, g), 2*g*cellBytes) })
			ADDQ(slot("stride"), s.start)
			INCQ(row)
		})
	})
}

// rowPlace returns where a row's bytes lie in the panel's first cell.
func rowPlace(row scalar) Mem {
	quarter, rest := clone(row), clone(row)
	ANDQ(U8(3), quarter)
	IMUL3Q(U32(quarterBytes), quarter, quarter)
	ADDQ(slot("panel"), quarter)
	ANDQ(I8(-4), rest)
	LEAQ(at(quarter).Idx(rest, 4), quarter)
	return at(quarter)
}

// transpose returns a register's worth of a cell's rows, as four registers of 32 bits a row.
func (s isa) transpose(cell Mem) []vec {
	var in [4]vec
	for j := range in {
		in[j] = s.whole().load(cell.Offset(j * quarterBytes))
	}
	a, b := op3(VUNPCKLPS, in[1], in[0]), op3(VUNPCKHPS, in[1], in[0])
	c, d := op3(VUNPCKLPS, in[3], in[2]), op3(VUNPCKHPS, in[3], in[2])
	return []vec{op3(VUNPCKLPD, c, a), op3(VUNPCKHPD, c, a), op3(VUNPCKLPD, d, b), op3(VUNPCKHPD, d, b)}
}

// panel emits the kernel that multiplies by a panel of the format. Similar formats share one.
func (s isa) panel(f format) string {
	k := panelKernel{isa: s, format: f, run: 1}
	name := fmt.Sprint("panel", 32/f.parts())
	if f.signed() {
		name += "Signed"
	} else if s == avx2 {
		for k.run < 8/f.parts() && 2*k.run*2*127*f.top < 1<<15 {
			k.run *= 2
		}
		name += fmt.Sprint("Run", k.run)
	}
	signature := "func(out *float32, stride int, x *int8, tokens int, panel *byte, groups int, ahead uintptr, lines int)"
	doc := "adds the products of one span of the tokens with the panel to out.\n" +
		"// For each group and each pass over the tokens, it prefetches more lines from ahead."
	return function(name+s.name, signature, doc, k.emit)
}

type panelKernel struct {
	isa
	format
	run int // how many of AVX2's 16-bit results can be added without overflow
}

// A slab is one group of a register's worth of rows.
type slab struct {
	levels           []vec // eight, each with four levels of every row
	signs            []Mem // if AVX2 holds only the levels' sizes, where the levels themselves are
	scales, minimums []Op  // one of each for each part
}

func (k panelKernel) emit() {
	k.transposeFactors()
	ahead, g := arg("ahead"), counter(0) // g is four times the group's number
	cells, factors := arg("panel"), arg("panel")
	repeat(arg("groups"), func() {
		row := counter(0) // four times the first row's number
		repeat(counter(panelRows/k.lanes/k.slabs), func() {
			repeat(arg("lines"), func() {
				PREFETCHT1(at(ahead))
				advance(ahead, 64)
			})
			var held []slab
			for i := range k.slabs {
				skip := i * k.width()
				held = append(held, k.hold(at(cells).Idx(row, 1).Offset(skip), at(factors).Idx(row, 1).Offset(skip)))
			}
			k.pass(held, g, row)
			advance(row, k.slabs*k.width())
		})
		advance(g, 4)
		advance(cells, 2*cellBytes)
		advance(factors, k.parts()*quarterBytes)
	})
}

// transposeFactors turns the cells of scales and minimums so that each quarter has one of every row.
func (k panelKernel) transposeFactors() {
	cells, p := 4*k.parts(), arg("panel")
	if k.signed() {
		cells /= 2
	}
	repeat(counter(cells), func() {
		for offset := panelScales; offset < panelScales+quarterBytes; offset += k.width() {
			for j, v := range k.transpose(at(p).Offset(offset)) {
				VMOVUPS(v, at(p).Offset(offset+j*quarterBytes))
			}
		}
		advance(p, cellBytes)
	})
}

// hold loads a slab into registers, but for what AVX2 has no room.
func (k panelKernel) hold(cells, factors Mem) slab {
	s := slab{levels: append(k.transpose(cells), k.transpose(cells.Offset(cellBytes))...)}
	for part := range k.parts() {
		scale := k.whole().load(factors.Offset(panelScales + part*quarterBytes))
		s.scales = append(s.scales, scale)
		switch minimum := factors.Offset(k.panelMinimums() + part*quarterBytes); {
		case k.shifts(k.format):
			s.minimums = append(s.minimums, op3(VMULPS, k.splat(float(128)), scale))
		case k.isa == avx2 && k.split:
			s.minimums = append(s.minimums, minimum)
		case !k.signed():
			s.minimums = append(s.minimums, k.whole().load(minimum))
		}
	}
	if k.shifts(k.format) {
		shift := k.splat(pattern[uint8](128))
		for _, v := range s.levels {
			VXORPS(shift, v, v)
		}
	} else if k.signed() {
		for i, v := range s.levels {
			s.signs = append(s.signs, cells.Offset(i*quarterBytes))
			VMOVUPS(v, s.signs[i])
			VPABSB(v, v)
		}
	}
	return s
}

// pass takes every token past the slabs.
func (k panelKernel) pass(slabs []slab, g, row scalar) {
	scalesAt, sumsAt := k.xFactors()
	out, stride, values, factors := arg("out"), arg("stride"), arg("x"), arg("x")
	ADDQ(row, out)
	LEAQ(at(values).Idx(g, 8), values)
	LEAQ(at(factors).Idx(g, uint8(k.parts())), factors)
	products := func() []vec { return k.wideProducts(slabs, at(values)) }
	if k.isa == avx2 {
		ones := load(pattern[uint16](1))
		products = func() []vec { return []vec{k.narrowProducts(slabs[0], at(values), ones)} }
	}
	repeat(arg("tokens"), func() {
		sums := products()
		scale := k.splat(at(factors).Offset(scalesAt))
		for i, sum := range sums {
			VFMADD213PS(at(out).Offset(i*k.width()), scale, sum)
		}
		for part := range slabs[0].minimums {
			total := k.splat(at(factors).Offset(sumsAt + 4*part))
			for i, sum := range sums {
				VFNMADD231PS(slabs[i].minimums[part], total, sum)
			}
		}
		for i, sum := range sums {
			VMOVUPS(sum, at(out).Offset(i*k.width()))
		}
		ADDQ(stride, out)
		advance(values, xBytes)
		advance(factors, xBytes)
	})
}

// wideProducts returns each slab's levels times 32 activations, times its scales. The halves of
// the group are summed apart even if they share a scale, since that shortens the chains.
func (k panelKernel) wideProducts(slabs []slab, x Mem) []vec {
	halves := k.zeros(len(slabs), 2)
	for step := range 8 {
		four := k.splat(x.Offset(4 * step))
		for i, s := range slabs {
			VPDPBUSD(four, s.levels[step], halves[i][step/4])
		}
	}
	var sums []vec
	for i, s := range slabs {
		if k.split {
			sums = append(sums, addScaled(addScaled(nil, halves[i][0], s.scales[0]), halves[i][1], s.scales[1]))
		} else {
			sums = append(sums, addScaled(nil, op3(VPADDD, halves[i][0], halves[i][1]), s.scales[0]))
		}
	}
	return sums
}

// narrowProducts is wideProducts for AVX2, which multiplies bytes into 16 bits.
func (k panelKernel) narrowProducts(s slab, x Mem, ones vec) vec {
	var sum vec
	steps := 8 / k.parts()
	for part, scale := range s.scales {
		var wide, narrow vec
		for step := part * steps; step < (part+1)*steps; step++ {
			four := k.splat(x.Offset(4 * step))
			if k.signed() {
				VPSIGNB(s.signs[step], four, four)
			}
			narrow = accumulate(VPADDW, narrow, op3(VPMADDUBSW, four, s.levels[step]))
			if (step+1)%k.run == 0 {
				wide, narrow = accumulate(VPADDD, wide, op3(VPMADDWD, ones, narrow)), nil
			}
		}
		sum = addScaled(sum, wide, scale)
	}
	return sum
}

// accumulate adds v to a sum that may not have been started.
func accumulate(add func(...Op), sum, v vec) vec {
	if sum != nil {
		add(sum, v, v)
	}
	return v
}

// addScaled adds integers times scale to a sum that may not have been started.
func addScaled(sum, integers vec, scale Op) vec {
	VCVTDQ2PS(integers, integers)
	if sum == nil {
		return op3(VMULPS, scale, integers)
	}
	VFMADD231PS(scale, integers, sum)
	return sum
}
