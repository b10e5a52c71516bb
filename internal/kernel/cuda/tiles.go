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
		l.launchTiles(e, &p, b)
		matrices = matrices[n:]
	}
}

// tileShape returns how many outputs a block of the engine computes for a token, and its threads.
func tileShape(e engine) (outputs, threads int) {
	if e == tilesHalves {
		return 128, 128
	}
	return 64, 256
}

// place makes m the i-th matrix.
func (p *tileParams) place(e engine, i int, m matrix, outputs int) {
	side, _ := tileShape(e)
	m.blocks, m.share = int32(ceilDiv(outputs, side)), int32(side)
	p.matrices[i] = m
	p.blocks += m.blocks
}

func (l *lowering) launchTiles(e engine, p *tileParams, b batch) {
	copy(p.jobs[:], b.jobs)
	_, threads := tileShape(e)
	s := shape{grid: [3]int{b.tiles() * int(p.blocks)}, threads: threads}
	launch(l, l.modules.serving(string(e), setOf(p.matrices[0].format)), string(e), s, p)
}

// denseTiles multiplies x by matrices that all take engine e.
func (l *lowering) denseTiles(e engine, x device.Ptr, tokens, cols int, matrices []matrix) {
	in, b := floatOperand(x, cols, sameRows), batch{tokens: tokens}
	if e == tilesHalves {
		halves := l.halfOperand(tokens, cols, sameRows)
		l.stage(&stageParams{}, in, halves, b)
		in = halves
	}
	l.tiles(e, in, matrices, sameRows, b)
}

func (l *lowering) matMulBack(op *kernel.MatMulBack) {
	p := tileParams{
		x: op.Grad, cols: int32(op.W.Cols), stride: int32(op.W.Rows),
		back: 1, accumulate: flag(op.Accumulate), work: denseWork(op.Tokens),
	}
	p.place(tilesFloats, 0, denseMatrix(op.W, 0, op.Out), op.W.Cols)
	l.launchTiles(tilesFloats, &p, batch{tokens: op.Tokens})
}
