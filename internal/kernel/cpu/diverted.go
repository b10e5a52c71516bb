package cpu

import (
	"runtime"
	"slices"
	"sync/atomic"
	"time"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/internal/sys/spin"
)

// Diverted computes the experts that another device has left to the CPU, and is waiting for.
//
// They take some tens of microseconds, so a barrier between their two products would idle the workers
// for much of that. Instead both are one loop. A worker that gets a band of a down matrix too early
// reads its weights into its cache meanwhile.
type Diverted struct {
	launch launch

	// These are kept from one run to the next, for their memory.
	ffns    []*kernel.FFN // by job
	pending []countdown   // by job, its bands of gate and up that are not done
}

type countdown struct {
	atomic.Int32
	_ [cacheLine]byte
}

// NewDiverted returns a Diverted for a host with so many workers, which must start a loop's tasks in order.
func NewDiverted(h device.Host, workers int) *Diverted {
	return &Diverted{launch: launch{&backend{available()[0], workers}, h, new(sharedLoops)}}
}

// Scratch returns the bytes of scratch that Run needs.
func (d *Diverted) Scratch(op *kernel.Experts) int { return d.launch.scratchBytes(op) }

// Run computes op, but finds the expert of each group by an FFN of its own, since a file does not keep
// an expert's parts together.
func (d *Diverted) Run(op *kernel.Experts, ffns []kernel.FFN, memory []byte) {
	l := d.launch
	e := l.stagedExperts(op, l.index(op.Pairs, op.Tokens*op.TopK), l.expertSpace(&scratch{memory: memory}, op))
	d.ffns = d.ffns[:0]
	for i, g := range op.Groups {
		for done := 0; done < g.Count; done += batchTokens {
			n := min(g.Count-done, batchTokens)
			if e.tokens+n > stagedTokens {
				d.runJobs(e)
				e.jobs, e.tokens, d.ffns = e.jobs[:0], 0, d.ffns[:0]
			}
			e.jobs, d.ffns = append(e.jobs, job{g.Slot, g.First + done, e.tokens, n}), append(d.ffns, &ffns[i])
			e.tokens += n
		}
	}
	d.runJobs(e)
}

// A divertedLoop has a task for each band of the jobs' gate and up, and then for each of their down.
type divertedLoop struct {
	*Diverted
	experts  stagedExperts
	up, down banding
}

// A banding cuts the rows of a matrix into so many bands of one size.
type banding struct{ rows, size, bands int }

func newBanding(rows, size int) banding {
	size = min(roundUp(size, panelRows), bandRows)
	return banding{rows, size, ceilDiv(rows, size)}
}

func (b banding) band(task int) band {
	lo := task % b.bands * b.size
	return band{task / b.bands, lo, min(lo+b.size, b.rows)}
}

func (d *Diverted) runJobs(e stagedExperts) {
	l, jobs, up, down := d.launch, len(e.jobs), &e.ffn.Up, &e.ffn.Down
	p := divertedLoop{
		d, e,
		newBanding(up.Rows, ceilDiv(jobs*up.Rows, 8*l.workers)),
		newBanding(down.Rows, ceilDiv(down.Rows, l.workers)), // the rows are short, and each band starts cold
	}
	d.pending = slices.Grow(d.pending[:0], jobs)[:jobs]
	for i := range d.pending {
		d.pending[i].Store(int32(p.up.bands))
	}
	each(l, e, jobs, e.tokens*up.Cols/4, launch.stageJob)
	spread(l, p, jobs*(p.up.bands+p.down.bands), e.tokens*up.Rows*up.Cols/fmaShare)
}

func (p divertedLoop) do(l launch, task, worker int) {
	e := p.experts
	if ups := len(e.jobs) * p.up.bands; task >= ups {
		b := p.down.band(task - ups)
		e.ffn = p.ffns[b.batch]
		p.pending[b.batch].await(l.matrix(e.ffn.Down.At(e.jobs[b.batch].slot)).rowRange(b.lo, b.hi))
		l.contract(e, b, worker)
		return
	}
	b := p.up.band(task)
	defer p.pending[b.batch].Add(-1) // a panic must leave nobody waiting
	e.ffn = p.ffns[b.batch]
	l.expand(e, b, worker)
}

// await returns once the count is zero. Meanwhile it reads w, in the two halves that a product streams.
func (c *countdown) await(w matrix) {
	const stride, patience = 1024, 100 * time.Microsecond
	over, half := func() bool { return c.Load() == 0 }, w.rows/2*w.stride
	for at := 0; at+stride <= half && !over(); at += stride {
		touch(w.data[at:][:stride])
		touch(w.data[half+at:][:stride])
	}
	for !spin.Until(patience, over) {
		runtime.Gosched() // whoever has the last band may be waiting for a thread
	}
}

// touch brings b into the cache. Its result keeps the compiler from dropping the loads.
//
//go:noinline
func touch(b []byte) (bits byte) { //nolint:unparam // see above
	for i := 0; i < len(b); i += cacheLine {
		bits |= b[i]
	}
	return bits
}
