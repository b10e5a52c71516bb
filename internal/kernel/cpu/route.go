package cpu

import (
	"math"
	"slices"

	"github.com/sluice/sluice/internal/kernel"
)

// routeSpace has a row for a token's scores, one for their ranks, and one for its groups' ranks.
func (b *backend) routeSpace(s *scratch, r kernel.Routing) perWorker {
	return b.takePerWorker(s, 3, r.Experts)
}

func (l launch) route(op *kernel.Route, space perWorker) {
	cost := op.Routing.Experts * (expCost + op.Routing.TopK)
	ranges(l, with(op, space), op.Tokens, cost, func(l launch, a spaced[kernel.Route, perWorker], lo, hi, worker int) {
		op, r, room := a.op, a.op.Routing, a.space.of(worker)
		logits, bias := l.grid(op.Logits, op.Tokens, r.Experts), l.floats(op.SelectionBias, r.Experts)
		ids, weights := l.index(op.IDs, op.Tokens*r.TopK), l.grid(op.Weights, op.Tokens, r.TopK)
		scores, ranks := room.row(0), room.row(1)
		for t := lo; t < hi; t++ {
			score(r.Scoring, scores, logits.row(t))
			rank(ranks, scores, bias)
			if r.Groups > 1 {
				dropGroups(r, ranks, room.row(2)[:r.Groups])
			}
			chosen := weights.row(t)
			for k := range chosen {
				expert := takeBest(ranks)
				ids[t*r.TopK+k], chosen[k] = int32(expert), scores[expert]
			}
			weigh(r, chosen)
			scaleByExpert(chosen, ids[t*r.TopK:], l.floats(op.ExpertScales, r.Experts))
		}
	})
}

// score uses no assembly, so that near ties fall the same way with every instruction set.
func score(scoring kernel.Scoring, scores, logits []float32) {
	switch scoring {
	case kernel.SigmoidScores:
		for e, logit := range logits {
			scores[e] = sigmoid(logit)
		}
	case kernel.SqrtSoftplusScores:
		for e, logit := range logits {
			x := float64(logit)
			scores[e] = float32(math.Sqrt(max(x, 0) + math.Log1p(math.Exp(-math.Abs(x)))))
		}
	case kernel.SoftmaxScores:
		copy(scores, logits)
		plain{}.scaleBy(scores, 1/plain{}.exps(scores, slices.Max(scores)))
	}
}

// Ranks are ordered as numbers are, except that NaN is below every number, and dropped below that.
var (
	nan     = float32(math.NaN())
	dropped = math.Float32frombits(droppedBits)
)

const droppedBits = 0xffffffff // a NaN that rank never makes

// order maps ranks to integers that compare as the ranks do.
func order(rank float32) int32 {
	bits := math.Float32bits(rank)
	switch {
	case bits == droppedBits:
		return math.MinInt32
	case rank != rank:
		return math.MinInt32 + 1
	case rank < 0:
		return -int32(bits << 1 >> 1)
	}
	return int32(bits << 1 >> 1)
}

func rank(ranks, scores, bias []float32) {
	for e, r := range scores {
		if bias != nil {
			r += bias[e]
		}
		if r != r {
			r = nan
		}
		ranks[e] = r
	}
}

// best returns the first place of the best rank.
func best(ranks []float32) int {
	at, top := 0, order(ranks[0])
	for i, r := range ranks {
		if o := order(r); o > top {
			at, top = i, o
		}
	}
	return at
}

// takeBest is best, and puts that place out of the running.
func takeBest(ranks []float32) int {
	at := best(ranks)
	ranks[at] = dropped
	return at
}

// dropGroups puts the experts of all but the best groups out of the running.
func dropGroups(r kernel.Routing, ranks, worths []float32) {
	size := r.Experts / r.Groups
	for g := range worths {
		members := ranks[g*size:][:size]
		at := best(members)
		first := members[at]
		worths[g] = first
		if r.GroupBest > 1 {
			members[at] = dropped
			worths[g] += members[best(members)]
			members[at] = first
		}
	}
	for range r.TopGroups {
		takeBest(worths)
	}
	for e := range ranks {
		if math.Float32bits(worths[e/size]) != droppedBits {
			ranks[e] = dropped
		}
	}
}

const routeEps = 1e-20

// weigh turns the chosen experts' scores into their weights.
func weigh(r kernel.Routing, chosen []float32) {
	sum := float32(1)
	if r.Normalize {
		sum = 0
		for _, s := range chosen {
			sum += s
		}
		sum += routeEps
	}
	for k, s := range chosen {
		chosen[k] = s / sum * r.Scale
	}
}

// scaleByExpert multiplies a value for each chosen expert by that expert's scale, if there are any.
func scaleByExpert(chosen []float32, ids index, scales []float32) {
	for k := 0; k < len(chosen) && scales != nil; k++ {
		chosen[k] *= scales[ids[k]]
	}
}

func (l launch) routeBack(op *kernel.RouteBack, space perWorker) {
	cost := op.Routing.Experts * expCost
	ranges(l, with(op, space), op.Tokens, cost, func(l launch, a spaced[kernel.RouteBack, perWorker], lo, hi, worker int) {
		op, r, scores := a.op, a.op.Routing, a.space.of(worker).row(0)
		logits, out := l.grid(op.Logits, op.Tokens, r.Experts), l.grid(op.Out, op.Tokens, r.Experts)
		ids, grads := l.index(op.IDs, op.Tokens*r.TopK), l.grid(op.Grad, op.Tokens, r.TopK)
		for t := lo; t < hi; t++ {
			score(r.Scoring, scores, logits.row(t))
			chosen, grad := ids[t*r.TopK:][:r.TopK], a.space.of(worker).row(1)[:r.TopK]
			copy(grad, grads.row(t))
			scaleByExpert(grad, chosen, l.floats(op.ExpertScales, r.Experts))
			weighBack(r, out.row(t), scores, chosen, grad)
			scoreBack(r.Scoring, out.row(t), scores)
		}
	})
}

// weighBack sets out to the gradient of all scores, given that of the chosen experts' weights.
func weighBack(r kernel.Routing, out, scores []float32, ids index, grad []float32) {
	sum, mean := 1.0, 0.0
	if r.Normalize {
		sum = routeEps
		for k, e := range ids {
			sum += float64(scores[e])
			mean += float64(scores[e]) * float64(grad[k])
		}
		mean /= sum
	}
	clear(out)
	for k, e := range ids {
		out[e] += r.Scale * float32((float64(grad[k])-mean)/sum)
	}
}

// scoreBack turns the gradient of the scores into that of the logits.
func scoreBack(scoring kernel.Scoring, grad, scores []float32) {
	switch scoring {
	case kernel.SigmoidScores:
		for e, s := range scores {
			grad[e] *= s * (1 - s)
		}
	case kernel.SqrtSoftplusScores:
		for e, s := range scores { // the logit's sigmoid is 1 − exp(−s²)
			grad[e] *= float32(-math.Expm1(-float64(s*s))) / max(2*s, routeEps)
		}
	case kernel.SoftmaxScores:
		mean := plain{}.dot(grad, scores)
		for e, s := range scores {
			grad[e] = s * (grad[e] - mean)
		}
	}
}

func (l launch) keepColumns(op *kernel.KeepColumns) {
	ranges(l, op, op.Rows, op.Width*op.Count, func(l launch, op *kernel.KeepColumns, lo, hi, _ int) {
		x, out, columns := l.grid(op.X, op.Rows, op.Width), l.grid(op.Out, op.Rows, op.Width), l.grid(op.Columns, op.Rows, op.Count)
		for t := lo; t < hi; t++ {
			for i, value := range x.row(t) {
				if !slices.Contains(columns.row(t), float32(i)) {
					value = float32(math.Inf(-1))
				}
				out.row(t)[i] = value
			}
		}
	})
}
