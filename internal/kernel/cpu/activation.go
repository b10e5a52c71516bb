package cpu

import (
	"math"

	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/internal/kernel/arithmetic"
)

func (l launch) activate(op *kernel.Activate) {
	ranges(l, op, op.N, 2, func(l launch, op *kernel.Activate, lo, hi, _ int) {
		gate, up, out := l.floats(op.Gate, op.N), l.floats(op.Up, op.N), l.floats(op.Out, op.N)
		l.apply(op.Activation, out[lo:hi], gate[lo:hi], part(up, lo, hi))
	})
}

// apply sets out to the activation of gate and the optional up, with the bits of package arithmetic.
func (b *backend) apply(a kernel.Activation, out, gate, up []float32) {
	switch a.Function {
	case kernel.SiLU:
		b.gate(out, gate, gate, 1)
	case kernel.GELU:
		for i, g := range gate {
			out[i] = g * normalCDF(g)
		}
	case kernel.GELUTanh:
		for i, g := range gate {
			out[i] = g + float32(arithmetic.GELUCubic*g*g*g) // not fused
		}
		b.gate(out, gate, out, arithmetic.GELUSlope)
	case kernel.ReLU:
		for i, g := range gate {
			out[i] = arithmetic.Activate(a, g, 1)
		}
	case kernel.Sigmoid:
		for i := range out {
			out[i] = 1
		}
		b.gate(out, out, gate, 1)
	case kernel.ClampedSwiGLU:
		for i, g := range gate {
			out[i] = min(g, a.Limit)
		}
		b.gate(out, out, out, a.Alpha)
		for i := range out {
			out[i] *= clamp(upValue(up, i), a.Limit) + 1
		}
		return
	case kernel.ClampedSiLU:
		for i, g := range gate {
			out[i] = min(g, a.Limit)
		}
		b.gate(out, out, out, 1)
		for i := range out {
			out[i] *= clamp(upValue(up, i), a.Limit)
		}
		return
	}
	if up != nil {
		b.times(out, out, up, 1)
	}
}

func upValue(up []float32, i int) float32 {
	if up == nil {
		return 1
	}
	return up[i]
}

func normalCDF(x float32) float32 { return float32(math.Erfc(-float64(x)/math.Sqrt2) / 2) }

func (l launch) activateBack(op *kernel.ActivateBack) {
	ranges(l, op, op.N, expCost, func(l launch, op *kernel.ActivateBack, lo, hi, _ int) {
		gate, up, grad := l.floats(op.Gate, op.N), l.floats(op.Up, op.N), l.floats(op.Grad, op.N)
		gateGrad, upGrad := l.floats(op.GateGrad, op.N), l.floats(op.UpGrad, op.N)
		for i := lo; i < hi; i++ {
			g, gSlope := gateFactor(op.Activation, gate[i])
			u, uSlope := upFactor(op.Activation, upValue(up, i))
			gateGrad[i] = grad[i] * gSlope * u
			if upGrad != nil {
				upGrad[i] = grad[i] * g * uSlope
			}
		}
	})
}

// gateFactor returns the factor of an activation that depends on the gate, and its derivative.
func gateFactor(a kernel.Activation, g float32) (value, slope float32) {
	switch a.Function {
	case kernel.GELU:
		cdf := normalCDF(g)
		return g * cdf, cdf + g*exp(-g*g/2)/(math.Sqrt2*math.SqrtPi)
	case kernel.GELUTanh:
		const s, c = arithmetic.GELUSlope, arithmetic.GELUCubic
		return swish(g, s*(g+c*g*g*g), s*(1+3*c*g*g))
	case kernel.ReLU:
		if g > 0 {
			return g, 1
		}
		return max(g, 0), max(g, 0) // zero, unless g is NaN
	case kernel.Sigmoid:
		s := sigmoid(g)
		return s, s * (1 - s)
	case kernel.ClampedSwiGLU:
		if g > a.Limit {
			return a.Limit * sigmoid(a.Alpha*a.Limit), 0
		}
		return swish(g, a.Alpha*g, a.Alpha)
	case kernel.ClampedSiLU:
		if g > a.Limit {
			return a.Limit * sigmoid(a.Limit), 0
		}
	}
	return swish(g, g, 1)
}

// swish returns g·σ(z) and its derivative, given that of z.
func swish(g, z, zSlope float32) (value, slope float32) {
	s := sigmoid(z)
	return g * s, s + g*s*(1-s)*zSlope
}

// upFactor returns the factor of an activation that depends on the up value, and its derivative.
func upFactor(a kernel.Activation, u float32) (value, slope float32) {
	switch {
	case a.Function == kernel.ClampedSiLU && (u < -a.Limit || u > a.Limit):
		return clamp(u, a.Limit), 0
	case a.Function != kernel.ClampedSwiGLU:
		return u, 1
	case u < -a.Limit || u > a.Limit:
		return clamp(u, a.Limit) + 1, 0
	}
	return u + 1, 1
}
