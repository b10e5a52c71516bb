package train

import (
	"cmp"
	"math"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/moe/train/internal/descent"
)

// An Optimizer is an [SGD] or an [AdamW].
//
// Both are lazy: for an expert that saw no tokens, a step does not happen. Its weights do not decay,
// its momentum waits, and AdamW corrects its bias by the expert's own count of steps.
//
// If the L2 norm of all of a step's gradients together, of experts and of tensors, is over ClipNorm,
// they are scaled down to that norm.
type Optimizer interface{ rule() rule }

// SGD is stochastic gradient descent.
type SGD struct {
	Rate        float64
	Momentum    float64 // from 0 to below 1; any but zero takes a value of state for each weight
	WeightDecay float64 // each step multiplies the weights by 1 − Rate·WeightDecay
	ClipNorm    float64 // see [Optimizer]; zero means no clipping
}

// AdamW is Adam with decoupled weight decay. It takes two values of state for each weight.
type AdamW struct {
	Rate         float64
	Beta1, Beta2 float64 // zero means 0.9 and 0.999
	Epsilon      float64 // zero means 1e-8
	WeightDecay  float64 // each step multiplies the weights by 1 − Rate·WeightDecay
	ClipNorm     float64 // see [Optimizer]; zero means no clipping
}

const sgd, adamW = "sgd", "adamw"

func (o SGD) rule() rule {
	return rule{Name: sgd, Rate: o.Rate, Beta1: o.Momentum, WeightDecay: o.WeightDecay, ClipNorm: o.ClipNorm}
}

func (o AdamW) rule() rule {
	return rule{adamW, o.Rate, cmp.Or(o.Beta1, 0.9), cmp.Or(o.Beta2, 0.999), cmp.Or(o.Epsilon, 1e-8), o.WeightDecay, o.ClipNorm}
}

// A rule is either optimiser, as a save records it.
type rule struct {
	Name        string  `json:"name"`
	Rate        float64 `json:"rate"`
	Beta1       float64 `json:"beta1,omitempty"` // or SGD's momentum
	Beta2       float64 `json:"beta2,omitempty"`
	Epsilon     float64 `json:"epsilon,omitempty"`
	WeightDecay float64 `json:"weight_decay,omitempty"`
	ClipNorm    float64 `json:"clip_norm,omitempty"`
}

func (r rule) validate() error {
	within := func(x, limit float64) bool { return x >= 0 && x < limit }
	switch {
	case r.Name != sgd && r.Name != adamW:
		return errors.Errorf("the optimiser %.64q is unknown", r.Name)
	case !within(r.Rate, math.MaxFloat32) || !within(r.WeightDecay, math.MaxFloat32):
		return errors.Errorf("the rate and the weight decay must be finite and not negative, but are %v and %v", r.Rate, r.WeightDecay)
	case !within(r.ClipNorm, math.MaxFloat32):
		return errors.Errorf("the norm to clip at must be finite and not negative, but is %v", r.ClipNorm)
	case !within(r.Beta1, 1) || !within(r.Beta2, 1):
		return errors.Errorf("a momentum or beta must be from 0 to below 1, but they are %v and %v", r.Beta1, r.Beta2)
	case r.Name == adamW && !(float32(r.Epsilon) > 0 && r.Epsilon < math.MaxFloat32):
		return errors.Errorf("epsilon must be a positive float32, not %v", r.Epsilon)
	}
	return nil
}

// moments names the arrays of state that each array of weights has.
func (r rule) moments() []string {
	switch {
	case r.Name == adamW:
		return []string{"m", "v"}
	case r.Beta1 != 0:
		return []string{"m"}
	}
	return nil
}

// keep is what weight decay leaves of a weight.
func (r rule) keep() float64 { return 1 - float64(r.Rate*r.WeightDecay) }

// rate is the learning rate for weights whose step this is, with AdamW's correction of its bias.
func (r rule) rate(step int64) float64 {
	if r.Name == sgd {
		return r.Rate
	}
	return r.Rate / (1 - math.Pow(r.Beta1, float64(step)))
}

// An update applies a gradient to weights and their moments, which all have the same length.
type update[T descent.Float] func(weights, grad []T, moments [][]T)

// newUpdate returns the rule for weights whose step this is, counting from 1.
func newUpdate[T descent.Float](r rule, step int64) update[T] {
	keep, rate := T(r.keep()), T(r.rate(step))
	if r.Name == sgd {
		return func(weights, grad []T, moments [][]T) {
			if len(moments) > 0 {
				descent.SGD(moments[0], grad, T(r.Beta1), -1)
				grad = moments[0]
			}
			descent.SGD(weights, grad, keep, rate)
		}
	}
	adam := descent.Adam[T]{
		Beta1: T(r.Beta1), Rest1: T(1 - r.Beta1), Beta2: T(r.Beta2), Rest2: T(1 - r.Beta2),
		Unbias: T(1 / math.Sqrt(1-math.Pow(r.Beta2, float64(step)))), Epsilon: T(r.Epsilon), Keep: keep, Rate: rate,
	}
	return func(weights, grad []T, moments [][]T) { adam.Step(weights, grad, moments[0], moments[1]) }
}
