package cpu

import (
	"math"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
)

func (l launch) rope(op *kernel.Rope) {
	ranges(l, op, op.Tokens, op.Heads*op.HeadDim+op.Dims*expCost, launch.rotate)
}

func (l launch) rotate(op *kernel.Rope, lo, hi, _ int) {
	width := op.Heads * op.HeadDim
	xs, outs := l.grid(op.X, op.Tokens, width), l.grid(op.Out, op.Tokens, width)
	frequencies, positions := l.floats(op.Frequencies, op.Dims/2), l.index(op.Positions, op.Tokens)
	step, gap := 1, op.Dims/2
	if op.Interleaved {
		step, gap = 2, 1
	}
	for t := lo; t < hi; t++ {
		x, out := xs.row(t), outs.row(t)
		copy(out, x)
		for i, frequency := range frequencies {
			s, c := math.Sincos(float64(float32(positions[t]) * frequency))
			sin, cos := float32(s)*op.Magnitude, float32(c)*op.Magnitude
			for at := i * step; at < width; at += op.HeadDim {
				a, b := x[at], x[at+gap]
				out[at], out[at+gap] = a*cos-b*sin, a*sin+b*cos
			}
		}
	}
}

// A query is one head of one token. A task takes some queries that share a key head through the
// cache, a page at a time, and keeps a running softmax for each. Pages start at fixed positions,
// so a query's result does not depend on which others share its task.
const taskQueries = 48

type attentionSpace struct {
	queries, sums, scores perWorker
	latentScores          perWorker
	softmax               perWorker // a row for each query's largest logit, and one for its total weight
	gathered              perWorker // if sparse, a page of the keys that a token sees, each followed by its value
}

func (b *backend) attentionSpace(s *scratch, op *kernel.Attention) attentionSpace {
	space := attentionSpace{
		queries:      b.takePerWorker(s, taskQueries, op.HeadDim+op.Latent),
		sums:         b.takePerWorker(s, taskQueries, op.ValueDim()),
		latentScores: b.takePerWorker(s, taskQueries, kernel.PageTokens),
		scores:       b.takePerWorker(s, taskQueries, kernel.PageTokens),
		softmax:      b.takePerWorker(s, 2, taskQueries),
	}
	if op.Selection.Best > 0 {
		space.gathered = b.takePerWorker(s, kernel.PageTokens, op.HeadDim+op.ValueDim())
	}
	return space
}

func (l launch) spans(b kernel.Batch) []kernel.Span {
	return view[kernel.Span](l.host, b.Spans, b.Count)
}

// pageAt returns the address of the page of a span that holds a position.
func (l launch) pageAt(s *kernel.Span, position int) device.Ptr {
	return view[device.Ptr](l.host, s.Pages.Add(position/kernel.PageTokens*sizeOf[device.Ptr]()), 1)[0]
}

// page returns the keys and the values of the page of a span that holds a position.
func (l launch) page(op *kernel.Attention, s *kernel.Span, position int) (keys, values grid) {
	page := l.pageAt(s, position)
	keys = l.grid(page.Add(op.Offset), kernel.PageTokens, op.KVHeads*op.HeadDim)
	return keys, l.grid(page.Add(op.Offset+4*len(keys.data)), kernel.PageTokens, op.KVHeads*op.ValueDim())
}

func (l launch) appendToPages(op *kernel.Attention, s *kernel.Span) {
	k, v := l.grid(op.K, op.Tokens, op.KVHeads*op.HeadDim), l.grid(op.V, op.Tokens, op.KVHeads*op.ValueDim())
	for t := range int(s.Rows) {
		position := int(s.Past) + t
		keys, values := l.page(op, s, position)
		copy(keys.row(position%kernel.PageTokens), k.row(int(s.First)+t))
		copy(values.row(position%kernel.PageTokens), v.row(int(s.First)+t))
	}
}

func (l launch) attention(op *kernel.Attention, space attentionSpace) {
	spans, cost := l.spans(op.Batch), 0
	for i := range spans {
		s := &spans[i]
		l.appendToPages(op, s)
		cost += 2 * int(s.Rows) * int(s.Past+s.Rows) * op.Heads * op.ValueDim() / fmaShare
	}
	each(l, with(op, space), l.partsOfHead(op)*len(spans)*op.KVHeads, cost, func(l launch, args spaced[kernel.Attention, attentionSpace], task, worker int) {
		op, space := args.op, args.space
		spans, parts, group := l.spans(op.Batch), l.partsOfHead(op), op.Heads/op.KVHeads
		span, head := &spans[task/parts/op.KVHeads], task/parts%op.KVHeads
		lo, hi := share(parts-1-task%parts, parts, int(span.Rows)*group) // the latest tokens take longest
		if lo == hi {
			return
		}
		a := attender{
			launch: l, op: op, span: span, head: head, group: group, first: lo,
			queries: space.queries.of(worker).rowRange(0, hi-lo), sums: space.sums.of(worker), scores: space.scores.of(worker),
			latentScores: space.latentScores.of(worker), peaks: space.softmax.of(worker).row(0), totals: space.softmax.of(worker).row(1),
		}
		a.begin(l.grid(op.Q, op.Tokens*op.Heads, op.HeadDim), l.floats(op.Sinks, op.Heads))
		if op.Selection.Best > 0 {
			a.attendSparsely(space.gathered.of(worker))
		} else {
			a.attend()
		}
		a.end(l.grid(op.Out, op.Tokens*op.Heads, op.ValueDim()))
	})
}

// partsOfHead returns how many tasks share the queries of each key head of each span.
func (b *backend) partsOfHead(op *kernel.Attention) int {
	return max(ceilDiv(op.Batch.Rows*op.Heads/op.KVHeads, taskQueries), b.workers/(op.Batch.Count*op.KVHeads))
}

// An attender is one task of an Attention.
type attender struct {
	launch
	op          *kernel.Attention
	span        *kernel.Span
	head, group int // its key head, and how many heads share that
	first       int // the place of its first query among the span's of that key head

	queries                    grid // each is followed by its query of the latent values
	sums, scores, latentScores grid
	peaks, totals              []float32
}

// row returns the place of query i among all heads of all tokens.
func (a *attender) row(i int) int {
	return (int(a.span.First)+(a.first+i)/a.group)*a.op.Heads + a.head*a.group + (a.first+i)%a.group
}

// visible returns the positions that query i sees.
func (a *attender) visible(i int) (from, to int) {
	to = int(a.span.Past) + (a.first+i)/a.group + 1
	if a.op.Window > 0 {
		from = max(0, to-a.op.Window)
	}
	return from, to
}

func (a *attender) begin(q grid, sinks []float32) {
	qv := a.grid(a.op.QV, q.rows, a.op.Latent)
	for i := range a.queries.rows {
		copy(a.queries.row(i), q.row(a.row(i)))
		copy(a.queries.row(i)[q.cols:], qv.row(a.row(i)))
		a.scaleBy(a.queries.row(i), a.op.Scale)
		clear(a.sums.row(i))
		a.peaks[i], a.totals[i] = -math.MaxFloat32, 0
		if sinks != nil {
			a.peaks[i], a.totals[i] = sinks[a.row(i)%a.op.Heads], 1
		}
	}
}

// attend goes through the pages. Queries that see the same part of a page take it together.
func (a *attender) attend() {
	n := a.queries.rows
	start, _ := a.visible(0)
	_, stop := a.visible(n - 1)
	for page := start - start%kernel.PageTokens; page < stop; page += kernel.PageTokens {
		within := func(i int) [2]int {
			from, to := a.visible(i)
			return [2]int{max(from, page), min(to, page+kernel.PageTokens)}
		}
		for lo, hi := 0, 0; lo < n; lo = hi {
			seen := within(lo)
			for hi < n && within(hi) == seen {
				hi++
			}
			if seen[0] < seen[1] {
				keys, values := a.cached(seen[0], seen[1])
				a.absorb(lo, hi, keys, values)
			}
		}
	}
}

// cached returns the key head's keys and values at positions [from, to), of one page.
func (a *attender) cached(from, to int) (keys, values grid) {
	seen := func(page grid) grid {
		first, width := from%kernel.PageTokens, page.cols/a.op.KVHeads
		return page.rowRange(first, first+to-from).colRange(a.head*width, (a.head+1)*width)
	}
	keys, values = a.page(a.op, a.span, from)
	return seen(keys), seen(values)
}

// absorb adds at most a page of positions to queries [lo, hi).
func (a *attender) absorb(lo, hi int, keys, values grid) {
	queries, scores := a.queries.rowRange(lo, hi), a.scores.corner(hi-lo, values.rows)
	if a.op.HeadDim == 0 {
		keys = values
	}
	a.dots(scores, queries.colRange(0, keys.cols), keys)
	if a.op.Latent > 0 && a.op.HeadDim > 0 {
		more := a.latentScores.corner(hi-lo, values.rows)
		a.dots(more, queries.colRange(a.op.HeadDim, queries.cols), values)
		for i := range more.rows {
			a.mix(single(scores.row(i)), 1, factors{data: one}, single(more.row(i)))
		}
	}
	for i := lo; i < hi; i++ {
		logits := scores.row(i - lo)
		softCap(logits, a.op.Cap)
		if peak := a.largest(logits); peak > a.peaks[i] {
			shrink := exp(a.peaks[i] - peak)
			a.scaleBy(a.sums.row(i), shrink)
			a.peaks[i], a.totals[i] = peak, a.totals[i]*shrink
		}
		a.totals[i] += a.exps(logits, a.peaks[i])
	}
	a.mix(a.sums.rowRange(lo, hi), 1, scores.factors(), values)
}

func (a *attender) end(out grid) {
	for i := range a.queries.rows {
		a.scaleBy(a.sums.row(i), 1/a.totals[i])
		copy(out.row(a.row(i)), a.sums.row(i))
	}
}

// softCap does nothing unless the limit is positive.
func softCap(logits []float32, limit float32) {
	for i := 0; limit > 0 && i < len(logits); i++ {
		logits[i] = limit * tanh(logits[i]/limit)
	}
}
