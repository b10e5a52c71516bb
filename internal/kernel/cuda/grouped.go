package cuda

import (
	"iter"
	"math"

	"github.com/sluice/sluice/internal/kernel"
)

// grouped reports whether it has lowered g.
func (l *lowering) grouped(g *kernel.Grouped) bool {
	switch op := g.Op.(type) {
	case *kernel.MatMul:
		if l.vectorised(op) {
			l.groupedVectors(op, g)
		} else {
			l.tiledProduct(op, false, g)
		}
	case *kernel.AddProduct:
		l.tiledProduct(&op.MatMul, true, g)
	case *kernel.MatMulBack:
		l.matMulBack(op, g)
	case *kernel.Outer:
		l.groupedOuter(op, g)
	default:
		return false
	}
	return true
}

func (l *lowering) groupedVectors(op *kernel.MatMul, g *kernel.Grouped) {
	e := l.engineOf(op)
	size := l.jobSize(op.Tokens, e, op.W.Cols)
	p := vectorParams{input: input{x: op.X, width: int32(op.W.Cols)}, jobSize: int32(size), work: denseWork(0)}
	p.add(denseMatrix(op.W, op.Bias, op.Out))
	for jobs := range groupJobs(g, p.jobs[:], size) {
		l.vector(e, &p, len(jobs))
	}
}

// batches yields the rows of a tiled product's launches: all its tokens, or those of g's groups if it has any.
func batches(tokens int, g *kernel.Grouped) iter.Seq[batch] {
	return func(yield func(batch) bool) {
		if g == nil {
			yield(batch{tokens: tokens})
			return
		}
		groupJobs(g, make([]job, tileJobs), tileTokens)(func(jobs []job) bool { return yield(batch{jobs: jobs}) })
	}
}

// groupJobs fills room again and again with g's jobs. Their slots count from the first group's.
func groupJobs(g *kernel.Grouped, room []job, size int) iter.Seq[[]job] {
	return func(yield func([]job) bool) {
		for c := (cutter{groups: g.Groups}); len(c.groups) > 0; {
			jobs := c.fill(room, size, math.MaxUint16)
			for i := range jobs {
				jobs[i].slot -= g.Groups[0].Slot
			}
			if len(jobs) > 0 && !yield(jobs) {
				return
			}
		}
	}
}
