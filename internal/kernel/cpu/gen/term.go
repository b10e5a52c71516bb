package main

//nolint:revive // avo reads as assembly only with dot imports
import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
)

// shifts reports whether the format's levels have 128 added, since VNNI takes them unsigned. AVX2
// would overflow if they did, so it moves their signs to the activations instead.
func (s isa) shifts(f format) bool { return s == avx512 && f.signed() }

// zeroPoint returns the level that stands for zero, as the instruction set multiplies it.
func (s isa) zeroPoint(f format) int {
	if s.shifts(f) {
		return 128
	}
	return f.zero
}

// A weigher makes the terms that package arithmetic defines. Of zero and minimum, it has at most one.
type weigher struct{ zero, scale, minimum Op }

// term turns the integer sums of levels times activations into terms, in place. If it needs the
// sums of those activations, it calls inputs.
func (w weigher) term(products vec, inputs func() vec) vec {
	VCVTDQ2PS(products, products)
	if w.zero != nil {
		VFNMADD231PS(w.zero, inputs(), products) // exact, as all are below 2²⁴
	}
	VMULPS(w.scale, products, products)
	if w.minimum != nil {
		VFNMADD231PS(w.minimum, inputs(), products)
	}
	return products
}

// accumulate adds v to a sum that may not have been started.
func accumulate(add func(...Op), sum, v vec) vec {
	if sum != nil {
		add(sum, v, v)
	}
	return v
}
