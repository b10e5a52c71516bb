package sample

import (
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

// topK returns the k best tokens, in no order. Whenever it has gathered 2k it
// keeps the better half, and from then on skips what could not join them.
func (s *Sampler) topK(logits []float32) []candidate {
	k := s.config.TopK
	if k == 0 || k >= len(logits) {
		s.candidates = slices.Grow(s.candidates[:0], len(logits))[:len(logits)]
		for id, logit := range logits {
			s.candidates[id] = candidate{int32(id), logit}
		}
		return s.candidates
	}
	enough := func(count int, _ float64) bool { return count >= k }
	kept, floor := s.candidates[:0], float32(math.Inf(-1))
	for id := above(logits, 0, floor); id < len(logits); id = above(logits, id+1, floor) {
		if kept = append(kept, candidate{int32(id), logits[id]}); len(kept) == 2*k {
			kept = head(kept, enough)
			floor = kept[k-1].value
		}
	}
	s.candidates = kept
	return head(kept, enough)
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
