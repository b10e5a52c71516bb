package ops

import (
	"cmp"

	"github.com/pkg/errors"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/moe"
	"github.com/sluice/sluice/moe/checkpoint"
	"github.com/sluice/sluice/ops/internal/exec"
)

// A Layer is a Mixture-of-Experts layer on a runtime. Its router and shared expert are on the
// device; the other experts are read from their source when the cache lacks them.
type Layer struct {
	rt *Runtime
	l  *exec.Layer
}

// NewMoE loads the layer that m describes. Its source must stay readable while the runtime is open.
func (rt *Runtime) NewMoE(m moe.Layer) (*Layer, error) {
	if err := m.Validate(); err != nil {
		return nil, err
	}
	layer := &Layer{rt: rt}
	if err := rt.do(func(q *exec.Queue) { layer.l = exec.LoadLayer(q.Run, m) }); err != nil {
		return nil, err
	}
	return layer, nil
}

// LoadMoE loads the feed-forward layer of block i of a checkpoint, which must stay open while the
// runtime is.
func (rt *Runtime) LoadMoE(ckpt *checkpoint.Checkpoint, i int) (*Layer, error) {
	m, err := ckpt.Layer(i)
	if err != nil {
		return nil, err
	}
	layer, err := rt.NewMoE(m)
	return layer, errors.Wrapf(err, "layer %d", i)
}

// MoE returns the layer's output for x, routed by the layer's own router. Gradients reach x, and
// the experts if they are trainable.
func MoE(x *gorgonia.Node, layer *Layer) (*gorgonia.Node, error) {
	if layer == nil || !layer.l.HasRouter() {
		return nil, errors.New("MoE: the layer is nil or has no router weight: see MoEFromLogits and MoEFromRouting")
	}
	return applyToFloats(layer.op("MoE", func([]tensor.Shape) error { return nil }, func(exec.List, []value) exec.Choice {
		return exec.Choice{}
	}), x)
}

// MoEFromLogits is [MoE] with the router's logits as a node, of shape (…, experts), to which the
// layer's rule for choosing and weighting is applied. It is how a router is trained: make logits
// the product of x and an ordinary trainable matrix.
func MoEFromLogits(x, logits *gorgonia.Node, layer *Layer) (*gorgonia.Node, error) {
	if err := layer.checkRouted(); err != nil {
		return nil, errors.Wrap(err, "MoEFromLogits")
	}
	check := func(in []tensor.Shape) error { return checkBeside("logits", in[1], in[0], layer.l.Routing.Experts) }
	return applyToFloats(layer.op("MoEFromLogits", check, func(l exec.List, in []value) exec.Choice {
		return exec.Choice{Logits: l.Ptr(in[1].buf)}
	}), x, logits)
}

// MoEFromRouting is [MoE] with a router of the caller's own: integer ids of experts and their
// weights, both of shape (…, top-k). Gradients reach weights as well.
func MoEFromRouting(x, ids, weights *gorgonia.Node, layer *Layer) (*gorgonia.Node, error) {
	err := cmp.Or(layer.checkRouted(), checkTypes("float32 or float64", isFloat, x, weights), checkTypes("integers", isInt, ids))
	if err != nil {
		return nil, errors.Wrap(err, "MoEFromRouting")
	}
	rule := layer.l.Routing
	check := func(in []tensor.Shape) error {
		return cmp.Or(checkBeside("weights", in[1], in[0], rule.TopK), checkBeside("ids", in[2], in[0], rule.TopK))
	}
	o := layer.op("MoEFromRouting", check, func(l exec.List, in []value) exec.Choice {
		if id, found := outside(*in[2].ids, rule.Experts); found {
			l.Fail(errors.Errorf("expert %d is not one of the layer's %d", id, rule.Experts))
		}
		return exec.Choice{IDs: *in[2].ids, Weights: l.Ptr(in[1].buf)}
	})
	o.needHost() // which has the ids
	return apply(o, x, weights, ids)
}

func (layer *Layer) checkRouted() error {
	if layer == nil || layer.l.Routing.Experts == 0 {
		return errors.New("the layer is nil or has no routed experts")
	}
	return nil
}

// op returns the layer as an op whose first input is x. Its second, if any, is the float part of
// the choice of experts.
func (layer *Layer) op(name string, check func([]tensor.Shape) error, choose func(exec.List, []value) exec.Choice) *op {
	o := &op{name: name, rt: layer.rt, settings: digest(layer), learns: layer.l.Learns()}
	if layer.l.NeedsHost() {
		o.needHost()
	}
	o.shape = func(in []tensor.Shape) (tensor.Shape, error) {
		return in[0], cmp.Or(checkWidth("the input", in[0], layer.l.Hidden), check(in))
	}
	o.forward = func(l exec.List, in []value, out value) {
		exec.MoE(l, layer.l, l.Ptr(in[0].buf), l.Ptr(out.buf), o.rowsOf(out), choose(l, in))
	}
	o.backward = func(q *exec.Queue, in []value, grad value, out []value) {
		grads := exec.Gradients{X: q.Ptr(out[0].buf)}
		if len(out) > 1 {
			grads.Choice = q.Ptr(out[1].buf)
		}
		exec.MoEBack(q, layer.l, q.Ptr(in[0].buf), q.Ptr(grad.buf), o.rowsOf(in[0]), choose(q, in), grads)
	}
	return o
}
