package cuda

import (
	"math"

	"github.com/sluice/sluice/device"
)

// routerKernel is the vector product of floats that also routes.
const routerKernel = "vector_router"

// vectorParams is VectorProduct in vector.cuh.
type vectorParams struct {
	input                                  input
	matrices                               [maxMatrices]matrix
	jobSize, units, teamSize, teams, ahead int32
	staged, rehearses                      int32
	router                                 router
	counters                               device.Ptr
	dispatch                               dispatchParams
	cached                                 deviceJobs
	work                                   work
	jobs                                   [vectorJobs]job
}

// used returns the matrices that have been added.
func (p *vectorParams) used() []matrix {
	n := 0
	for n < maxMatrices && p.matrices[n].rows > 0 {
		n++
	}
	return p.matrices[:n]
}

func (p *vectorParams) add(m matrix) { p.matrices[len(p.used())] = m }

// vectorShared returns the shared memory in which an engine holds an input row.
func vectorShared(e engine, cols int) int {
	if e == vectorBytes {
		return roundUp(cols, 128) / 32 * (32 + 16)
	}
	return roundUp(cols, 128) * 4
}

func (b *backend) fitsVector(e engine, cols, jobSize int) bool {
	const static = 17 << 10 // the partial sums, and a little more
	return jobSize*vectorShared(e, cols)+static <= b.info.MaxShared
}

// jobSize returns how many of the tokens one block may take past the weights together.
func (b *backend) jobSize(tokens int, e engine, cols int) int {
	const together = 4 // in vector_bytes_4
	if tokens > 1 && e == vectorBytes && b.fitsVector(e, cols, together) {
		return together
	}
	return 1
}

// vectorBlocks returns how many blocks share the weights, of so many bytes, of each of the jobs.
func (b *backend) vectorBlocks(bytes, jobs int, experts bool) int {
	// One block on each multiprocessor leaves room for the next kernel to start and prefetch. Long
	// work gains more from a second block of its own.
	const longWork, longestShare = 60 << 10, 160 << 10
	blocks := b.info.Processors
	if bytes*jobs > blocks*longWork {
		blocks *= 2
	}
	if experts { // some of these jobs may be empty, and the others differ in length
		return max(blocks/jobs, ceilDiv(bytes, longestShare))
	}
	return blocks / jobs
}

// turnsAhead keeps what all blocks have prefetched well inside L2.
func (b *backend) turnsAhead() int {
	if b.overlaps() {
		return 6
	}
	return 2
}

// divide shares out the rows among about so many blocks, in whole turns of so many rows, and returns
// how many blocks that takes. All get about the same bytes, and the fewest that will do.
func (p *vectorParams) divide(blocks, turn int) int {
	matrices, shortest := p.used(), math.MaxInt
	for _, m := range matrices {
		shortest = min(shortest, turn*int(m.rowBytes))
	}
	for turns := ceilDiv(p.bytes(), max(1, blocks)*shortest); ; turns += max(1, turns/16) {
		taken := 0
		for i := range matrices {
			m := &matrices[i]
			share := turn * max(1, turns*shortest/(turn*int(m.rowBytes)))
			m.blocks, m.share = int32(ceilDiv(int(m.rows), share)), int32(share)
			taken += int(m.blocks)
		}
		if taken <= max(blocks, len(matrices)) {
			return taken
		}
	}
}

// bytes returns the size of the matrices.
func (p *vectorParams) bytes() (n int) {
	for _, m := range p.used() {
		n += int(m.rows) * int(m.rowBytes)
	}
	return n
}

// vector launches the product that p describes, for so many jobs.
func (l *lowering) vector(e engine, p *vectorParams, jobs int) {
	if l.sizing {
		return
	}
	cols, name := int(p.input.width), string(e)
	p.layOut(e, cols, l.turnsAhead())
	p.counters = l.ws.Counters
	p.input.noteAlignment()
	turn, early := int(p.teams), l.overlaps() && p.work.tokens == 1
	switch {
	case p.jobSize > 1:
		name += "_4"
	case p.router.ids != 0: // half turns spread its few rows over more multiprocessors
		name, turn, p.rehearses = routerKernel, ceilDiv(turn, 2), flag(early)
	}

	var types typeSet
	for _, m := range p.used() {
		types |= setOf(m.format)
	}
	blocks := p.divide(l.vectorBlocks(p.bytes(), jobs, p.work.tokens == 0), turn)
	jobs += int(p.cached.collects)
	s := shape{grid: [3]int{blocks, jobs}, threads: rowThreads, shared: max(int(p.jobSize)*vectorShared(e, cols), p.router.shared())}
	// A product that follows the experts' starts too late to gain from staging its weights.
	if room := p.shareBytes(); e == vectorBytes && early && p.input.stages&combined == 0 && s.shared+room <= l.info.MaxShared/3 {
		p.staged = int32(s.shared)
		s.shared += room
	}
	launch(l, l.modules.serving(string(e), types), name, s, p)
}

// shareBytes returns the most that a block's weights take, in whole aligned chunks of 16 bytes.
func (p *vectorParams) shareBytes() (most int) {
	for _, m := range p.used() {
		most = max(most, roundUp(int(m.share)*int(m.rowBytes)+15, 16))
	}
	return most
}

// layOut says how the threads of a block share its rows.
func (p *vectorParams) layOut(e engine, cols, turnsAhead int) {
	if e == vectorBytes {
		const lanes, run = 8, 4     // LANES, and the rows of a warp
		const aheadBytes = 64 << 10 // with more for each block, L2 drops lines before they are read
		p.teams, p.ahead = run, min(2*rowThreads/lanes, aheadBytes/p.matrices[0].rowBytes)
		return
	}
	p.units = int32(ceilDiv(cols, 16))
	p.teamSize = min(p.units, rowThreads)
	p.teams = rowThreads / p.teamSize
	p.ahead = p.teams * int32(turnsAhead)
}
