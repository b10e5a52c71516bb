package cuda

import (
	"slices"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
)

// outerParams is OuterParams in outer.cu.
type outerParams struct {
	grad, x    device.Ptr
	rows, cols int32
	jobs       [128]outerJob
}

type outerJob struct {
	out           device.Ptr
	first, tokens int32
}

func outerTiles(op *kernel.Outer) int { return ceilDiv(op.Rows, 64) * ceilDiv(op.Cols, 128) }

// outer sums the tokens in parts if the result is too small to fill a GPU, as an adapter's is. The parts depend
// on the shapes alone.
func (l *lowering) outer(op *kernel.Outer) {
	const enoughBlocks, leastTokens = 512, 128
	parts, n := min(enoughBlocks/outerTiles(op), op.Tokens/leastTokens), op.Rows*op.Cols
	if parts < 2 {
		l.launchOuter(op, []outerJob{{op.Out, 0, int32(op.Tokens)}})
		return
	}
	sums, jobs := l.scratch(4*parts*n), make([]outerJob, parts)
	for i := range jobs {
		first, end := i*op.Tokens/parts, (i+1)*op.Tokens/parts
		jobs[i] = outerJob{sums.Add(4 * i * n), int32(first), int32(end - first)}
	}
	l.launchOuter(op, jobs)
	l.sumParts(sums, op.Out, 1, parts, n, false)
}

func (l *lowering) groupedOuter(op *kernel.Outer, g *kernel.Grouped) {
	jobs := make([]outerJob, len(g.Groups))
	for i, group := range g.Groups {
		jobs[i] = outerJob{op.Out + g.Shift(group), int32(group.First), int32(group.Count)}
	}
	l.launchOuter(op, jobs)
}

func (l *lowering) launchOuter(op *kernel.Outer, jobs []outerJob) {
	p := outerParams{grad: op.Grad, x: op.X, rows: int32(op.Rows), cols: int32(op.Cols)}
	for some := range slices.Chunk(jobs, len(p.jobs)) {
		copy(p.jobs[:], some)
		launch(l, l.modules.named("outer"), "outer", shape{grid: [3]int{outerTiles(op), len(some)}, threads: 128}, &p)
		l.spread()
	}
}

type sumParams struct {
	parts, out        device.Ptr
	n, width          int64
	count, accumulate int32
}

// sumParts sets each row of out to the sum of so many consecutive rows of parts, or adds that to it.
func (l *lowering) sumParts(parts, out device.Ptr, rows, count, width int, accumulate bool) {
	p := sumParams{parts, out, int64(rows * width), int64(width), int32(count), flag(accumulate)}
	launch(l, l.modules.named("outer"), "sum_parts", threadEach(rows*width), &p)
}
