package cpu

import (
	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
)

type expertSpace struct {
	multiplier
	x, hidden         stage
	gates, ups, mixed perWorker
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
	}
}

// A job is one batch of a group's pairs.
type job struct {
	slot      device.Ptr
	first     int // its place in Experts.Pairs
	x, hidden batch
}

// experts cuts each group into jobs by its own count alone, and runs a stageful at a time.
func (l launch) experts(op *kernel.Experts, pairs index, space expertSpace) {
	jobs, staged := make([]job, 0, len(op.Groups)), 0
	for _, g := range op.Groups {
		batches := ceilDiv(g.Count, batchTokens)
		for i := range batches {
			lo, hi := share(i, batches, g.Count)
			if staged+hi-lo > stagedTokens {
				l.runJobs(op, pairs, jobs, staged, &space)
				jobs, staged = jobs[:0], 0
			}
			jobs = append(jobs, job{g.Slot, g.First + lo, space.x.batch(staged, hi-lo), space.hidden.batch(staged, hi-lo)})
			staged += hi - lo
		}
	}
	if staged > 0 {
		l.runJobs(op, pairs, jobs, staged, &space)
	}
}

// runJobs takes jobs with the given tokens in all through their experts, in three steps.
func (l launch) runJobs(op *kernel.Experts, pairs index, jobs []job, tokens int, space *expertSpace) {
	f := op.FFN
	x, out := l.grid(op.X, op.Tokens, f.Up.Cols), l.grid(op.Out, op.Tokens*op.TopK, f.Down.Rows)
	l.each(len(jobs), tokens*x.cols/4, func(i, _ int) {
		j := &jobs[i]
		for t := range j.x.tokens {
			l.put(j.x, t, 0, x.row(pairs.at(j.first+t)/op.TopK))
		}
	})
	l.eachBand(len(jobs), tokens, f.Up.Rows, f.Up.Cols, func(i, lo, hi, worker int) {
		l.expand(f, &jobs[i], lo, hi, space, worker)
	})
	l.eachBand(len(jobs), tokens, f.Down.Rows, f.Down.Cols, func(i, lo, hi, worker int) {
		j := &jobs[i]
		results := space.multiply(space.ups.of(worker), j.hidden, l.matrix(f.Down.At(j.slot)).rowRange(lo, hi), worker)
		for t := range results.rows {
			copy(out.row(pairs.at(j.first + t))[lo:], results.row(t))
		}
	})
}

// expand computes columns [lo, hi) of a job's hidden activations.
func (l launch) expand(f *kernel.FFN, j *job, lo, hi int, space *expertSpace, worker int) {
	project := func(p kernel.Projection, room perWorker) grid {
		return space.multiply(room.of(worker), j.x, l.matrix(p.At(j.slot)).rowRange(lo, hi), worker)
	}
	var gates grid
	if f.Gated {
		gates = project(f.Gate, space.gates)
	}
	ups, mixed := project(f.Up, space.ups), space.mixed.of(worker).row(0)[:hi-lo]
	for t := range ups.rows {
		if f.Gated {
			l.apply(f.Activation, mixed, gates.row(t), ups.row(t))
		} else {
			l.apply(f.Activation, mixed, ups.row(t), nil)
		}
		l.put(j.hidden, t, lo, mixed)
	}
}

func (l launch) combine(op *kernel.Combine) {
	results, out := l.grid(op.Results, op.Tokens*op.TopK, op.Width), l.grid(op.Out, op.Tokens, op.Width)
	weights := l.floats(op.Weights, op.Tokens*op.TopK)
	shared, gates := l.grid(op.Shared, op.Tokens, op.Width), l.floats(op.SharedGate, op.Tokens)
	l.eachRow(op.Tokens, (op.TopK+1)*op.Width/4, func(t int) {
		sum, weight := out.rowRange(t, t+1), factors{data: one}
		if weights != nil {
			weight = single(weights[t*op.TopK:]).factors()
		}
		if op.TopK > 0 {
			l.mix(sum, 0, weight, results.rowRange(t*op.TopK, (t+1)*op.TopK))
		} else {
			clear(sum.row(0))
		}
		if shared.data == nil {
			return
		}
		gate := float32(1)
		if gates != nil {
			gate = sigmoid(gates[t])
		}
		for i, v := range shared.row(t) {
			sum.data[i] += gate * v
		}
	})
}
