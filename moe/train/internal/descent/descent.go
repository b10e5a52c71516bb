// Package descent is the arithmetic of optimisers: one pass over weights, their gradient and state.
//
// On amd64 it is assembly for float32. That fuses no operations and rounds as the plain Go twins do,
// so the two give the same bits. All slices of a call have the same length.
package descent

import "math"

// Float is a type of weight.
type Float interface{ float32 | float64 }

// Add adds x to sum.
func Add(sum, x []float32) { SGD(sum, x, 1, -1) }

// Scale multiplies finite values by a factor.
func Scale[T Float](x []T, factor T) { SGD(x, x, factor, 0) }

// SGD sets w = keep·w − rate·g.
func SGD[T Float](w, g []T, keep, rate T) {
	n := 0
	if w32, ok := any(w).([]float32); ok {
		n = vectorSGD(w32, any(g).([]float32), float32(keep), float32(rate))
	}
	plainSGD(w[n:], g[n:], keep, rate)
}

//nolint:unconvert // the conversions keep compilers from fusing a product with a sum
func plainSGD[T Float](w, g []T, keep, rate T) {
	for i := range w {
		w[i] = T(keep*w[i]) - T(rate*g[i])
	}
}

// Adam holds the constants of one step of AdamW. The assembly knows its layout.
type Adam[T Float] struct {
	Beta1, Rest1 T // β₁ and 1−β₁
	Beta2, Rest2 T
	Unbias       T // 1/√(1−β₂ᵗ)
	Epsilon      T
	Keep         T // what weight decay leaves of a weight
	Rate         T // the learning rate over 1−β₁ᵗ
}

// Step moves the moments m and v towards g and its square, and then updates w.
func (a *Adam[T]) Step(w, g, m, v []T) {
	n := 0
	if a32, ok := any(a).(*Adam[float32]); ok {
		n = vectorAdam(a32, any(w).([]float32), any(g).([]float32), any(m).([]float32), any(v).([]float32))
	}
	plainAdam(a, w[n:], g[n:], m[n:], v[n:])
}

//nolint:unconvert // as for plainSGD
func plainAdam[T Float](a *Adam[T], w, g, m, v []T) {
	for i := range w {
		m[i] = T(a.Beta1*m[i]) + T(a.Rest1*g[i])
		v[i] = T(a.Beta2*v[i]) + T(a.Rest2*T(g[i]*g[i]))
		spread := T(a.Unbias*T(math.Sqrt(float64(v[i])))) + a.Epsilon
		w[i] = T(a.Keep*w[i]) - T(a.Rate*T(m[i]/spread))
	}
}

// partialSums are the sums of every 16th square, which do not wait for one another.
type partialSums [16]float64

// SumSquares returns the square of x's norm. For float32 it is finite if and only if all of x is.
func SumSquares[T Float](x []T) (total float64) {
	var sums partialSums
	n := 0
	if x32, ok := any(x).([]float32); ok {
		n = vectorSquares(&sums, x32)
	}
	plainSquares(&sums, x[n:])
	for _, sum := range sums {
		total += sum
	}
	return total
}

func plainSquares[T Float](sums *partialSums, x []T) {
	for i, v := range x {
		sums[i%len(sums)] += float64(float64(v) * float64(v))
	}
}
