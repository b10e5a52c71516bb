package arithmetic

import "math"

// fma returns a·b + c, rounded once.
//
// In float64 the product is exact but the sum may not be, and rounding that again goes wrong if the
// first rounding made a tie. So an inexact sum moves to whichever of its two float64 neighbours is
// odd, which is never a tie.
func fma(a, b, c float32) float32 {
	product, addend := float64(a)*float64(b), float64(c)
	sum := product + addend
	bits := math.Float64bits(sum)
	if bits&(1<<28-1) != 0 { // a tie has 25 significant bits at most
		return float32(sum)
	}
	part := sum - product
	lost := (product - (sum - part)) + (addend - part) // exact, or NaN if the sum is not finite
	if !(math.Abs(lost) > 0) {
		return float32(sum)
	}
	bits -= (bits ^ math.Float64bits(lost)) >> 63 // the neighbour nearer zero
	return float32(math.Float64frombits(bits | 1))
}

// nearest returns the integer nearest to x, with ties to even.
func nearest(x float32) float32 { return float32(math.RoundToEven(float64(x))) }
