package cuda

import (
	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
)

// From input.cuh and common.cuh.
const (
	rowThreads = 512
	narrowRow  = 256
)

// The stages of an input.
const (
	combined int32 = 1 << iota
	added
	normed
	activated
)

// input is Input in input.cuh.
type input struct {
	x, up                                 device.Ptr
	activation                            activation
	stages, width, aligned, topK          int32
	eps                                   float32
	weights, shared, sharedGate, combined device.Ptr
	addend, sum                           device.Ptr
	norm, normed                          device.Ptr
}

func (in *input) noteAlignment() {
	all := in.x | in.shared | in.combined | in.addend | in.sum | in.norm | in.normed | in.up
	in.aligned = flag(in.width%4 == 0 && all%16 == 0)
}

func (l *lowering) chainRows(in input, rows int) {
	in.noteAlignment()
	launch(l, l.modules.named("rows"), "chain_rows", shape{grid: [3]int{rows}, threads: rowThreads}, &in)
}

type narrowNormParams struct {
	x, weight, out device.Ptr
	rows, width    int32
	eps            float32
}

func (l *lowering) narrowNorm(op *kernel.RMSNorm) {
	const warps = 8
	p := narrowNormParams{op.X, op.Weight, op.Out, int32(op.Rows), int32(op.Width), op.Eps}
	launch(l, l.modules.named("rows"), "narrow_norm", shape{grid: [3]int{ceilDiv(op.Rows, warps)}, threads: 32 * warps}, &p)
}

type binaryParams struct {
	a, b, out device.Ptr
	n         int64
	kind      int32
}

func (l *lowering) binary(op *kernel.Binary) {
	const threads = 256
	p := binaryParams{op.A, op.B, op.Out, int64(op.N), int32(op.Kind)}
	launch(l, l.modules.named("rows"), "binary", shape{grid: [3]int{ceilDiv(op.N, 4*threads)}, threads: threads}, &p)
}

// router is Router in route.cuh.
type router struct {
	logits, selectionBias, expertScales, ids, weights device.Ptr
	experts, topK, scoring, normalize                 int32
	scale                                             float32
	groups, topGroups, groupBest                      int32
}

func routerOf(op *kernel.Route) router {
	r := op.Routing
	return router{
		op.Logits, op.SelectionBias, op.ExpertScales, op.IDs, op.Weights,
		int32(r.Experts), int32(r.TopK), int32(r.Scoring), flag(r.Normalize),
		r.Scale, int32(max(r.Groups, 1)), int32(r.TopGroups), int32(r.GroupBest),
	}
}

// shared returns the shared memory that route_token needs.
func (r *router) shared() int { return 4 * int(kernel.MaxTopK+2*r.experts+r.groups) }

func (l *lowering) route(op *kernel.Route) {
	r := routerOf(op)
	launch(l, l.modules.named("rows"), "route", shape{grid: [3]int{op.Tokens}, threads: 32, shared: r.shared()}, &r)
}

// keepParams is KeepColumns in columns.cu.
type keepParams struct {
	x, columns, out    device.Ptr
	rows, width, count int32
}

func (l *lowering) keepColumns(op *kernel.KeepColumns) {
	p := keepParams{op.X, op.Columns, op.Out, int32(op.Rows), int32(op.Width), int32(op.Count)}
	launch(l, l.modules.named("columns"), "keep_columns", threadEach(op.Rows*op.Width), &p)
}
