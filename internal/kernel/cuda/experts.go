package cuda

import (
	"github.com/sluice/sluice/internal/kernel"
)

// Experts run in batches of jobs. For each batch, one product writes the gate and up values to
// scratch memory, and another applies the activation to them and multiplies by the down matrix.

// batchScratch bounds the scratch memory of a batch, unless one job needs more.
const batchScratch = 64 << 20

func (l *lowering) experts(op *kernel.Experts) {
	switch size := l.expertJobSize(op); {
	case pairCount(op) == 0:
	case op.Decode && size > 0:
		l.vectorExperts(op, size)
	default:
		l.tiledExperts(op)
	}
}

// expertJobSize returns the most pairs in a job of op's vector products, or zero if those cannot hold
// even one.
func (b *backend) expertJobSize(op *kernel.Experts) int {
	size, projections := vectorJobs, []kernel.Projection{op.FFN.Up, op.FFN.Down, op.FFN.Gate}
	if !op.FFN.Gated {
		projections = projections[:2]
	}
	for _, p := range projections {
		e := vectorEngine(p.Type, op.Exact)
		if !b.fitsVector(e, p.Cols, 1) {
			return 0
		}
		size = min(size, b.jobSize(op.Tokens, e, p.Cols))
	}
	return size
}

func pairCount(op *kernel.Experts) (n int) {
	for _, g := range op.Groups {
		n += g.Count
	}
	return n
}

// tokenRows maps pairs to their tokens' rows.
func tokenRows(op *kernel.Experts) rowMap {
	if op.Tokens == 1 {
		return rowMap{divisor: int32(op.TopK)} // spares the kernel a read
	}
	return rowMap{op.Pairs, int32(op.TopK)}
}

// A cutter cuts groups into jobs.
type cutter struct {
	groups []kernel.Group
	done   int // pairs of the first group
}

// fill returns the next jobs, of at most `size` pairs each and `room` in all, in the space of jobs.
func (c *cutter) fill(jobs []job, size, room int) []job {
	n := 0
	for packed := 0; len(c.groups) > 0 && n < len(jobs); {
		g := c.groups[0]
		count := min(size, g.Count-c.done)
		if count == 0 {
			c.groups, c.done = c.groups[1:], 0
			continue
		}
		if packed+count > room {
			break
		}
		jobs[n] = job{g.Slot, int32(g.First + c.done), uint16(count), uint16(packed)}
		n, packed, c.done = n+1, packed+count, c.done+count
	}
	return jobs[:n]
}

// inwardMatrices returns the n matrices that read an expert's input, with scratch memory for `room`
// rows of their results. The first one's go through the nonlinearity.
func (l *lowering) inwardMatrices(f *kernel.FFN, room int) (matrices [2]matrix, n int) {
	if f.Gated {
		matrices[0], n = expertMatrix(f.Gate, l.scratch(4*room*f.Gate.Rows)), 1
	}
	matrices[n] = expertMatrix(f.Up, l.scratch(4*room*f.Up.Rows))
	return matrices, n + 1
}

// expertProducts are the vector products of some experts, but for their jobs.
type expertProducts struct {
	in, down vectorParams
	inward   []matrix
	exact    bool
}

func (l *lowering) expertProducts(op *kernel.Experts, jobSize, room int) expertProducts {
	f := op.FFN
	inward, n := l.inwardMatrices(f, room)
	p := expertProducts{inward: inward[:n], exact: op.Exact}
	p.in = vectorParams{input: input{x: op.X, width: int32(f.Up.Cols)}, jobSize: int32(jobSize), work: work{from: tokenRows(op), to: packedRows}}
	p.down = vectorParams{
		input: input{
			x: inward[0].out, up: inward[1].out, width: int32(f.Down.Cols),
			activation: activationOf(f.Activation), stages: activated,
		},
		jobSize: int32(jobSize), work: work{from: packedRows, to: rowMap{op.Pairs, 1}},
	}
	p.down.add(expertMatrix(f.Down, op.Out))
	return p
}

// launchInward takes one launch, or two if gate and up need different engines.
func (l *lowering) launchInward(p *expertProducts, jobs int) {
	for i, m := range p.inward {
		p.in.add(m)
		if e := vectorEngine(m.format, p.exact); i == len(p.inward)-1 || e != vectorEngine(p.inward[1].format, p.exact) {
			l.vector(e, &p.in, jobs)
			clear(p.in.matrices[:])
			p.in.cached.fresh = 0
		}
	}
}

func (l *lowering) launchDown(p *expertProducts, jobs int) {
	l.vector(vectorEngine(p.down.matrices[0].format, p.exact), &p.down, jobs)
}

func (l *lowering) vectorExperts(op *kernel.Experts, jobSize int) {
	room := min(pairCount(op), vectorJobs*jobSize)
	p := l.expertProducts(op, jobSize, room)
	for c := (cutter{groups: op.Groups}); len(c.groups) > 0; {
		jobs := len(c.fill(p.in.jobs[:], jobSize, room))
		if jobs == 0 {
			break
		}
		p.down.jobs = p.in.jobs
		l.launchInward(&p, jobs)
		l.launchDown(&p, jobs)
	}
}

func (l *lowering) tiledExperts(op *kernel.Experts) {
	f, pairs := op.FFN, pairCount(op)
	const bytesPerValue = 4 + 4 + 2 // gate, up, and the activation as a half
	room := min(pairs, tileJobs*tileTokens, max(tileTokens, batchScratch/(bytesPerValue*f.Up.Rows)))
	inward, n := l.inwardMatrices(f, room)
	engines := [2]engine{tileEngine(inward[0].format, op.Exact), tileEngine(inward[n-1].format, op.Exact)}

	// The input is rounded once for each pair or once for each token, whichever is less work.
	x, halves, byPair := floatOperand(op.X, f.Up.Cols, tokenRows(op)), operand{}, false
	if engines[0] == tilesHalves || engines[1] == tilesHalves {
		if byPair = pairs < op.Tokens; byPair {
			halves = l.halfOperand(room, x.cols, packedRows)
		} else {
			halves = l.halfOperand(op.Tokens, x.cols, sameRows)
			l.stage(&stageParams{}, floatOperand(op.X, x.cols, sameRows), halves, batch{tokens: op.Tokens})
			halves.rows = x.rows
		}
	}
	down := tileEngine(f.Down.Type, op.Exact)
	hidden, hiddenHalves := floatOperand(inward[0].out, f.Down.Cols, packedRows), operand{}
	if down == tilesHalves {
		hiddenHalves = l.halfOperand(room, hidden.cols, packedRows)
	}

	var jobs [tileJobs]job
	for c := (cutter{groups: op.Groups}); len(c.groups) > 0; {
		b := batch{jobs: c.fill(jobs[:], tileTokens, room)}
		if len(b.jobs) == 0 {
			break
		}
		if byPair {
			l.stage(&stageParams{}, x, halves, b)
		}
		if engines[0] == engines[1] {
			l.tiles(engines[0], operandFor(engines[0], x, halves), inward[:n], packedRows, b)
		} else {
			l.tiles(engines[0], operandFor(engines[0], x, halves), inward[:1], packedRows, b)
			l.tiles(engines[1], operandFor(engines[1], x, halves), inward[1:], packedRows, b)
		}
		l.stage(&stageParams{up: inward[1].out, activation: activationOf(f.Activation), activated: 1}, hidden, hiddenHalves, b)
		l.tiles(down, operandFor(down, hidden, hiddenHalves), []matrix{expertMatrix(f.Down, op.Out)}, rowMap{op.Pairs, 1}, b)
	}
}

func operandFor(e engine, floats, halves operand) operand {
	if e == tilesHalves {
		return halves
	}
	return floats
}
