package cpu

import (
	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
)

type expertSpace struct {
	multiplier
	x, hidden         stage
	gates, ups, mixed perWorker
	jobs              []job
}

// expertSpace does not look at op.Groups, so every wave of a layer needs the same scratch.
func (b *backend) expertSpace(s *scratch, op *kernel.Experts) expertSpace {
	f, pairs := op.FFN, op.Tokens*op.TopK
	gate := f.Up.Type
	if f.Gated {
		gate = f.Gate.Type
	}
	return expertSpace{
		multiplier: b.takeMultiplier(s, max(f.Up.Cols, f.Down.Cols), op.Exact),
		x:          b.takeStage(s, min(pairs, stagedTokens), f.Up.Cols, op.Exact, gate, f.Up.Type),
		hidden:     b.takeStage(s, min(pairs, stagedTokens), f.Down.Cols, op.Exact, f.Down.Type),
		gates:      b.takePerWorker(s, min(pairs, batchTokens), bandRows),
		ups:        b.takePerWorker(s, min(pairs, batchTokens), bandRows),
		mixed:      b.takePerWorker(s, 1, bandRows),
		jobs:       take[job](s, min(pairs, stagedTokens)),
	}
}

// A job is one batch of a group's pairs.
type job struct {
	slot           device.Ptr
	first          int // its place in Experts.Pairs
	staged, tokens int // its place on the stages, and its size
}

// stagedExperts is as many jobs of an Experts as the stages hold.
type stagedExperts struct {
	expertSpace
	ffn          *kernel.FFN
	pairs        index
	in, out      grid
	topK, tokens int
}

// stagedExperts returns op with no jobs yet.
func (l launch) stagedExperts(op *kernel.Experts, pairs index, space expertSpace) stagedExperts {
	f := op.FFN
	space.jobs = space.jobs[:0]
	return stagedExperts{space, f, pairs, l.grid(op.X, op.Tokens, f.Up.Cols), l.grid(op.Out, op.Tokens*op.TopK, f.Down.Rows), op.TopK, 0}
}

// experts cuts each group into jobs by its own count alone, and runs a stageful at a time.
func (l launch) experts(op *kernel.Experts, pairs index, space expertSpace) {
	e := l.stagedExperts(op, pairs, space)
	for _, g := range op.Groups {
		batches := ceilDiv(g.Count, batchTokens)
		for i := range batches {
			lo, hi := share(i, batches, g.Count)
			if e.tokens+hi-lo > stagedTokens {
				l.runJobs(e)
				e.jobs, e.tokens = e.jobs[:0], 0
			}
			e.jobs = append(e.jobs, job{g.Slot, g.First + lo, e.tokens, hi - lo})
			e.tokens += hi - lo
		}
	}
	if e.tokens > 0 {
		l.runJobs(e)
	}
}

// runJobs takes the jobs through their experts, in three steps.
func (l launch) runJobs(e stagedExperts) {
	up, down := &e.ffn.Up, &e.ffn.Down
	each(l, e, len(e.jobs), e.tokens*up.Cols/4, launch.stageJob)
	eachBand(l, e, len(e.jobs), e.tokens, up.Rows, up.Cols, launch.expand)
	eachBand(l, e, len(e.jobs), e.tokens, down.Rows, down.Cols, launch.contract)
}

func (l launch) stageJob(e stagedExperts, i, _ int) {
	j := e.jobs[i]
	for t := range j.tokens {
		l.put(e.x.batch(j.staged, j.tokens), t, 0, e.in.row(e.pairs.at(j.first+t)/e.topK))
	}
}

// expand computes a band of a job's hidden activations.
func (l launch) expand(e stagedExperts, b band, worker int) {
	f, j := e.ffn, e.jobs[b.batch]
	project := func(p kernel.Projection, room perWorker) grid {
		return e.multiply(room.of(worker), e.x.batch(j.staged, j.tokens), l.matrix(p.At(j.slot)).rowRange(b.lo, b.hi), worker)
	}
	var gates grid
	if f.Gated {
		gates = project(f.Gate, e.gates)
	}
	ups, mixed := project(f.Up, e.ups), e.mixed.of(worker).row(0)[:b.hi-b.lo]
	for t := range ups.rows {
		if f.Gated {
			l.apply(f.Activation, mixed, gates.row(t), ups.row(t))
		} else {
			l.apply(f.Activation, mixed, ups.row(t), nil)
		}
		l.put(e.hidden.batch(j.staged, j.tokens), t, b.lo, mixed)
	}
}

// contract computes a band of a job's results.
func (l launch) contract(e stagedExperts, b band, worker int) {
	j := e.jobs[b.batch]
	down := l.matrix(e.ffn.Down.At(j.slot)).rowRange(b.lo, b.hi)
	results := e.multiply(e.ups.of(worker), e.hidden.batch(j.staged, j.tokens), down, worker)
	for t := range results.rows {
		copy(e.out.row(e.pairs.at(j.first + t))[b.lo:], results.row(t))
	}
}

func (l launch) combine(op *kernel.Combine) {
	ranges(l, op, op.Tokens, (op.TopK+1)*op.Width/4, func(l launch, op *kernel.Combine, lo, hi, _ int) {
		for t := lo; t < hi; t++ {
			l.combineToken(op, t)
		}
	})
}

func (l launch) combineToken(op *kernel.Combine, t int) {
	sum, weight := l.grid(op.Out, op.Tokens, op.Width).rowRange(t, t+1), factors{data: one}
	if weights := l.floats(op.Weights, op.Tokens*op.TopK); weights != nil {
		weight = single(weights[t*op.TopK:]).factors()
	}
	if op.TopK > 0 {
		l.mix(sum, 0, weight, l.grid(op.Results, op.Tokens*op.TopK, op.Width).rowRange(t*op.TopK, (t+1)*op.TopK))
	} else {
		clear(sum.row(0))
	}
	if op.Shared == 0 {
		return
	}
	gate := float32(1)
	if op.SharedGate != 0 {
		gate = sigmoid(l.floats(op.SharedGate, op.Tokens)[t])
	}
	for i, v := range l.grid(op.Shared, op.Tokens, op.Width).row(t) {
		sum.data[i] += gate * v
	}
}
