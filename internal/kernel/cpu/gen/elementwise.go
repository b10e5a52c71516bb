package main

//nolint:revive // avo reads as assembly only with dot imports
import (
	"math"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
)

// elementwise emits the kernels that go through n floats one by one. They take little of the time,
// so AVX2 serves for both instruction sets.
func elementwise() {
	function("scaleFloats", "func(x *float32, n int, factor float32)", "multiplies x by factor.", func() {
		factor := avx2.splat(slot("factor"))
		over(func(a access, p []Mem) { a.store(op3(VMULPS, factor, a.load(p[0])), p[0]) }, "x")
	})
	function("timesFloats", "func(out, a, b *float32, n int, factor float32)", "sets out = a·factor·b.", func() {
		factor := avx2.splat(slot("factor"))
		over(func(a access, p []Mem) {
			a.store(op3(VMULPS, a.load(p[2]), op3(VMULPS, factor, a.load(p[1]))), p[0])
		}, "out", "a", "b")
	})
	function("addProductFloats", "func(out, a, b *float32, n int)", "adds a·b to out.", func() {
		over(func(a access, p []Mem) {
			sum := a.load(p[0])
			VFMADD231PS(a.load(p[1]), a.load(p[2]), sum)
			a.store(sum, p[0])
		}, "out", "a", "b")
	})
	function("gateFloats", "func(out, a, x *float32, n int, factor float32)", "sets out = a·σ(factor·x).", func() {
		factor := op3(VMULPS, float(-1), avx2.splat(slot("factor")))
		over(func(a access, p []Mem) {
			below := op3(VADDPS, float(1), exp(op3(VMULPS, factor, a.load(p[2]))))
			a.store(op3(VDIVPS, below, a.load(p[1])), p[0])
		}, "out", "a", "x")
	})
	reductions()
}

func reductions() {
	function("dotFloats", "func(a, b *float32, n int) float32", "returns a·b.", func() {
		sum := avx2.zero()
		over(func(a access, p []Mem) { VFMADD231PS(a.load(p[0]), a.load(p[1]), sum) }, "a", "b")
		Store(reduce(VADDPS, sum), ReturnIndex(0))
	})
	function("largestFloat", "func(x *float32, n int) float32", "returns the largest of x.", func() {
		most := avx2.splat(at(arg("x")))
		over(func(a access, p []Mem) {
			v := a.load(p[0])
			if a.mask != nil {
				VBLENDVPS(op2(VMOVUPS, a.mask), v, most, v)
			}
			VMAXPS(v, most, most)
		}, "x")
		Store(reduce(VMAXPS, most), ReturnIndex(0))
	})
	function("expFloats", "func(x *float32, n int, shift float32) float32", "sets x = exp(x−shift), and returns its sum.", func() {
		shift, sum := avx2.splat(slot("shift")), avx2.zero()
		over(func(a access, p []Mem) {
			v := a.trim(exp(op3(VSUBPS, shift, a.load(p[0]))))
			a.store(v, p[0])
			VADDPS(v, sum, sum)
		}, "x")
		Store(reduce(VADDPS, sum), ReturnIndex(0))
	})
}

// over emits step for each register's worth of the named arrays, whose length is parameter n.
func over(step func(a access, arrays []Mem), names ...string) {
	offset := counter(0)
	var arrays []Mem
	for _, name := range names {
		arrays = append(arrays, at(arg(name)).Idx(offset, 1))
	}
	avx2.sweep(arg("n"), func(a access) {
		step(a, arrays)
		advance(offset, avx2.width())
	})
}

// exp returns eˣ as 2ⁿ·eʳ, with a Taylor series for the small r. It keeps a NaN, and its limits
// are just wide enough for 2ⁿ to reach zero and infinity.
func exp(x vec) vec {
	const ln2High = 0x1.62ep-1 // short enough that n times it is exact
	r := op3(VMAXPS, op3(VMINPS, x, load(float(89))), load(float(-88)))
	n := op2(VCVTPS2DQ, op3(VMULPS, float(math.Log2E), r))
	whole := op2(VCVTDQ2PS, n)
	VFNMADD231PS(float(ln2High), whole, r)
	VFNMADD231PS(float(math.Ln2-ln2High), whole, r)
	series := load(float(1.0 / 5040))
	for _, factorial := range []float32{720, 120, 24, 6, 2, 1, 1} {
		VFMADD213PS(float(1/factorial), r, series)
	}
	return op3(VMULPS, op3(VPSLLD, U8(23), op3(VPADDD, pattern[int32](127), n)), series)
}
