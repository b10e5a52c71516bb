package ops

import (
	"math"
	"slices"

	"github.com/pkg/errors"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/ops/internal/exec"
)

// ExpertCounts returns how many tokens choose each of the layer's experts, given the logits that
// [MoEFromLogits] takes. The result is a host vector of the logits' type, and has no gradient.
func ExpertCounts(logits *gorgonia.Node, layer *Layer) (*gorgonia.Node, error) {
	if err := layer.checkRouted(); err != nil {
		return nil, errors.Wrap(err, "ExpertCounts")
	}
	o := layer.statistic("ExpertCounts", tensor.Shape{layer.l.Routing.Experts})
	o.compute = func(q *exec.Queue, in []value, out value) {
		q.Upload(q.Ptr(out.buf), exec.Bytes(layer.count(q, in[0])))
	}
	return applyToFloats(o, logits)
}

// BalanceLoss returns the load-balancing loss of the Switch Transformer, as a host scalar:
// E·Σₑ fₑ·pₑ over the layer's E experts, where fₑ is the share of all choices that went to expert e
// and pₑ its mean softmax probability. It is 1 when the load is even. Its gradient, which flows
// through p, moves the logits that way; add it to a cost with a factor such as 0.01.
func BalanceLoss(logits *gorgonia.Node, layer *Layer) (*gorgonia.Node, error) {
	if err := layer.checkRouted(); err != nil {
		return nil, errors.Wrap(err, "BalanceLoss")
	}
	o := layer.statistic("BalanceLoss", tensor.ScalarShape())
	o.compute = func(q *exec.Queue, in []value, out value) {
		loss, _ := layer.balance(q, in[0], 1)
		q.Upload(q.Ptr(out.buf), exec.Bytes([]float32{loss}))
	}
	o.backward = func(q *exec.Queue, in []value, grad value, out []value) {
		_, grads := layer.balance(q, in[0], grad.floats(q)[0])
		q.Upload(q.Ptr(out[0].buf), exec.Bytes(grads))
	}
	return applyToFloats(o, logits)
}

// statistic returns an op that reduces the layer's logits to a host value of the given shape.
func (layer *Layer) statistic(name string, shape tensor.Shape) *op {
	return &op{name: name, rt: layer.rt, place: onHost, shape: func(in []tensor.Shape) (tensor.Shape, error) {
		return shape, checkWidth("logits", in[0], layer.l.Routing.Experts)
	}}
}

func (layer *Layer) count(q *exec.Queue, logits value) []float32 {
	counts := make([]float32, layer.l.Routing.Experts)
	if logits.buf != nil {
		for _, e := range exec.Choose(q, layer.l, q.Ptr(logits.buf), logits.tokens()) {
			counts[e]++
		}
	}
	return counts
}

// balance returns the loss, and its gradient times factor.
func (layer *Layer) balance(q *exec.Queue, logits value, factor float32) (float32, []float32) {
	counts, grads := layer.count(q, logits), logits.floats(q)
	tokens := float64(logits.tokens())
	perChoice := float64(len(counts)) / (tokens * tokens * float64(layer.l.Routing.TopK))
	p := make([]float64, len(counts))
	var loss float64
	for row := range slices.Chunk(grads, len(counts)) {
		var sum, load float64
		top := slices.Max(row)
		for e, logit := range row {
			p[e] = math.Exp(float64(logit - top))
			sum += p[e]
			load += p[e] * float64(counts[e])
		}
		load /= sum
		loss += perChoice * load
		for e := range row {
			row[e] = factor * float32(perChoice*p[e]/sum*(float64(counts[e])-load))
		}
	}
	return float32(loss), grads
}
