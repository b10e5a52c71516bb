package arithmetic

import (
	"math"

	"github.com/sluice/sluice/internal/kernel"
)

// The tanh approximation of GELU is g·σ(GELUSlope·(g + GELUCubic·g³)).
const (
	GELUSlope = 2 * math.Sqrt2 / math.SqrtPi
	GELUCubic = 0.044715
)

// Activate returns the activation of a gate g and an up value u, which is 1 if there is none. It
// panics for [kernel.GELU], which has no definition here: each backend uses its own erf.
func Activate(a kernel.Activation, g, u float32) float32 {
	switch a.Function {
	case kernel.SiLU:
		return TimesSigmoid(g, g) * u
	case kernel.GELUTanh:
		return TimesSigmoid(g, GELUSlope*(g+float32(GELUCubic*g*g*g))) * u
	case kernel.ReLU:
		if g < 0 { // unlike max, this keeps −0
			g = 0
		}
		return g * u
	case kernel.ClampedSwiGLU:
		g, u = min(g, a.Limit), min(max(u, -a.Limit), a.Limit)
		return TimesSigmoid(g, a.Alpha*g) * (u + 1)
	case kernel.ClampedSiLU:
		g, u = min(g, a.Limit), min(max(u, -a.Limit), a.Limit)
		return TimesSigmoid(g, g) * u
	case kernel.Sigmoid:
		return TimesSigmoid(1, g) * u
	}
	panic("this activation has no one definition")
}

// TimesSigmoid returns a·σ(x), as a/(1 + e⁻ˣ).
func TimesSigmoid(a, x float32) float32 { return a / (1 + exp(-x)) }

// exp returns eˣ as 2ⁿ·eʳ, with a Taylor series for the small r. Its limits are just wide enough for
// 2ⁿ to reach zero and infinity.
func exp(x float32) float32 {
	const ln2High = 0x1.62ep-1 // short enough that n times it is exact
	x = min(max(x, -88), 89)
	n := nearest(x * math.Log2E)
	r := fma(-n, math.Ln2-ln2High, fma(-n, ln2High, x))
	series := float32(1.0 / 5040)
	for _, coefficient := range [...]float32{1.0 / 720, 1.0 / 120, 1.0 / 24, 1.0 / 6, 1.0 / 2, 1, 1} {
		series = fma(series, r, coefficient)
	}
	return float32(math.Float32frombits(uint32(int32(n)+127)<<23) * series)
}
