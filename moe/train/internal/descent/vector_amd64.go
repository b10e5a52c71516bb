package descent

import "golang.org/x/sys/cpu"

const lanes = 8

// whole returns how many of n values the assembly takes.
func whole(n int) int {
	if !cpu.X86.HasAVX {
		return 0
	}
	return n - n%lanes
}

// The vector functions do the first of their values, and return how many.

func vectorSGD(w, g []float32, keep, rate float32) int {
	n := whole(len(w))
	if n > 0 {
		_ = g[n-1]
		sgdAVX(&w[0], &g[0], n, keep, rate)
	}
	return n
}

func vectorAdam(a *Adam[float32], w, g, m, v []float32) int {
	n := whole(len(w))
	if n > 0 {
		_, _, _ = g[n-1], m[n-1], v[n-1]
		adamAVX((*adam32)(a), &w[0], &g[0], &m[0], &v[0], n)
	}
	return n
}

func vectorSquares(sums *partialSums, x []float32) int {
	n := whole(len(x) - len(x)%len(sums))
	if n > 0 {
		squaresAVX(sums, &x[0], n)
	}
	return n
}

// adam32 gives the assembly the offsets of the fields, which a generic type does not.
type adam32 Adam[float32]

//go:noescape
func sgdAVX(w, grad *float32, n int, keep, rate float32)

//go:noescape
func adamAVX(a *adam32, w, grad, m, v *float32, n int)

//go:noescape
func squaresAVX(sums *partialSums, x *float32, n int)
