package cpu

import (
	"math"

	"github.com/sluice/sluice/internal/kernel"
)

type selectSpace struct {
	scores perWorker // of all groups
	dots   perWorker // of each head with the keys of one page
}

func (b *backend) selectSpace(s *scratch, op *kernel.Select) selectSpace {
	return selectSpace{b.takePerWorker(s, 1, op.Batch.Length/op.GroupSize+1), b.takePerWorker(s, op.Heads, op.PageRows())}
}

// groupKeys returns the keys of a group and of the later ones that end in the same page.
func (l launch) groupKeys(op *kernel.Select, s *kernel.Span, group int) grid {
	last := (group+1)*op.GroupSize - 1
	first, more := last%kernel.PageTokens/op.GroupSize, (kernel.PageTokens-1-last%kernel.PageTokens)/op.GroupSize
	return l.grid(l.pageAt(s, last).Add(op.Offset), op.PageRows(), op.Dim).rowRange(first, first+1+more)
}

func (l launch) selectGroups(op *kernel.Select, space selectSpace) {
	spans, k := l.spans(op.Batch), l.grid(op.K, op.Tokens, op.Dim)
	for i := range spans {
		s := &spans[i]
		for group := int(s.Past) / op.GroupSize; group < int(s.Past+s.Rows)/op.GroupSize; group++ {
			copy(l.groupKeys(op, s, group).row(0), k.row(int(s.First-s.Past)+(group+1)*op.GroupSize-1))
		}
	}
	cost := op.Batch.Length / op.GroupSize * op.Heads * op.Dim / fmaShare
	ranges(l, with(op, space), len(spans)*op.Batch.Rows, cost, func(l launch, a spaced[kernel.Select, selectSpace], lo, hi, worker int) {
		for i, op := lo, a.op; i < hi; i++ {
			if s, row := &l.spans(op.Batch)[i/op.Batch.Rows], i%op.Batch.Rows; row < int(s.Rows) {
				l.selectRow(op, s, row, a.space.scores.of(worker).row(0), a.space.dots.of(worker))
			}
		}
	})
}

func (l launch) selectRow(op *kernel.Select, s *kernel.Span, row int, scores []float32, dots grid) {
	token := int(s.First) + row
	all, seen := op.Complete(int(s.Past) + row)
	scores = scores[:all]
	clear(scores)
	weights := l.floats(op.Weights, op.Tokens*op.Heads)
	q := l.grid(op.Q, op.Tokens*op.Heads, op.Dim).rowRange(token*op.Heads, (token+1)*op.Heads)
	for group := 0; group < all && all > seen; {
		keys := l.groupKeys(op, s, group)
		n := min(keys.rows, all-group)
		l.dots(dots.corner(op.Heads, n), q, keys.rowRange(0, n))
		for h := range op.Heads {
			weight := float32(1)
			if weights != nil {
				weight = weights[token*op.Heads+h]
			}
			addPositive(scores[group:][:n], dots.row(h), weight)
		}
		group += n
	}

	out := l.index(op.Groups, op.Tokens*op.Best)[token*op.Best:][:0]
	least, ties := threshold(scores, seen)
	for group, score := range scores {
		if bits := orderedBits(score); bits > least {
			out = append(out, int32(group))
		} else if bits == least && ties > 0 {
			out, ties = append(out, int32(group)), ties-1
		}
	}
}

// addPositive adds weight times each dot that is above zero to its score. It decides on the bits, which takes
// no branch: half of those would be mispredicted.
func addPositive(scores, dots []float32, weight float32) {
	const infinity = 0x7f800000
	for i, dot := range dots[:len(scores)] {
		term := math.Float32bits(weight * dot)
		if math.Float32bits(dot)-1 >= infinity {
			term = 0
		}
		scores[i] += math.Float32frombits(term)
	}
}

// orderedBits maps scores to integers that compare as they do.
func orderedBits(score float32) uint32 { return uint32(order(score)) ^ 1<<31 }

// threshold returns the orderedBits of the k-th largest score, and how many of the k largest have them. It finds
// them a byte at a time.
func threshold(scores []float32, k int) (least uint32, ties int) {
	for shift := 24; shift >= 0; shift -= 8 {
		var counts [256]int
		for _, score := range scores {
			if bits := orderedBits(score); (bits^least)>>shift>>8 == 0 {
				counts[byte(bits>>shift)]++
			}
		}
		digit := len(counts) - 1
		for ; counts[digit] < k; digit-- {
			k -= counts[digit]
		}
		least |= uint32(digit) << shift
	}
	return least, k
}

// attendSparsely takes the queries of each token through its own positions. Those are scattered, so it gathers
// them in room, a page at a time.
func (a *attender) attendSparsely(room grid) {
	s, keys, values := a.op.Selection, room.colRange(0, a.op.HeadDim), room.colRange(a.op.HeadDim, room.cols)
	for lo, hi := 0, 0; lo < a.queries.rows; lo = hi {
		row := (a.first + lo) / a.group
		hi = min((row+1)*a.group-a.first, a.queries.rows)
		all, seen := s.Complete(int(a.span.Past) + row)
		groups, unseen := a.index(s.Groups, a.op.Tokens*s.Best)[(int(a.span.First)+row)*s.Best:][:seen], (all-seen)*s.GroupSize
		for place, end := 0, int(a.span.Past)+row+1-unseen; place < end; place++ {
			position, n := place+unseen, place%room.rows+1
			if i := place / s.GroupSize; i < seen {
				position = int(groups[i])*s.GroupSize + place%s.GroupSize
			}
			key, value := a.cached(position, position+1)
			copy(keys.row(n-1), key.row(0))
			copy(values.row(n-1), value.row(0))
			if n == room.rows || place == end-1 {
				a.absorb(lo, hi, keys.rowRange(0, n), values.rowRange(0, n))
			}
		}
	}
}
