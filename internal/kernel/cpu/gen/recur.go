package main

//nolint:revive // avo reads as assembly only with dot imports
import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
)

// recur emits the kernel that takes a delta net's state through one token, in a single pass.
func (s isa) recur() string {
	signature := "func(state *float32, stride, rows, n int, keep float32, key, query, next, delta, out, recalled *float32)"
	doc := "sets state = keep·state + key·deltaᵀ, and then out = stateᵀ·query and recalled = stateᵀ·next."
	return function("recur"+s.name, signature, doc, func() {
		offset, n, width := counter(0), arg("n"), s.lanes/4
		while(n, width*s.lanes, func() { recurStrip(s.whole(), width, offset) })
		s.sweep(n, func(a access) { recurStrip(a, 1, offset) })
	})
}

// recurStrip does the few registers' worth of columns at offset, and moves offset past them.
func recurStrip(a access, width int, offset scalar) {
	columns := func(name string) Mem {
		p := arg(name)
		ADDQ(offset, p)
		return at(p)
	}
	keep, sums, state, delta := a.splat(slot("keep")), a.zeros(2, width), columns("state"), columns("delta")
	var deltas []vec
	for j := range width {
		deltas = append(deltas, a.load(delta.Offset(j*a.width())))
	}
	row, keys, queries, nexts := counter(0), arg("key"), arg("query"), arg("next")
	repeat(arg("rows"), func() {
		factor := func(p scalar) vec { return a.splat(at(p).Idx(row, 4)) }
		key, query, next := factor(keys), factor(queries), factor(nexts)
		for j, delta := range deltas {
			v := op3(VMULPS, keep, a.load(state.Offset(j*a.width())))
			VFMADD231PS(key, delta, v)
			a.store(v, state.Offset(j*a.width()))
			VFMADD231PS(query, v, sums[0][j])
			VFMADD231PS(next, v, sums[1][j])
		}
		ADDQ(slot("stride"), state.Base)
		INCQ(row)
	})
	for i, name := range []string{"out", "recalled"} {
		p := columns(name)
		for j, sum := range sums[i] {
			a.store(sum, p.Offset(j*a.width()))
		}
	}
	advance(offset, width*a.width())
}
