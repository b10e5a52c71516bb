package main

//nolint:revive // avo reads as assembly only with dot imports
import (
	"slices"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
)

// The streams for VBMI keep a row in each half of a 512-bit register. They take the levels in whatever
// order is cheapest, a plane of 32 at a time, and a second kernel puts the activations in that order
// once for all rows. The order is chosen so that the four products in a lane are of one group, and
// few lanes or none have to be added up.

const arrangeSignature = "func(dst, x *int8, xStride, spans int)"

// planes multiplies one span of a pair of rows.
type planes struct {
	rowPair
	x        scalar
	weights  []int // those whose activations have been asked for, in that order
	sums     []laneSums
	scalings []scaling // for each part; if left nil, they are worked out a row at a time
}

// laneSums are integers that add up to the products of a span's groups.
type laneSums struct {
	vec
	owners [8]int // the group g of each lane of a row, or if the format is split, 8h+g for its half h
}

// planeStream emits a kernel like that of isa.stream, and the one that arranges its activations.
func (f format) planeStream() (stream, arrange string) {
	var weights []int
	stream = function("stream"+f.name+vbmi, streamSignature, streamDoc+"\n// It wants x as its arrange leaves it, and ignores xStride.", func() {
		hoist(upperRegisters(), func(held func(Mem) Op) {
			out, apart := arg("out"), arg("apart")
			rows := span{format: f, start: arg("w"), held: load}.andApart(apart)
			repeat(arg("rows"), func() {
				var sums vec
				sums, weights = planeSums(inNextRows(rows, apart), held)
				storeTotals(sums, at(out), at(out).Idx(apart, 4))
				advance(out, 4)
			})
		})
	})
	return stream, arranger("arrange"+f.name+vbmi, weights)
}

// planeSums returns the eight sums of each row, and the order in which it takes a span's weights. It moves past the rows.
func planeSums(rows [2]span, held func(Mem) Op) (sums vec, weights []int) {
	f, sums, x, groups := rows[0].format, avx512.zero(), arg("x"), arg("groups")
	terms := func(rows [2]span) vec {
		readAhead(rows[0].start, f.bytes)
		readAhead(rows[1].start, f.bytes)
		k := planes{rowPair: rowPair{f, rows, held, map[window][]vec{}, map[order]vec{}}, x: x}
		f.planes(&k)
		weights = k.weights
		return k.terms()
	}
	while(groups, 8, func() {
		VFMADD231PS(terms(rows), forBoth(at(x).Offset(xScales)), sums)
		rows[0].next()
		rows[1].next()
		advance(x, xBytes)
	})
	if f.small() {
		ifAny(groups, func() {
			last := [2]span{rows[0].cut(groups), rows[1].cut(groups)}
			VFMADD231PS(terms(last), forBoth(at(x).Offset(xScales)), firstOfBoth(groups), sums)
			bytes := last[0].bytesLeft()
			ADDQ(bytes, rows[0].start)
			ADDQ(bytes, rows[1].start)
		})
	}
	return sums, weights
}

// firstOfBoth returns the mask of each row's first n lanes.
func firstOfBoth(n scalar) Op {
	k := avx512.first(n).mask
	KUNPCKBW(k, k, k)
	return k
}

// storeTotals joins each row's eight sums by the tree that package arithmetic defines.
func storeTotals(sums vec, first, second Mem) {
	swapped, high := ZMM(), XMM()
	VSHUFF32X4(U8(0b10_11_00_01), sums, sums, swapped)
	VADDPS(swapped, sums, sums)
	VADDPS(op3(VPSHUFD, U8(0b01_00_11_10), sums), sums, sums)
	VADDPS(op3(VPSHUFD, U8(0b10_11_00_01), sums), sums, sums)
	VMOVSS(sums.AsX(), first)
	VEXTRACTF32X4(U8(2), sums, high)
	VMOVSS(high, second)
}

// activations returns those that go with the weights, for both rows.
func (k *planes) activations(weights order) vec {
	x := forBoth(at(k.x).Offset(len(k.weights)))
	k.weights = append(k.weights, weights[:]...)
	return x
}

// sumsFor returns the register in which the products of these weights are added up.
func (k *planes) sumsFor(weights order) vec {
	var owners [8]int
	for lane := range owners {
		w := weights[4*lane]
		owners[lane] = w/32 + w/16%k.parts()*8
	}
	i := slices.IndexFunc(k.sums, func(s laneSums) bool { return s.owners == owners })
	if i < 0 {
		i, k.sums = len(k.sums), append(k.sums, laneSums{avx512.zero(), owners})
	}
	return k.sums[i].vec
}

// add takes in the levels of the given weights.
func (k *planes) add(weights order, levels vec) {
	VPDPBUSD(k.activations(weights), levels, k.sumsFor(weights))
}

// merged adds each even lane of a and b to the next, which must have the same owner.
func merged(a, b laneSums) (m laneSums) {
	for lane := range m.owners {
		m.owners[lane] = []laneSums{a, b}[lane/2%2].owners[lane/4*4+lane%2*2]
	}
	even, odd := ZMM(), ZMM()
	VSHUFPS(U8(0b10_00_10_00), b.vec, a.vec, even)
	VSHUFPS(U8(0b11_01_11_01), b.vec, a.vec, odd)
	m.vec = op3(VPADDD, even, odd)
	return m
}

// products returns each group's integer sum in its own lane, for each part of the scales.
func (k *planes) products() (parts []vec) {
	sums := k.sums
	slices.SortStableFunc(sums, func(a, b laneSums) int { return a.owners[0] - b.owners[0] })
	for len(sums) > k.parts() {
		sums = append(sums[2:], merged(sums[0], sums[1]))
	}
	for h, s := range sums {
		if !slices.IsSorted(s.owners[:]) {
			source := func(i int) int { return i/32*8 + slices.Index(s.owners[:], 8*h+i/4%8) }
			VPERMD(s.vec, k.inRegister(bytes64(source)), s.vec)
		}
		parts = append(parts, s.vec)
	}
	return parts
}

func (k *planes) scaling(h int) (both scaling) {
	if k.scalings != nil {
		return k.scalings[h]
	}
	first, second := k.rows[0].scales(k.rows[0], h), k.rows[1].scales(k.rows[1], h)
	both.scales = joined(first.scales, second.scales)
	if k.minimums {
		both.minimums = joined(first.minimums, second.minimums)
	}
	return both
}

// terms returns the term of each group.
func (k *planes) terms() (terms vec) {
	for h, products := range k.products() {
		scaling := k.scaling(h)
		weigh := weigher{scale: scaling.scales, minimum: scaling.minimums}
		if zero := avx512.zeroPoint(k.format); zero != 0 {
			weigh.zero = k.everyFloat(float32(zero))
		}
		inputs := func() vec { return forBoth(at(k.x).Offset(k.xSums(h))) }
		terms = accumulate(VADDPS, terms, weigh.term(products, inputs))
	}
	return terms
}

// arranger emits the kernel that copies spans of activations, with their values in the order of the weights.
func arranger(name string, weights []int) string {
	return function(name, arrangeSignature, "copies spans of x to dst, as its stream wants them.", func() {
		dst, x := arg("dst"), arg("x")
		repeat(arg("spans"), func() {
			for first := 0; first < xScales; first += 64 {
				places := copied(bytes64(func(i int) int {
					g, h := weights[first+i]/32, weights[first+i]/16%2
					return g%4*64 + h*32 + g/4*16 + weights[first+i]%16
				}))
				VMOVDQU64(lookUp256(at(x), places, topBits(places)), at(dst).Offset(first))
			}
			for rest := xScales; rest < xBytes; rest += 64 {
				VMOVDQU64(copied(at(x).Offset(rest)), at(dst).Offset(rest))
			}
			ADDQ(slot("xStride"), x)
			advance(dst, xBytes)
		})
	})
}

// topBits returns the masks of the bytes that are below 128, and of the others.
func topBits(bytes vec) [2]Op {
	low, high := K(), K()
	VPMOVB2M(bytes, high)
	KNOTQ(high, low)
	return [2]Op{low, high}
}

// lookUp256 returns the table's byte for each of the numbers, given their topBits.
func lookUp256(table Mem, numbers vec, halves [2]Op) vec {
	v := copied(numbers)
	for i, half := range halves { // the other bytes keep their numbers
		VPERMI2B(table.Offset(128*i+64), copied(table.Offset(128*i)), half, v)
	}
	return v
}
