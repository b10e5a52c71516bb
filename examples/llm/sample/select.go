package sample

import (
	"cmp"
	"math"
	"slices"
)

// A candidate is a token with its logit and, once weighed, its weight.
type candidate struct {
	id    int32
	value float32
}

func (c candidate) outranks(d candidate) bool {
	return c.value > d.value || c.value == d.value && c.id < d.id
}

func byRank(a, b candidate) int {
	return cmp.Or(cmp.Compare(b.value, a.value), cmp.Compare(a.id, b.id))
}

// gather makes candidates of the n best tokens, and perhaps some more. Whenever it has 2n it keeps
// the better half, and from then on skips what could not join them.
func (s *Sampler) gather(logits []float32, n int) error {
	kept, floor := s.candidates[:0], ruledOut
	for id := 0; id < len(logits); id++ {
		if logits[id] <= floor {
			id = above(logits, id, floor) - 1
			continue
		}
		if !(logits[id] <= math.MaxFloat32) {
			return brokenLogit(id, logits[id])
		}
		if kept = append(kept, candidate{int32(id), logits[id]}); len(kept)/2 == n {
			kept = topK(kept, n)
			floor = kept[n-1].value
		}
	}
	s.candidates = kept
	return nil
}

// above returns the first index from i on whose logit is over floor or NaN, or
// len(logits). Nearly all of a choice's time is spent here, hence the unrolling.
func above(logits []float32, i int, floor float32) int {
	for ; i+8 <= len(logits); i += 8 {
		v := (*[8]float32)(logits[i : i+8])
		if v[0] <= floor && v[1] <= floor && v[2] <= floor && v[3] <= floor &&
			v[4] <= floor && v[5] <= floor && v[6] <= floor && v[7] <= floor {
			continue
		}
		break
	}
	for i < len(logits) && logits[i] <= floor {
		i++
	}
	return i
}

// topK returns the k best candidates, with the least of them last.
func topK(candidates []candidate, k int) []candidate {
	return head(candidates, func(count int, _ float64) bool { return count >= k })
}

// topP returns the fewest candidates that hold the share p of total, and their
// own total.
func topP(candidates []candidate, total, p float64) ([]candidate, float64) {
	// All that are lighter than this together weigh less than what is dropped.
	light := (1 - p) * total / float64(len(candidates))
	heavy := slices.DeleteFunc(candidates, func(c candidate) bool { return float64(c.value) < light })
	kept := head(heavy, func(_ int, weight float64) bool { return weight >= p*total })
	return kept, sum(kept)
}

// head moves to the front, and returns, the fewest best candidates that are
// enough, with the least of them last; or all, if they are not. It is quickselect.
func head(c []candidate, enough func(count int, weight float64) bool) []candidate {
	taken, weight := 0, 0.0 // c[:taken] are the best, and are not enough
	for end := len(c); taken < end; {
		pivot := taken + partition(c[taken:end])
		better := weight + sum(c[taken:pivot])
		switch with := better + float64(c[pivot].value); {
		case !enough(pivot+1, with):
			taken, weight = pivot+1, with
		case pivot > taken && enough(pivot, better):
			end = pivot
		default:
			return c[:pivot+1]
		}
	}
	return c[:taken]
}

// partition puts one candidate in its place by rank, and returns that place.
func partition(c []candidate) int {
	last := len(c) - 1
	pick := int(uint64(len(c)) * 0x9E3779B97F4A7C15 >> 33 % uint64(len(c))) // scattered, whatever the order
	c[pick], c[last] = c[last], c[pick]
	place := 0
	for i := range last {
		if c[i].outranks(c[last]) {
			c[i], c[place] = c[place], c[i]
			place++
		}
	}
	c[place], c[last] = c[last], c[place]
	return place
}

func sum(candidates []candidate) (total float64) {
	for _, c := range candidates {
		total += float64(c.value)
	}
	return total
}
