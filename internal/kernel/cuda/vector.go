package cuda

import (
	"github.com/sluice/sluice/device"
)

// fewTokens is the most tokens for which vector products beat tiled ones.
const fewTokens = 8

// vectorParams is VectorProduct in vector.cuh.
type vectorParams struct {
	input               input
	matrices            [maxMatrices]matrix
	count, lanes, ahead int32
	router              router
	counters            device.Ptr
	work                work
	jobs                [vectorJobs]job
}

func (p *vectorParams) add(m matrix) {
	p.matrices[p.count] = m
	p.count++
}

// vectorShared returns the shared memory in which an engine holds an input row.
func vectorShared(e engine, cols int) int {
	if e == vectorBytes {
		return roundUp(cols, 128) / 16 * (16 + 8)
	}
	return roundUp(cols, 128) * 4
}

func (b *backend) fitsVector(e engine, cols int) bool {
	const static = 1 << 10 // more than the kernels declare
	return vectorShared(e, cols)+static <= b.info.MaxShared
}

// lanesPerRow returns the most lanes that a row keeps three quarters busy, at 64 values a turn.
func lanesPerRow(cols int) int {
	lanes := 32
	for lanes > 4 && 4*cols < 3*roundUp(cols, 64*lanes) {
		lanes /= 2
	}
	return lanes
}

// vectorBlocks returns how many blocks share the work of each of `jobs` rows of input.
func (b *backend) vectorBlocks(turns, bytes, jobs int) int {
	// One block on each multiprocessor leaves room for the next kernel to start and prefetch. Long
	// work gains more from a second block of its own.
	const longWork = 160 << 10
	blocks := b.info.Processors
	if bytes*jobs > blocks*longWork {
		blocks *= 2
	}
	return max(1, min(blocks/jobs, turns/2))
}

// prefetchDistance keeps what all blocks have asked for well inside L2.
func (b *backend) prefetchDistance() int {
	if b.info.Capability >= 90 {
		return 64 << 10
	}
	return 16 << 10
}

// vector launches the product that p describes, for so many jobs or tokens.
func (l *lowering) vector(e engine, p *vectorParams, jobs int) {
	cols := int(p.input.width)
	lanes := lanesPerRow(cols)
	together := 32 / lanes // the rows that a warp does in one turn
	var types typeSet
	var turns, bytes int
	for _, m := range p.matrices[:p.count] {
		types |= setOf(m.format)
		turns += ceilDiv(int(m.rows), together)
		bytes += int(m.rows) * int(m.rowBytes)
	}
	blocks := l.vectorBlocks(turns, bytes, jobs)
	for i, m := range p.matrices[:p.count] {
		p.matrices[i].share = int32(roundUp(ceilDiv(int(m.rows), blocks), together))
	}
	p.lanes, p.ahead, p.counters = int32(lanes), int32(l.prefetchDistance()), l.ws.Counters
	p.input.noteAlignment()
	s := shape{grid: [3]int{blocks, jobs}, threads: rowThreads, shared: max(vectorShared(e, cols), p.router.shared())}
	launch(l, l.modules.serving(string(e), types), string(e), s, p)
}
