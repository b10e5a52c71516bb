package cuda

import (
	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
)

// tileParams is TiledProduct in product.cuh.
type tileParams struct {
	matrices         [maxMatrices]matrix
	x, scales        device.Ptr
	cols, stride     int32
	blocks           int32
	back, accumulate int32
	work             work
	jobs             [tileJobs]job
}

// stageParams is Stage in rows.cu.
type stageParams struct {
	x, up, halves, scales  device.Ptr
	activation             activation
	activated              int32
	width, stride, aligned int32
	work                   work
	jobs                   [tileJobs]job
}

// An operand is the input of a tiled product, in the form that one engine takes.
type operand struct {
	values, scales device.Ptr
	cols, stride   int
	rows           rowMap
}

func floatOperand(x device.Ptr, cols int, rows rowMap) operand {
	return operand{values: x, cols: cols, stride: cols, rows: rows}
}

// halfOperand returns scratch memory for n rows of halves, for stage to fill.
func (l *lowering) halfOperand(n, cols int, rows rowMap) operand {
	stride := roundUp(cols, 128)
	return operand{l.scratch(2 * n * stride), l.scratch(4 * n), cols, stride, rows}
}

// A batch is the rows that one tiled launch serves: those of its jobs, or of so many tokens.
type batch struct {
	jobs   []job
	tokens int
}

func (b batch) tiles() int { return len(b.jobs) + ceilDiv(b.tokens, tileTokens) }

// stage launches stage_rows on x. It fills halves, unless that is zero, and p may add an activation.
func (l *lowering) stage(p *stageParams, x, halves operand, b batch) {
	p.x, p.width, p.aligned = x.values, int32(x.cols), flag(x.cols%4 == 0 && x.values%16 == 0)
	p.halves, p.scales, p.stride = halves.values, halves.scales, int32(halves.stride)
	p.work = work{x.rows, halves.rows, int32(b.tokens)}
	copy(p.jobs[:], b.jobs)
	launch(l, l.modules.named("rows"), "stage_rows", shape{grid: [3]int{b.tiles() * tileTokens}, threads: 256}, p)
}

// tiles multiplies x by the matrices, with one launch for each run of them that has one type.
func (l *lowering) tiles(e engine, x operand, matrices []matrix, to rowMap, b batch) {
	for len(matrices) > 0 {
		p := tileParams{x: x.values, scales: x.scales, cols: int32(x.cols), stride: int32(x.stride)}
		p.work = work{x.rows, to, int32(b.tokens)}
		n := 0
		for ; n < len(matrices) && matrices[n].format == matrices[0].format; n++ {
			p.place(e, n, matrices[n], int(matrices[n].rows))
		}
		l.launchTiles(e, &p, b, 1)
		matrices = matrices[n:]
	}
}

// tileShape returns how many outputs a block of the engine computes for a token, and its threads.
func tileShape(e engine) (outputs, threads int) {
	if e == tilesFloats {
		return 64, 256
	}
	return 128, 128
}

// place makes m the i-th matrix.
func (p *tileParams) place(e engine, i int, m matrix, outputs int) {
	side, _ := tileShape(e)
	m.blocks, m.share = int32(ceilDiv(outputs, side)), int32(side)
	p.matrices[i] = m
	p.blocks += m.blocks
}

func (l *lowering) launchTiles(e engine, p *tileParams, b batch, parts int) {
	copy(p.jobs[:], b.jobs)
	_, threads := tileShape(e)
	s := shape{grid: [3]int{b.tiles() * int(p.blocks), parts}, threads: threads}
	launch(l, l.modules.serving(string(e), setOf(p.matrices[0].format)), string(e), s, p)
}

// operand returns x as engine e takes it.
func (l *lowering) operand(e engine, x device.Ptr, tokens, cols int) operand {
	floats := floatOperand(x, cols, sameRows)
	if e == tilesFloats {
		return floats
	}
	halves := l.halfOperand(tokens, cols, sameRows)
	l.stage(&stageParams{}, floats, halves, batch{tokens: tokens})
	return halves
}

// tiledProduct multiplies by one matrix, or by that of each of g's groups.
func (l *lowering) tiledProduct(op *kernel.MatMul, accumulate bool, g *kernel.Grouped) {
	e := tileEngine(op.W.Type, op.Exact)
	x := l.operand(e, op.X, op.Tokens, op.W.Cols)
	p := tileParams{x: x.values, scales: x.scales, cols: int32(x.cols), stride: int32(x.stride), accumulate: flag(accumulate)}
	p.place(e, 0, denseMatrix(op.W, op.Bias, op.Out), op.W.Rows)
	for b := range batches(op.Tokens, g) {
		p.work = denseWork(b.tokens)
		l.launchTiles(e, &p, b, 1)
	}
}

// partRows is how many of a tall matrix's rows a block sums, unless the matrix has groups. The head of a model has
// few columns for its rows, so it would leave most of the GPU idle.
const partRows = 8192

// matMulBack is tiledProduct for a gradient.
func (l *lowering) matMulBack(op *kernel.MatMulBack, g *kernel.Grouped) {
	e, w, parts := tileEngine(op.W.Type, op.Exact), op.W, 1
	x, out, accumulate := l.operand(e, op.Grad, op.Tokens, w.Rows), op.Out, op.Accumulate
	if e == tilesHalves {
		if e = tilesBack; g == nil && w.Rows >= 2*partRows {
			parts, accumulate = w.Rows/partRows, false
			out = l.scratch(4 * parts * op.Tokens * w.Cols)
		}
	}
	p := tileParams{x: x.values, scales: x.scales, cols: int32(w.Cols), stride: int32(x.stride), back: 1, accumulate: flag(accumulate)}
	p.place(e, 0, denseMatrix(w, 0, out), w.Cols)
	for b := range batches(op.Tokens, g) {
		p.work = denseWork(b.tokens)
		l.launchTiles(e, &p, b, parts)
	}
	if parts > 1 {
		l.sumParts(out, op.Out, 1, parts, op.Tokens*w.Cols, op.Accumulate)
	}
}
