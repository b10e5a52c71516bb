package train

import (
	"fmt"
	"math"
)

// bounds are at least the size of every weight of a parameter, and of every moment.
//
// They spare a step from reading its experts twice. Each step raises them by the most that it could
// change anything, and while they stay far from overflow, it must be finite. Otherwise the step is
// tried on a copy, which decides exactly and measures them afresh.
type bounds struct{ weights, moments float64 }

var unmeasured = bounds{math.Inf(1), math.Inf(1)}

// safeSize leaves float32 a wide margin.
const safeSize = 1e36

func (b *bounds) include(weights, moments float64) {
	b.weights, b.moments = max(b.weights, weights), max(b.moments, moments)
}

// after returns the bounds that hold after a step in which no value of the gradient is larger than
// grad, and whether they show that nothing in it overflows. A NaN shows nothing.
func (b bounds) after(r rule, step int64, grad float64) (bounds, bool) {
	const rounding = 1 + 1e-6
	moments := rounding * (b.moments + grad + grad*grad)
	direction, rate, keep := moments, r.rate(step), math.Abs(r.keep())
	if r.Name == adamW {
		direction /= float64(float32(r.Epsilon))
	}
	weights := rounding * (keep*b.weights + rate*direction)
	return bounds{weights, moments}, max(weights, moments, direction, rate, keep) < safeSize
}

// A bounded is one part of an expert, as a parameter whose bounds last from step to step.
type bounded struct {
	tiled[float32]
	part   *part
	expert int
	rule   rule
	step   int64
}

func (p *part) due(expert int, r rule, step int64) parameter {
	return &bounded{part: p, expert: expert, rule: r, step: step, tiled: tiled[float32]{
		name:   func() string { return fmt.Sprintf("expert %d of %s", expert, p.weights.Name) },
		slabs:  p.slabs(),
		visit:  func(slab int, f update[float32]) { p.visit(expert, slab, f) },
		update: newUpdate[float32](r, step),
	}}
}

func (p *bounded) check(scale float64) error {
	if after, safe := p.part.bounds[p.expert].after(p.rule, p.step, scale*p.part.gradientBound(p.expert)); safe {
		p.after = after
		return nil
	}
	return p.tiled.check(scale)
}

func (p *bounded) apply(scale float64) error {
	p.part.bounds[p.expert] = p.after
	return p.tiled.apply(scale)
}
