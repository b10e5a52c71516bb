package sample

import (
	"math"
	"slices"
)

// A Logprob is a token with the natural logarithm of its probability.
type Logprob struct {
	ID      int
	Logprob float64
}

// Logprobs returns that of a token under the softmax of logits, and those of the n likeliest tokens, best
// first. The logits are such as [Sampler.Next] accepts.
func Logprobs(logits []float32, id, n int) (logprob float64, top []Logprob) {
	var s Sampler
	if s.gather(logits, max(n, 1)) != nil || len(s.candidates) == 0 {
		return math.NaN(), nil
	}
	best := topK(s.candidates, max(n, 1))
	slices.SortFunc(best, byRank)
	highest, total := float64(best[0].value), 0.0
	for _, logit := range logits {
		total += exp2((float64(logit) - highest) * math.Log2E)
	}
	of := func(logit float32) float64 { return float64(logit) - highest - math.Log(total) }
	for _, c := range best[:min(n, len(best))] {
		top = append(top, Logprob{int(c.id), of(c.value)})
	}
	return of(logits[id]), top
}
