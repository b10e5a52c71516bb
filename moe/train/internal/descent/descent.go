// Package descent is the arithmetic of optimisers: one pass over weights, their gradient and state.
//
// On amd64 it is assembly. That fuses no operations and rounds as the plain Go twins do, so the two
// give the same bits. All slices of a call have the same length.
package descent

import "math"

// Add adds x to sum.
func Add(sum, x []float32) { SGD(sum, x, 1, -1) }

// SGD sets w = keep·w − rate·g.
func SGD(w, g []float32, keep, rate float32) {
	n := vectorSGD(w, g, keep, rate)
	plainSGD(w[n:], g[n:], keep, rate)
}

// The conversions here keep compilers from fusing a product with a sum.

func plainSGD(w, g []float32, keep, rate float32) {
	for i := range w {
		w[i] = float32(keep*w[i]) - float32(rate*g[i])
	}
}

// Adam holds the constants of one step of AdamW. The assembly knows its layout.
type Adam struct {
	Beta1, Rest1 float32 // β₁ and 1−β₁
	Beta2, Rest2 float32
	Unbias       float32 // 1/√(1−β₂ᵗ)
	Epsilon      float32
	Keep         float32 // what weight decay leaves of a weight
	Rate         float32 // the learning rate over 1−β₁ᵗ
}

// Step moves the moments m and v towards g and its square, and then updates w.
func (a *Adam) Step(w, g, m, v []float32) {
	n := vectorAdam(a, w, g, m, v)
	plainAdam(a, w[n:], g[n:], m[n:], v[n:])
}

func plainAdam(a *Adam, w, g, m, v []float32) {
	for i := range w {
		m[i] = float32(a.Beta1*m[i]) + float32(a.Rest1*g[i])
		v[i] = float32(a.Beta2*v[i]) + float32(a.Rest2*float32(g[i]*g[i]))
		spread := float32(a.Unbias*float32(math.Sqrt(float64(v[i])))) + a.Epsilon
		w[i] = float32(a.Keep*w[i]) - float32(a.Rate*float32(m[i]/spread))
	}
}
