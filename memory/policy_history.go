package memory

import (
	"encoding/binary"
	"math"
)

const (
	remembered = 256 // tokens in a history
	voters     = 8   // the most similar of them, which predict the next
)

// A routeHistory is a ring of the experts that a layer's latest tokens used.
type routeHistory struct {
	used   [remembered][]int32
	usedBy [][remembered]byte // by expert, 1 for each token that used it
	newest int                // its place in the ring, where older tokens come after it
}

func (h *routeHistory) push(experts []int) {
	h.newest = (h.newest + remembered - 1) % remembered
	for _, e := range h.used[h.newest] {
		h.usedBy[e][h.newest] = 0
	}
	used := h.used[h.newest][:0]
	for _, e := range experts {
		used, h.usedBy[e][h.newest] = append(used, int32(e)), 1
	}
	h.used[h.newest] = used
}

// ago returns the experts of the token so many before the newest.
func (h *routeHistory) ago(tokens int) []int32 { return h.used[(h.newest+tokens)%remembered] }

// shared returns how many experts each token in the ring shares with the newest.
func (h *routeHistory) shared() (counts [remembered]byte) {
	order := binary.LittleEndian
	for _, e := range h.used[h.newest] {
		row := &h.usedBy[e]
		for i := 0; i <= remembered-8; i += 8 { // eight sums at once
			order.PutUint64(counts[i:], order.Uint64(counts[i:])+order.Uint64(row[i:]))
		}
	}
	return counts
}

// likeness scores past tokens by the experts they share with the present one, over the last few
// layers. It goes by how long ago a token was, and so need not know where one ends.
type likeness struct {
	scores [remembered]float32 // by tokens ago
	keep   float32             // of a score at each step
	best   [voters]int
}

// start makes a layer's evidence fade over a third of the layers.
func (s *likeness) start(layers int) {
	s.keep = float32(math.Exp(-3 / float64(layers)))
	for i := range s.best {
		s.best[i] = i + 1
	}
}

// nearest takes in a layer's newest token, and returns how long ago the most similar ones were.
func (s *likeness) nearest(h *routeHistory) []int {
	shared, keep, newest := h.shared(), s.keep, uint(h.newest)
	for ago := range uint(remembered) {
		s.scores[ago] = s.scores[ago]*keep + float32(shared[(newest+ago)%remembered]) + leastRate
	}
	// The last step's choice is seldom far off, so few tokens pass its lowest score.
	floor := float32(math.MaxFloat32)
	for _, ago := range s.best {
		floor = min(floor, s.scores[ago])
	}
	var top [voters]float32 // the scores of s.best, highest first
	for ago := 1; ago < remembered; ago++ {
		score := s.scores[ago]
		if score < floor || score <= top[voters-1] {
			continue
		}
		i := voters - 1
		for ; i > 0 && top[i-1] < score; i-- {
			top[i], s.best[i] = top[i-1], s.best[i-1]
		}
		top[i], s.best[i] = score, ago
	}
	return s.best[:]
}
