package cpu

import (
	"math"

	"github.com/sluice/sluice/internal/kernel"
)

// A task of a CompressedAttention takes some heads of one token through what it sees, which it gathers a tile
// at a time.
const taskHeads, tileRows = 32, 64

type compressedSpace struct {
	tile, scores perWorker
	softmax      perWorker // a row for each head's largest logit, and one for its total weight
}

func (b *backend) compressedSpace(s *scratch, op *kernel.CompressedAttention) compressedSpace {
	return compressedSpace{b.takePerWorker(s, tileRows, op.Dim), b.takePerWorker(s, taskHeads, tileRows), b.takePerWorker(s, 2, taskHeads)}
}

func (l launch) positionRow(op *kernel.CompressedAttention, span, position int) []float32 {
	page := l.pageAt(&l.spans(op.Batch)[span], position)
	return l.floats(page.Add(op.Offset+4*(position%kernel.PageTokens)*op.Dim), op.Dim)
}

func (l launch) groupRow(op *kernel.CompressedAttention, span, group int) []float32 {
	last := (group+1)*op.GroupSize - 1
	page := l.pageAt(&view[kernel.Span](l.host, op.Grouped, op.Batch.Count)[span], last)
	return l.floats(page.Add(op.GroupOffset+4*(last%kernel.PageTokens/op.GroupSize)*op.Dim), op.Dim)
}

func (l launch) compressedAttention(op *kernel.CompressedAttention, space compressedSpace) {
	cost := 0
	for i, s := range l.spans(op.Batch) {
		for row := range int(s.Rows) {
			token, position := int(s.First)+row, int(s.Past)+row
			copy(l.positionRow(op, i, position), l.grid(op.KV, op.Tokens, op.Dim).row(token))
			if op.GroupSize > 0 && (position+1)%op.GroupSize == 0 {
				copy(l.groupRow(op, i, position/op.GroupSize), l.grid(op.Pooled, op.Tokens, op.Dim).row(token))
			}
			cost += 2 * (min(position+1, op.Window) + op.SeenGroups(position)) * op.Heads * op.Dim / fmaShare
		}
	}
	tasks := op.Batch.Count * op.Batch.Rows * ceilDiv(op.Heads, taskHeads)
	each(l, with(op, space), tasks, cost, func(l launch, a spaced[kernel.CompressedAttention, compressedSpace], task, worker int) {
		op, parts := a.op, ceilDiv(a.op.Heads, taskHeads)
		if span, row := task/parts/op.Batch.Rows, task/parts%op.Batch.Rows; row < int(l.spans(op.Batch)[span].Rows) {
			l.attendCompressed(op, span, row, task%parts*taskHeads, a.space, worker)
		}
	})
}

func (l launch) attendCompressed(op *kernel.CompressedAttention, span, row, head int, space compressedSpace, worker int) {
	s := &l.spans(op.Batch)[span]
	token, position := int(s.First)+row, int(s.Past)+row
	lo, hi := token*op.Heads+head, token*op.Heads+min(head+taskHeads, op.Heads)
	q, out := l.grid(op.Q, hi, op.Dim).rowRange(lo, hi), l.grid(op.Out, hi, op.Dim).rowRange(lo, hi)
	peaks, totals := space.softmax.of(worker).row(0), space.softmax.of(worker).row(1)
	for h := range q.rows {
		clear(out.row(h))
		if peaks[h], totals[h] = -math.MaxFloat32, 0; op.Sinks != 0 {
			peaks[h], totals[h] = l.floats(op.Sinks, op.Heads)[head+h], 1
		}
	}
	groups, chosen := op.SeenGroups(position), l.index(op.Groups.Add(4*token*op.Best), op.Best)
	seen := groups + min(position+1, op.Window)
	for first := 0; first < seen; first += tileRows {
		tile := space.tile.of(worker).rowRange(0, min(tileRows, seen-first))
		for i := range tile.rows {
			if place := first + i; place < groups {
				copy(tile.row(i), l.groupRow(op, span, chosen.at(place)))
			} else {
				copy(tile.row(i), l.positionRow(op, span, position+1-seen+place))
			}
		}
		scores := space.scores.of(worker).corner(q.rows, tile.rows)
		l.dots(scores, q, tile)
		for h := range q.rows {
			logits := scores.row(h)
			l.scaleBy(logits, op.Scale)
			peak := max(l.largest(logits), peaks[h])
			fade := exp(peaks[h] - peak)
			l.scaleBy(out.row(h), fade)
			peaks[h], totals[h] = peak, totals[h]*fade+l.exps(logits, peak)
		}
		l.mix(out, 1, scores.factors(), tile)
	}
	for h := range q.rows {
		l.scaleBy(out.row(h), 1/totals[h])
	}
}
