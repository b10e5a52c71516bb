package cpu

import (
	"github.com/sluice/sluice/internal/kernel"
)

func (l launch) causalConvBack(op *kernel.CausalConv, taps grid) {
	l.transposeTaps(op, taps)
	spans := l.spans(op.Batch)
	for i := range spans {
		c := convolution{op: op, taps: taps, x: l.rowsOf(&spans[i], op.X, op.Channels), out: l.rowsOf(&spans[i], op.Out, op.Channels)}
		ranges(l, c, c.x.rows, 2*op.Channels, func(l launch, c convolution, lo, hi, _ int) {
			for t := lo; t < hi; t++ {
				clear(c.out.row(t))
				for j := range c.taps.rows {
					if reader := t + c.op.Past() - j*(c.op.Gap+1); reader < c.x.rows {
						l.addProduct(c.out.row(t), c.taps.row(j), c.x.row(reader))
					}
				}
			}
		})
	}
}

// The backward pass of the delta rule meets each token's state in reverse. It goes forward once and keeps
// the state at the start of every stretch of tokens. It then takes the stretches from last to first, and goes
// forward again within each.
const stretchTokens = 64

type deltaBackSpace struct {
	// These have a state in each row: at the start of each stretch; decayed, for each token of one
	// stretch; and the present state, and its gradient.
	starts, decayed, present perWorker
	misses                   perWorker // for each token of a stretch, its value less what the state recalls
	vectors                  perWorker
}

func (b *backend) deltaBackSpace(s *scratch, op *kernel.DeltaRuleBack) deltaBackSpace {
	state, stretch := op.KeyDim*op.ValueDim, min(op.Batch.Rows, stretchTokens)
	return deltaBackSpace{
		starts: b.takePerWorker(s, ceilDiv(op.Batch.Rows, stretchTokens), state), decayed: b.takePerWorker(s, stretch, state),
		present: b.takePerWorker(s, 2, state), misses: b.takePerWorker(s, stretch, op.ValueDim),
		vectors: b.takePerWorker(s, 6, max(op.KeyDim, op.ValueDim)),
	}
}

// deltaRuleBack has a task take all the value heads of one key head, since they add to the same gradients.
func (l launch) deltaRuleBack(op *kernel.DeltaRuleBack, space deltaBackSpace) {
	cost := op.Batch.Count * op.Batch.Rows * op.ValueHeads * op.KeyDim * op.ValueDim
	each(l, with(op, space), op.Batch.Count*op.KeyHeads, cost, func(l launch, a spaced[kernel.DeltaRuleBack, deltaBackSpace], task, worker int) {
		op, span, add := a.op, &l.spans(a.op.Batch)[task/a.op.KeyHeads], false
		for h := range op.ValueHeads {
			if keyHeadOf(&op.DeltaRule, h) == task%op.KeyHeads {
				l.deltaBack(op, a.space, span, h, worker).run(add)
				add = true
			}
		}
	})
}

// A deltaBack is one value head's arrays, with a row for each token of a span.
type deltaBack struct {
	*backend
	q, k, v, decays, betas, grad               grid
	qGrad, kGrad, vGrad, decayGrads, betaGrads grid
	rate, bias                                 float32

	starts, decayed, misses grid
	state, stateGrad        grid
	key, query              []float32 // normalised
	keyGrad, more           []float32
	delta, deltaGrad        []float32
}

func (l launch) deltaBack(op *kernel.DeltaRuleBack, space deltaBackSpace, span *kernel.Span, h, worker int) *deltaBack {
	heads, present := op.ValueHeads, space.present.of(worker)
	keys, values := space.vectors.of(worker).colRange(0, op.KeyDim), space.vectors.of(worker).colRange(0, op.ValueDim)
	d := &deltaBack{
		backend: l.backend, rate: l.floats(op.Rate, heads)[h], bias: l.floats(op.DecayBias, heads)[h],
		decays: l.rowsOf(span, op.Decay, heads).head(h, 1), decayGrads: l.rowsOf(span, op.DecayGrad, heads).head(h, 1),
		betas: l.rowsOf(span, op.Beta, heads).head(h, 1), betaGrads: l.rowsOf(span, op.BetaGrad, heads).head(h, 1),
		grad:   l.rowsOf(span, op.Grad, heads*op.ValueDim).head(h, op.ValueDim),
		starts: space.starts.of(worker), decayed: space.decayed.of(worker), misses: space.misses.of(worker),
		state: dense(present.row(0), op.KeyDim, op.ValueDim), stateGrad: dense(present.row(1), op.KeyDim, op.ValueDim),
		key: keys.row(0), query: keys.row(1), keyGrad: keys.row(2), more: keys.row(3), delta: values.row(4), deltaGrad: values.row(5),
	}
	d.q, d.k, d.v = l.deltaColumns(&op.DeltaRule, span, op.QKV, h)
	d.qGrad, d.kGrad, d.vGrad = l.deltaColumns(&op.DeltaRule, span, op.QKVGrad, h)
	return d
}

// run sets the head's gradients. With add, it adds to those of the queries and keys.
func (d *deltaBack) run(add bool) {
	tokens := d.q.rows
	last := (tokens - 1) / stretchTokens
	clear(d.state.data)
	clear(d.stateGrad.data)
	for stretch := range last + 1 {
		copy(d.starts.row(stretch), d.state.data)
		for t := stretch * stretchTokens; stretch < last && t < (stretch+1)*stretchTokens; t++ {
			d.forward(t)
		}
	}
	for stretch := last; stretch >= 0; stretch-- {
		lo, hi := stretch*stretchTokens, min((stretch+1)*stretchTokens, tokens)
		copy(d.state.data, d.starts.row(stretch))
		for t := lo; t < hi; t++ {
			d.forward(t)
		}
		for t := hi - 1; t >= lo; t-- {
			d.backward(t, add)
		}
	}
}

// read readies token t's key, and returns how much of the state it keeps and how strongly it writes.
func (d *deltaBack) read(t int) (keep, beta float32) {
	d.normalize(d.key, d.k.row(t), 1)
	return exp(d.rate * softplus(d.decays.row(t)[0]+d.bias)), sigmoid(d.betas.row(t)[0])
}

func (d *deltaBack) forward(t int) {
	keep, beta := d.read(t)
	miss := d.misses.row(t % stretchTokens)
	d.scaleBy(d.state.data, keep)
	copy(d.decayed.row(t%stretchTokens), d.state.data)
	d.mix(single(miss), 0, single(d.key).factors(), d.state)
	for i, v := range d.v.row(t) {
		miss[i] = v - miss[i]
		d.delta[i] = beta * miss[i]
	}
	d.addOuter(d.state, d.key, d.delta)
}

func (d *deltaBack) backward(t int, add bool) {
	keep, beta := d.read(t)
	decayed, miss, grad := dense(d.decayed.row(t%stretchTokens), d.state.rows, d.state.cols), d.misses.row(t%stretchTokens), d.grad.row(t)
	length := inverseRoot(float32(d.state.rows))
	d.normalize(d.query, d.q.row(t), length)
	for i, v := range miss {
		d.delta[i] = beta * v
	}

	// The result is (decayed + key·deltaᵀ)ᵀ·query.
	d.dots(single(d.more), single(grad), decayed)
	addMultiple(d.more, d.key, d.dot(d.delta, grad))
	d.normalizeBack(d.qGrad.row(t), d.q.row(t), d.more, length, add)
	d.addOuter(d.stateGrad, d.query, grad)
	d.dots(single(d.keyGrad), single(d.delta), d.stateGrad)
	d.mix(single(d.deltaGrad), 0, single(d.key).factors(), d.stateGrad)

	// The delta is beta·(value − decayedᵀ·key).
	d.betaGrads.row(t)[0] = d.dot(d.deltaGrad, miss) * beta * (1 - beta)
	d.scaleBy(d.deltaGrad, beta)
	copy(d.vGrad.row(t), d.deltaGrad)
	d.scaleBy(d.deltaGrad, -1)
	d.dots(single(d.more), single(d.deltaGrad), decayed)
	addMultiple(d.keyGrad, d.more, 1)
	d.normalizeBack(d.kGrad.row(t), d.k.row(t), d.keyGrad, 1, add)
	d.addOuter(d.stateGrad, d.key, d.deltaGrad)

	d.decayGrads.row(t)[0] = d.dot(d.stateGrad.data, decayed.data) * d.rate * sigmoid(d.decays.row(t)[0]+d.bias)
	d.scaleBy(d.stateGrad.data, keep)
}

// addOuter adds column·rowᵀ to out.
func (b *backend) addOuter(out grid, column, row []float32) {
	b.mix(out, 1, single(column).transposed(), single(row))
}

func addMultiple(out, x []float32, factor float32) {
	for i, v := range x {
		out[i] += factor * v
	}
}

// normalizeBack sets out to the gradient of the x of a normalize, or adds that to it.
func (b *backend) normalizeBack(out, x, grad []float32, length float32, add bool) {
	if !add {
		clear(out)
	}
	squares := b.dot(x, x) + 1e-6
	scale := length * inverseRoot(squares)
	addMultiple(out, grad, scale)
	addMultiple(out, x, -scale*b.dot(x, grad)/squares)
}
