package cuda

import (
	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
)

// lowerGradient lowers op if gradients.cu has its kernel, and reports whether it did.
func (l *lowering) lowerGradient(op kernel.Op) bool {
	switch op := op.(type) {
	case *kernel.Outer:
		l.outer(op)
	case *kernel.ActivateBack:
		launchGradient(l, "activate_back", threadEach(op.N),
			&activateBackParams{op.Gate, op.Up, op.Grad, op.GateGrad, op.UpGrad, int64(op.N), activationOf(op.Activation)})
	case *kernel.RMSNormBack:
		launchGradient(l, "rms_norm_back", warpEach(op.Rows),
			&normBackParams{op.X, op.Grad, op.Weight, op.Out, int32(op.Rows), int32(op.Width), op.Eps})
	case *kernel.Gather:
		l.moveRows(&moveParams{
			x: op.X, factors: op.Factors, from: op.Index, out: op.Out,
			rows: int32(op.Rows), width: int32(op.Width), divisor: int32(op.Divisor),
		})
	case *kernel.Scatter:
		l.moveRows(&moveParams{x: op.X, to: op.Index, out: op.Out, rows: int32(op.Rows), width: int32(op.Width), divisor: 1})
	case *kernel.RowDot:
		launchGradient(l, "row_dot", warpEach(op.Rows), &dotParams{op.A, op.B, op.Out, int32(op.Rows), int32(op.Width)})
	case *kernel.RouteBack:
		g := op.Routing
		launchGradient(l, "route_back", warpEach(op.Tokens), &routeBackParams{
			op.Logits, op.Grad, op.ExpertScales, op.IDs, op.Out, int32(op.Tokens), int32(g.Experts), int32(g.TopK),
			int32(g.Scoring), flag(g.Normalize), g.Scale,
		})
	default:
		return false
	}
	return true
}

func launchGradient[P any](l *lowering, name string, s shape, params *P) {
	launch(l, l.modules.named("gradients"), name, s, params)
}

func (l *lowering) moveRows(p *moveParams) {
	launchGradient(l, "move_rows", shape{grid: [3]int{int(p.rows)}, threads: min(roundUp(int(p.width), 32), 512)}, p)
}

type activateBackParams struct {
	gate, up, grad, gateGrad, upGrad device.Ptr
	n                                int64
	activation                       activation
}

type normBackParams struct {
	x, grad, weight, out device.Ptr
	rows, width          int32
	eps                  float32
}

type moveParams struct {
	x, factors, from, to, out device.Ptr
	rows, width, divisor      int32
}

type dotParams struct {
	a, b, out   device.Ptr
	rows, width int32
}

type routeBackParams struct {
	logits, grad, expertScales, ids, out            device.Ptr
	tokens, experts, topK, scoringScores, normalize int32
	scale                                           float32
}
