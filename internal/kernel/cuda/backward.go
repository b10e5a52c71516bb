package cuda

import (
	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
)

// lowerBackward lowers op if it is one of a backward pass that has a module of its own, and reports whether it did.
func (l *lowering) lowerBackward(op kernel.Op) bool {
	switch op := op.(type) {
	case *kernel.AttentionBack:
		l.attentionBack(op)
	case *kernel.CausalConvBack:
		l.causalConvBack(op)
	case *kernel.DeltaRuleBack:
		l.deltaRuleBack(op)
	case *kernel.HeadMatMulBack:
		l.headMatMulBack(op)
	case *kernel.HeadOuter:
		l.headOuter(op)
	case *kernel.CrossEntropy:
		l.crossEntropy(op)
	case *kernel.LimitBack:
		launch(l, l.modules.named("limit_back"), "limit_back", threadEach(op.N),
			&limitBackParams{op.X, op.Grad, op.Out, int64(op.N), op.Limit, flag(op.Soft)})
	default:
		return false
	}
	return true
}

type limitBackParams struct {
	x, grad, out device.Ptr
	n            int64
	limit        float32
	soft         int32
}
