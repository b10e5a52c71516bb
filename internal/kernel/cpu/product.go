package cpu

import (
	"unsafe"

	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/internal/kernel/arithmetic"
)

// A product of activations and weights is cut both ways. The tokens go in batches, and the weight
// rows in bands, and a task multiplies one batch by one band. Only so many tokens are staged at a
// time, which bounds the scratch.
const (
	batchTokens  = 64
	stagedTokens = 8 * batchTokens
	bandRows     = 256 // at most
	panelRows    = 32  // a band is a whole number of panels, and a rounder takes one at a time
	decodedRows  = 4   // weight rows that are turned into float32 at a time
)

const (
	groupValues = quant.GroupValues
	spanValues  = 8 * groupValues
)

// A span is 256 activations rounded to 8 bits, in groups of 32 that share a scale. A row's last
// span may be part full. The assembly knows this layout.
type span struct {
	// The runs of groups g and g+4 lie side by side, as the kernels unpack weights.
	values  [4][2][2][quant.RunValues]int8 // by g%4, by run, and by g/4
	scales  [8]float32
	sums    [8]float32    // of each group's values
	runSums [2][8]float32 // of each group's first run, and of its second
}

// A panel is scratch in which a rounder multiplies a batch by panelRows weight rows.
type panel struct {
	unpacked [panelRows * (spanValues + 2*16*4)]byte // one span of each
	sums     [8 * batchTokens * panelRows]float32

	// Plain Go takes a group at a time.
	weights quant.Group
	input   arithmetic.Rounded
	_       [2*cacheLine - unsafe.Sizeof(quant.Group{}) - unsafe.Sizeof(arithmetic.Rounded{})]byte // so that the next panel starts a line
}

// A rounder multiplies quantised weights by 8-bit activations, as package arithmetic defines it.
type rounder interface {
	// round stores x, which is whole groups, as the given token's columns from col on.
	round(dst batch, token, col int, x []float32)
	// multiply sets out = x·wᵀ. It may overwrite out's columns up to the end of w's last panel.
	multiply(out grid, x batch, w matrix, p *panel)
}

// A batch is the activations of some tokens, in the forms that their weights call for.
type batch struct {
	tokens int
	floats grid   // without data if not called for
	spans  []span // every token's first span, then every token's second, …; nil if not called for
}

// A stage is room for batches.
type stage struct {
	floats grid
	spans  []span
	width  int // in spans
}

// rounds reports whether weights of type t are multiplied by 8-bit activations.
func (b *backend) rounds(t quant.Type, exact bool) bool {
	return !exact && quant.BlockValues(t) > 1 && b.rounder() != nil
}

// takeStage returns room for activations that are to meet weights of the given types.
func (b *backend) takeStage(s *scratch, tokens, cols int, exact bool, types ...quant.Type) stage {
	var floats, spans int
	for _, t := range types {
		if b.rounds(t, exact) {
			spans = tokens
		} else {
			floats = tokens
		}
	}
	width := ceilDiv(cols, spanValues)
	return stage{takeGrid(s, floats, cols), take[span](s, spans*width), width}
}

// batch returns the room for the given number of tokens from first on.
func (s stage) batch(first, tokens int) batch {
	b := batch{tokens: tokens}
	if s.floats.data != nil {
		b.floats = s.floats.rowRange(first, first+tokens)
	}
	if s.spans != nil {
		b.spans = s.spans[first*s.width:][:tokens*s.width]
	}
	return b
}

// put stores x as the given token's columns from col on.
func (b *backend) put(dst batch, token, col int, x []float32) {
	if dst.floats.data != nil {
		copy(dst.floats.row(token)[col:], x)
	}
	if dst.spans != nil {
		b.rounder().round(dst, token, col, x)
	}
}

// A multiplier is the workers' scratch for multiplying.
type multiplier struct {
	*backend
	exact   bool
	decoded perWorker
	panels  []panel
}

// takeMultiplier returns a multiplier for weights of up to cols columns.
func (b *backend) takeMultiplier(s *scratch, cols int, exact bool) multiplier {
	return multiplier{b, exact, b.takePerWorker(s, decodedRows, cols), take[panel](s, b.workers)}
}

// multiply returns x·wᵀ plus w's bias, in a corner of room, which holds whole panels.
func (m *multiplier) multiply(room grid, x batch, w matrix, worker int) grid {
	out := room.corner(x.tokens, w.rows)
	switch {
	case m.rounds(w.kind, m.exact):
		m.rounder().multiply(out, x, w, &m.panels[worker])
	case w.kind == quant.F32:
		m.dots(out, x.floats, m.unpacked(grid{}, w, 0, w.cols))
	default:
		for lo := m.dotsInPlace(out, x.floats, w); lo < w.rows; lo += decodedRows {
			hi := min(lo+decodedRows, w.rows)
			m.dots(out.colRange(lo, hi), x.floats, m.unpacked(m.decoded.of(worker), w.rowRange(lo, hi), 0, w.cols))
		}
	}
	if w.bias != nil {
		m.mix(out, 1, factors{data: one}, single(w.bias))
	}
	return out
}

// one makes factors that are all ones, given strides of zero.
var one = []float32{1}

// unpacked returns columns [lo, hi) of w as float32: in place if they are that, or else in room.
func (b *backend) unpacked(room grid, w matrix, lo, hi int) grid {
	if w.kind == quant.F32 {
		return dense(cast[float32](w.data), w.rows, w.cols).colRange(lo, hi)
	}
	out, skip := room.corner(w.rows, hi-lo), quant.Size(w.kind, lo)
	for i := range w.rows {
		b.decode(w.kind, out.row(i), w.row(i)[skip:], w.scalesFrom(i, lo))
	}
	return out
}

// A band is the weight rows [lo, hi), for one batch.
type band struct{ batch, lo, hi int }

// eachBand calls f for every band of every batch of a product with the given tokens in all. Bands
// are long, since each starts cold, but there are enough for the workers to end together.
func eachBand[A any](l launch, args A, batches, tokens, rows, cols int, f func(l launch, args A, b band, worker int)) {
	size := min(bandRows, roundUp(ceilDiv(batches*rows, 8*l.workers), panelRows))
	spread(l, bandLoop[A]{args, rows, size, f}, batches*ceilDiv(rows, size), tokens*rows*cols/fmaShare)
}

type bandLoop[A any] struct {
	args       A
	rows, size int
	f          func(l launch, args A, b band, worker int)
}

func (p bandLoop[A]) do(l launch, task, worker int) {
	bands := ceilDiv(p.rows, p.size)
	lo := task % bands * p.size
	p.f(l, p.args, band{task / bands, lo, min(lo+p.size, p.rows)}, worker)
}

// share returns the i-th of n nearly equal parts of [0, total).
func share(i, n, total int) (lo, hi int) { return i * total / n, (i + 1) * total / n }

type matMulSpace struct {
	multiplier
	x       stage
	results perWorker
}

func (b *backend) matMulSpace(s *scratch, op *kernel.MatMul) matMulSpace {
	return matMulSpace{
		multiplier: b.takeMultiplier(s, op.W.Cols, op.Exact),
		x:          b.takeStage(s, min(op.Tokens, stagedTokens), op.W.Cols, op.Exact, op.W.Type),
		results:    b.takePerWorker(s, min(op.Tokens, batchTokens), bandRows),
	}
}

func (l launch) matMul(op *kernel.MatMul, space matMulSpace, add bool) {
	w := l.matrix(op.W, op.Bias)
	x, out := l.grid(op.X, op.Tokens, w.cols), l.grid(op.Out, op.Tokens, w.rows)
	rounds := ceilDiv(op.Tokens, stagedTokens)
	for i := range rounds {
		lo, hi := share(i, rounds, op.Tokens)
		m := stagedMatMul{space, out.rowRange(lo, hi), x.rowRange(lo, hi), w, ceilDiv(hi-lo, batchTokens), add}
		each(l, m, m.batches, m.in.rows*w.cols/4, launch.stageBatch)
		eachBand(l, m, m.batches, m.in.rows, w.rows, w.cols, launch.multiplyBand)
	}
}

// A stagedMatMul is as many tokens of a MatMul as the stage holds.
type stagedMatMul struct {
	matMulSpace
	out, in grid
	w       matrix
	batches int
	add     bool // to out
}

func (l launch) stageBatch(m stagedMatMul, i, _ int) {
	first, end := share(i, m.batches, m.in.rows)
	for t := first; t < end; t++ {
		l.put(m.x.batch(first, end-first), t-first, 0, m.in.row(t))
	}
}

func (launch) multiplyBand(m stagedMatMul, b band, worker int) {
	first, end := share(b.batch, m.batches, m.in.rows)
	results := m.multiply(m.results.of(worker), m.x.batch(first, end-first), m.w.rowRange(b.lo, b.hi), worker)
	for t := range results.rows {
		if out := m.out.row(first + t)[b.lo:b.hi]; m.add {
			m.mix(single(out), 1, factors{data: one}, single(results.row(t)))
		} else {
			copy(out, results.row(t))
		}
	}
}
