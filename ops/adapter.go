package ops

import (
	"github.com/pkg/errors"

	"github.com/sluice/sluice/moe"
	"github.com/sluice/sluice/ops/internal/exec"
)

// Adapt returns a second weight that shares w's memory, and has an adapter. [Linear] and [CrossEntropy]
// take it or, if the adapter's view has heads, [HeadLinear]. The adapter's source must stay readable while
// the runtime is open. If it is trainable, see [Grad].
func (w *Weight) Adapt(a moe.Adapter) (*Weight, error) {
	adapted := &Weight{rt: w.rt}
	if err := w.rt.do(func(q *exec.Queue) { adapted.w = exec.Adapt(q.Run, w.w, a) }); err != nil {
		return nil, err
	}
	return adapted, nil
}

// Adapt returns a second layer that shares this one's memory and cached experts, and has adapters. Those of
// routed experts are read from their source one expert at a time, whenever that runs.
func (layer *Layer) Adapt(a moe.LayerAdapters) (*Layer, error) {
	adapted := &Layer{rt: layer.rt}
	if err := layer.rt.do(func(q *exec.Queue) { adapted.l = exec.AdaptLayer(q.Run, layer.l, a) }); err != nil {
		return nil, err
	}
	return adapted, nil
}

// checkLinear requires a weight that [Linear] can take.
func (w *Weight) checkLinear() error {
	if w == nil || !w.w.Fits(0) {
		return errors.New("the weight is nil, or has an adapter for HeadLinear")
	}
	return nil
}

// checkBare is for the ops that would leave an adapter out.
func (w *Weight) checkBare() error {
	if w == nil || w.w.Adapted() {
		return errors.New("the weight is nil, or has an adapter, which this op cannot apply")
	}
	return nil
}
