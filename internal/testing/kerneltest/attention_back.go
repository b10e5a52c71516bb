package kerneltest

import (
	"math"
	"slices"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
)

// AttentionBack returns an operation with the sizes of op for sequences without a past, on random arrays and with the
// usual scale.
func (r *Rig) AttentionBack(op kernel.AttentionBack, sequences ...Sequence) *kernel.AttentionBack {
	return r.attentionBack(op, sequences, backTolerance(op.Exact))
}

// backTolerance is for gradients of attention that would be about one but for cancellation.
func backTolerance(exact bool) tolerance {
	if exact {
		return summed.above(0.5)
	}
	return attended.above(0.5)
}

func (r *Rig) attentionBack(op kernel.AttentionBack, sequences []Sequence, tol tolerance) *kernel.AttentionBack {
	op.Batch, op.Tokens = r.batch(spansOf(sequences)), rowCount(sequences)
	pair := func(heads, width int) (x, grad device.Ptr) {
		return r.Normal(op.Tokens*heads*width, 1), r.output(op.Tokens*heads, width, tol)
	}
	op.Q, op.QGrad = pair(op.Heads, op.HeadDim)
	op.K, op.KGrad = pair(op.KVHeads, op.HeadDim)
	if op.V, op.VGrad = pair(op.KVHeads, op.ValueDim()); op.Latent > 0 {
		op.QV, op.QVGrad = pair(op.Heads, op.Latent)
	}
	op.Grad, op.Scale = r.Normal(op.Tokens*op.Heads*op.ValueDim(), 1), float32(1/math.Sqrt(float64(op.HeadDim+op.Latent)))
	return &op
}

func (c attentionCase) back(r *Rig, exact bool, tol tolerance) *kernel.AttentionBack {
	sizes := kernel.Attention{Heads: c.heads, KVHeads: c.kvHeads, HeadDim: c.headDim, Latent: c.latent, Window: c.window, Cap: c.cap}
	op := r.attentionBack(kernel.AttentionBack{Attention: sizes, Exact: exact}, c.sequences, tol)
	op.Sinks = r.optional(c.sinks, c.heads, 3)
	op.Scale *= 2
	return op
}

// eachPrecision calls f for float32, and unless no backend tells them apart, for what is faster.
func (c attentionCase) eachPrecision(f func(name string, exact bool)) {
	if f(c.String()+",exact", true); c.latent == 0 && c.cap == 0 && c.headDim <= 256 {
		f(c.String(), false)
	}
}

func (c attentionCase) checkBack(s suite, rank rank) {
	c.eachPrecision(func(name string, exact bool) {
		s.check(rank, name, func(r *Rig) { r.Run(c.back(r, exact, backTolerance(exact))) })
	})
}

func exactAttention(s suite) {
	for i, c := range []attentionCase{
		{sequences: packed(3, 70), heads: 4, kvHeads: 2, headDim: 40, window: 30, cap: 1.5, sinks: true},
		{sequences: packed(133, 1), heads: 2, kvHeads: 1, headDim: 512},
		{sequences: packed(35), heads: 3, kvHeads: 1, headDim: 64, latent: 136},
	} {
		s.check(i == 0, c.String(), func(r *Rig) {
			op := c.op(r)
			for _, b := range r.buffers {
				b.result = nil // neither the pages count, nor the result whose tolerance is for halves
			}
			op.Out = r.output(op.Tokens*op.Heads, op.ValueDim(), summed)
			r.Run(&kernel.ExactAttention{Attention: *op})
		})
	}
}

func attentionBack(s suite) {
	for _, h := range []head{{64, 0}, {128, 0}, {256, 0}, {512, 0}, {64, 512}} {
		attentionCase{sequences: packed(3, 35), heads: 2, kvHeads: 1, sinks: true}.sized(h).checkBack(s, essential)
		attentionCase{sequences: packed(133), heads: 1, kvHeads: 1}.sized(h).checkBack(s, thorough)
	}
	for _, h := range []head{{8, 0}, {40, 0}, {80, 0}, {136, 0}, {248, 0}, {264, 0}, {8, 8}, {40, 136}} {
		attentionCase{sequences: packed(70, 1), heads: 2, kvHeads: 2, window: 20}.sized(h).checkBack(s, h.dim == 40)
	}
	for i, c := range []attentionCase{
		{sequences: packed(140, 2), heads: 18, kvHeads: 9, headDim: 8, window: 37},
		{sequences: packed(40), heads: 32, kvHeads: 4, headDim: 128},
		{sequences: packed(70), heads: 20, kvHeads: 1, headDim: 8, latent: 16, sinks: true},
		{sequences: packed(1), heads: 7, kvHeads: 1, headDim: 16},
		{sequences: packed(32, 64, 128, 129, 127), heads: 2, kvHeads: 1, headDim: 16},
		{sequences: packed(slices.Repeat([]int{5, 1, 9}, 30)...), heads: 4, kvHeads: 2, headDim: 16},
		{sequences: packed(70), heads: 2, kvHeads: 1, headDim: 16, window: 1, sinks: true},
		{sequences: packed(500, 130), heads: 2, kvHeads: 1, headDim: 16, window: 128, sinks: true},
		{sequences: packed(70, 3), heads: 4, kvHeads: 2, headDim: 64, window: 30, cap: 1.5, sinks: true},
		{sequences: packed(1100), heads: 1, kvHeads: 1, headDim: 8},
	} {
		c.checkBack(s, i == 0)
	}
	sizedGradients(s)
	s.check(thorough, "zero_gradients", func(r *Rig) {
		const heads, dim, counted = 2, 16, 20
		op := attentionCase{sequences: packed(40, 90), heads: heads, kvHeads: 1, headDim: dim}.back(r, false, backTolerance(false))
		grad := make([]float32, op.Tokens*heads*dim)
		copy(grad[50*heads*dim:], r.normals(counted*heads*dim, 1))
		op.Grad = r.Floats(grad)
		r.Run(op)
	})
	for _, h := range []head{{24, 0}, {136, 0}, {8, 24}} {
		c := attentionCase{sequences: packed(30, 1, 140), heads: 4, kvHeads: 2, window: 100, sinks: true}.sized(h)
		c.eachPrecision(func(name string, exact bool) {
			s.separable(h.dim == 24, name, c.sequences, func(r *Rig) kernel.Op { return c.back(r, exact, exactly) })
		})
	}
}

// sizedGradients gives each token's gradient a size, and compares its results after dividing them by that.
func sizedGradients(s suite) {
	const tokens = 150
	c := attentionCase{sequences: packed(tokens), heads: 2, kvHeads: 1, headDim: 32}
	for name, size := range map[string]func(token int) float64{
		"tiny":    func(int) float64 { return 1e-30 },
		"huge":    func(int) float64 { return 1e30 },
		"falling": func(token int) float64 { return math.Pow(10, 12-0.2*float64(token)) },
	} {
		s.check(name == "falling", name+"_gradients", func(r *Rig) {
			op := c.back(r, false, tolerance{opaque: true})
			scale := func(x device.Ptr, heads int, power float64, tol tolerance) *kernel.Gather {
				factors := r.Floats(generate(tokens, func(t int) float32 { return float32(math.Pow(size(t), power)) }))
				return &kernel.Gather{X: x, Factors: factors, Out: r.output(tokens*heads, c.headDim, tol), Rows: tokens, Width: heads * c.headDim, Divisor: 1}
			}
			grad, tol := scale(op.Grad, c.heads, 1, exactly), backTolerance(false)
			op.Grad = grad.Out
			r.Run(grad, op, scale(op.QGrad, c.heads, -1, tol), scale(op.KGrad, c.kvHeads, -1, tol), scale(op.VGrad, c.kvHeads, -1, tol))
		})
	}
}
