package ops

import (
	"cmp"
	"math"

	"github.com/pkg/errors"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/ops/internal/exec"
)

// NoTarget is the target of a row that [CrossEntropy] leaves out.
const NoTarget = -1

// CrossEntropy returns the sum, over the rows of x, of −log softmax(logits)[target], as a host scalar. The
// logits are those of [Linear] with the head, and then of [SoftCap] if limit is not zero. The integers targets
// have an id or [NoTarget] for each row.
//
// It makes at most 64 MiB of logits at a time, none for rows without a target, and makes them again for its gradient.
func CrossEntropy(x, targets *gorgonia.Node, head *Weight, limit float32) (*gorgonia.Node, error) {
	err := cmp.Or(head.checkLinear(), checkTypes("float32 or float64", isFloat, x), checkTypes("integers", isInt, targets))
	if err == nil && !(limit >= 0 && limit <= math.MaxFloat32) {
		err = errors.Errorf("the limit must be finite and not negative, but is %v", limit)
	}
	if err != nil {
		return nil, errors.Wrap(err, "CrossEntropy")
	}
	entropy := func(q *exec.Queue, in []value) exec.Entropy {
		e := exec.Entropy{Head: head.w, Cap: limit, X: q.Ptr(in[0].buf)}
		for row, id := range *in[1].ids {
			if id < NoTarget || int(id) >= head.w.Rows {
				q.Fail(errors.Errorf("target %d is outside the vocabulary of %d", id, head.w.Rows))
			} else if id != NoTarget {
				e.Rows, e.Targets = append(e.Rows, int32(row)), append(e.Targets, id)
			}
		}
		return e
	}
	return apply(&op{
		name: "CrossEntropy", rt: head.rt, place: onHost, learns: head.w.Learns(),
		shape: func(in []tensor.Shape) (tensor.Shape, error) {
			if err := checkWidth("the input", in[0], head.w.Cols); err != nil {
				return nil, err
			}
			if rows := elements(in[0]) / head.w.Cols; elements(in[1]) != rows {
				return nil, errors.Errorf("there are %d targets for %d rows", elements(in[1]), rows)
			}
			return tensor.ScalarShape(), nil
		},
		compute: func(q *exec.Queue, in []value, out value) {
			q.Upload(q.Ptr(out.buf), exec.Bytes([]float32{float32(entropy(q, in).Sum(q))}))
		},
		backward: func(q *exec.Queue, in []value, grad value, out []value) {
			q.Fill(q.Ptr(out[0].buf), 0, 4*elements(out[0].shape))
			entropy(q, in).Back(q, grad.floats(q)[0], q.Ptr(out[0].buf))
		},
	}, x, targets)
}
