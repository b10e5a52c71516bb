package main

//nolint:revive // avo reads as assembly only with dot imports
import (
	"fmt"
	"sync"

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
//
// The sums wait in memory from span to span: for each of the eight groups, each token's for each row.
const (
	panelRows    = 32
	cellBytes    = 16 * panelRows
	quarterBytes = cellBytes / 4
	panelScales  = 16 * cellBytes
	sumsBytes    = 4 * panelRows // for one group and token
)

func (f format) panelMinimums() int { return panelScales + 2*f.parts()*cellBytes }

// unpack emits the kernel that fills a panel.
func (f format) unpack() string {
	signature := "func(panel, w *byte, stride, rows, groups int, " + tableParameters + ")"
	return f.reader("unpack"+f.name, signature, "fills the panel from the first span of rows of w.", func(s span) {
		s, row := s.cut(arg("groups")), counter(0)
		repeat(arg("rows"), func() {
			place := rowPlace(row)
			for h, part := range s.inRow(row).allScales() {
				storeApart(part.scales, place.Offset(panelScales+2*h*cellBytes), cellBytes)
				if f.minimums {
					storeApart(part.minimums, place.Offset(f.panelMinimums()+2*h*cellBytes), cellBytes)
				}
			}
			s.eachLevels(func(g, h int, v vec) { storeApart(v, place.Offset((2*g+h)*cellBytes), 8*cellBytes) })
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
	k := panelKernel{isa: s, format: f, run: min(f.headroom(), 8/f.parts())}
	name := fmt.Sprint("panel", 32/f.parts())
	switch {
	case f.signed():
		name += "Signed"
	case f.minimums:
		name += "Minimum"
	default:
		name += fmt.Sprint("Zero", f.zero)
	}
	if s == avx2 {
		name += fmt.Sprint("Run", k.run)
	}
	return function(name+s.name, panelSignature, panelDoc, k.emit)
}

const (
	panelSignature = "func(sums *float32, x *int8, tokens int, panel *byte, groups int, ahead uintptr, lines int)"
	panelDoc       = "adds the products of one span of the tokens with the panel to the sums.\n" +
		"// For each group and each pass over the tokens, it prefetches more lines from ahead."
)

type panelKernel struct {
	isa
	format
	run int // how many of AVX2's 16-bit results are added before they are widened
}

// A slab is one group of a register's worth of rows.
type slab struct {
	levels   []vec     // eight, each with four levels of every row
	signs    []Mem     // if AVX2 holds only the levels' sizes, where the levels themselves are
	weighers []weigher // one for each part
}

func (k panelKernel) emit() {
	k.transposeFactors()
	ahead, g := arg("ahead"), counter(0) // g is four times the group's number
	cells, factors, sums := arg("panel"), arg("panel"), arg("sums")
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
			k.pass(held, g, at(sums).Idx(row, 1))
			advance(row, k.slabs*k.width())
		})
		advance(g, 4)
		advance(cells, 2*cellBytes)
		advance(factors, quarterBytes)
		ADDQ(groupSumsBytes(), sums)
	})
}

// groupSumsBytes returns the size of one group's sums, for parameter tokens.
func groupSumsBytes() scalar {
	bytes := arg("tokens")
	IMUL3Q(U32(sumsBytes), bytes, bytes)
	return bytes
}

// transposeFactors turns the cells of scales and minimums so that each quarter has one of every row.
func (k panelKernel) transposeFactors() {
	cells, p := 4*k.parts(), arg("panel")
	if !k.minimums {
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
	var zero Op
	if level := k.zeroPoint(k.format); level != 0 {
		if zero = float(float32(level)); k.isa == avx512 {
			zero = k.splat(float(float32(level)))
		}
	}
	for h := range k.parts() {
		w := weigher{zero: zero, scale: k.whole().load(factors.Offset(panelScales + 2*h*cellBytes))}
		if minimum := factors.Offset(k.panelMinimums() + 2*h*cellBytes); k.minimums {
			if w.minimum = minimum; k.isa == avx512 || !k.split {
				w.minimum = k.whole().load(minimum)
			}
		}
		s.weighers = append(s.weighers, w)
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

// pass takes every token past the slabs, whose sums for the first token are at first.
func (k panelKernel) pass(slabs []slab, g scalar, first Mem) {
	sums, values, factors := GP64(), xValues(slot("x"), g), arg("x")
	LEAQ(first, sums)
	ADDQ(g, factors)
	products := func(part int) []vec { return k.wideProducts(slabs, part, at(values)) }
	if k.isa == avx2 {
		ones := load(pattern[uint16](1))
		products = func(part int) []vec { return []vec{k.narrowProducts(slabs[0], part, at(values), ones)} }
	}
	repeat(arg("tokens"), func() {
		terms := make([]vec, len(slabs))
		for part := range k.parts() {
			inputs := sync.OnceValue(func() vec { return k.splat(at(factors).Offset(k.xSums(part))) })
			for i, v := range products(part) {
				terms[i] = accumulate(VADDPS, terms[i], slabs[i].weighers[part].term(v, inputs))
			}
		}
		scale := k.splat(at(factors).Offset(xScales))
		for i, term := range terms {
			VFMADD213PS(at(sums).Offset(i*k.width()), scale, term)
			VMOVUPS(term, at(sums).Offset(i*k.width()))
		}
		advance(sums, sumsBytes)
		advance(values, xBytes)
		advance(factors, xBytes)
	})
}

// eachFour calls f for each four activations of one part of the group at x, in every lane.
func (k panelKernel) eachFour(part int, x Mem, f func(step int, four vec)) {
	steps := 8 / k.parts()
	for step := part * steps; step < (part+1)*steps; step++ {
		f(step, k.splat(x.Offset(step/4*32+step%4*4)))
	}
}

// wideProducts returns each slab's sums of levels times activations. The halves of the group are
// summed apart even if they share a scale, since that shortens the chains.
func (k panelKernel) wideProducts(slabs []slab, part int, x Mem) []vec {
	halves := k.zeros(2/k.parts(), len(slabs))
	k.eachFour(part, x, func(step int, four vec) {
		for i, s := range slabs {
			VPDPBUSD(four, s.levels[step], halves[step/4-part][i])
		}
	})
	if !k.split {
		for i, second := range halves[1] {
			VPADDD(second, halves[0][i], halves[0][i])
		}
	}
	return halves[0]
}

// narrowProducts is wideProducts for AVX2, which multiplies bytes into 16 bits.
func (k panelKernel) narrowProducts(s slab, part int, x Mem, ones vec) vec {
	var wide, narrow vec
	k.eachFour(part, x, func(step int, four vec) {
		if k.signed() {
			VPSIGNB(s.signs[step], four, four)
		}
		narrow = accumulate(VPADDW, narrow, op3(VPMADDUBSW, four, s.levels[step]))
		if (step+1)%k.run == 0 {
			wide, narrow = accumulate(VPADDD, wide, op3(VPMADDWD, ones, narrow)), nil
		}
	})
	return wide
}

// totals emits the kernel that ends a panel's products.
func totals() {
	signature := "func(out *float32, stride int, sums *float32, tokens int)"
	function("totalSums", signature, "adds up the eight sums of each token and row of a panel.", func() {
		out, sums := arg("out"), newCursor(slot("sums"), groupSumsBytes(), 8)
		repeat(arg("tokens"), func() {
			for offset := 0; offset < sumsBytes; offset += avx2.width() {
				two := func(g int) vec { return op3(VADDPS, sums.row(g+4).Offset(offset), load(sums.row(g).Offset(offset))) }
				VMOVUPS(op3(VADDPS, op3(VADDPS, two(0), two(2)), op3(VADDPS, two(1), two(3))), at(out).Offset(offset))
			}
			sums.move(U32(sumsBytes))
			ADDQ(slot("stride"), out)
		})
	})
}
