package kerneltest

import (
	"fmt"
	"math"

	"github.com/sluice/sluice/internal/kernel"
)

var routings = []kernel.Routing{
	{Experts: 12, TopK: 2, Normalize: true, Scale: 1},
	{Experts: 256, TopK: 8, Scoring: kernel.SigmoidScores, Normalize: true, Scale: 2.5, Groups: 8, TopGroups: 4, GroupBest: 2},
	{Experts: 512, TopK: 10, Normalize: true, Scale: 1},
	{Experts: 128, TopK: 8, Normalize: true, Scale: 1},
	{Experts: 64, TopK: 8, Scale: 1},
	{Experts: 60, TopK: 4, Scale: 16, Groups: 5, TopGroups: 2, GroupBest: 1},
	{Experts: 37, TopK: 37, Scoring: kernel.SigmoidScores, Scale: 0.5},
	{Experts: 200, TopK: 6, Scoring: kernel.SigmoidScores, Scale: 1, Groups: 100, TopGroups: 3, GroupBest: 2},
	{Experts: 256, TopK: 6, Scoring: kernel.SqrtSoftplusScores, Normalize: true, Scale: 1.5},
	{Experts: 1, TopK: 1, Scale: 1},
	{Experts: kernel.MaxExperts, TopK: kernel.MaxTopK, Normalize: true, Scale: 1},
}

func routingName(g kernel.Routing) string {
	return fmt.Sprint(g.TopK, "of", g.Experts, flag(g.Scoring == kernel.SigmoidScores, "sigmoid"),
		flag(g.Scoring == kernel.SqrtSoftplusScores, "softplus"), flag(g.Groups > 1, "groups"))
}

// logits returns values on a grid, so that two of them either tie or are far apart, and no rounding
// can change their order.
func (r *Rig) logits(n int, step float64) []float32 {
	return generate(n, func(int) float32 { return float32(math.Round(r.rng.NormFloat64()*1.5/step) * step) })
}

func runRoute(r *Rig, g kernel.Routing, logits []float32, biased bool) {
	tokens := len(logits) / g.Experts
	biasSize := float32(1)
	if g.Scoring == kernel.SoftmaxScores {
		biasSize /= float32(g.Experts)
	}
	r.Run(&kernel.Route{
		Routing: g, Logits: r.Floats(logits), SelectionBias: r.optional(biased, g.Experts, biasSize),
		ExpertScales: r.optional(biased, g.Experts, 1),
		IDs:          r.output(tokens, g.TopK, exactly), Weights: r.output(tokens, g.TopK, summed.withGaps()), Tokens: tokens,
	})
}

func route(s suite) {
	for i, g := range routings {
		name := routingName(g) + "/"
		for _, tokens := range []int{1, 2, 7, 33, 200} {
			biased := tokens == 2 || tokens == 7
			s.check(i < 3 && tokens < 3, name+shape(tokens)+flag(biased, "bias"), func(r *Rig) {
				runRoute(r, g, r.logits(tokens*g.Experts, 1.0/256), biased)
			})
		}
		s.check(thorough, name+"ties", func(r *Rig) {
			runRoute(r, g, append(r.logits(6*g.Experts, 2), make([]float32, g.Experts)...), false)
		})
		for _, odd := range []float32{nan, inf, -inf, 1e30} {
			s.check(i < 2, fmt.Sprint(name, odd), func(r *Rig) {
				// The odd value is in a token's first place, then in every third, then everywhere.
				logits := r.logits(3*g.Experts, 1.0/256)
				for t, stride := range []int{g.Experts, 3, 1} {
					for e := 0; e < g.Experts; e += stride {
						logits[t*g.Experts+e] = odd
					}
				}
				runRoute(r, g, logits, false)
			})
		}
	}
}

func routeBack(s suite) {
	for i, g := range routings {
		for _, tokens := range []int{1, 33} {
			s.check(i < 2, routingName(g)+"/"+shape(tokens), func(r *Rig) {
				var ids []int32
				for range tokens {
					ids = append(ids, r.shuffled(g.Experts)[:g.TopK]...)
				}
				r.Run(&kernel.RouteBack{
					Routing: g, Logits: r.Normal(tokens*g.Experts, 1), IDs: r.Ints(ids), Grad: r.Normal(tokens*g.TopK, 1),
					ExpertScales: r.optional(tokens > 1, g.Experts, 0.5),
					Out:          r.output(tokens, g.Experts, summed.above(0.5/float64(g.Experts))), Tokens: tokens,
				})
			})
		}
	}
}

func keepColumns(s suite) {
	for _, c := range [][3]int{{1, 256, 6}, {70, 9, 3}} {
		s.check(essential, shape(c[0], c[1], c[2]), func(r *Rig) {
			columns := generate(c[0]*c[2], func(int) float32 { return float32(r.rng.IntN(c[1]+2) - 1) })
			r.Run(&kernel.KeepColumns{
				X: r.Normal(c[0]*c[1], 1), Columns: r.Floats(columns), Out: r.output(c[0], c[1], exactly), Rows: c[0], Width: c[1], Count: c[2],
			})
		})
	}
}
