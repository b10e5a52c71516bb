package cpu

import (
	"fmt"
	"math"
	"math/cmplx"
	"slices"
	"testing"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
)

func TestRopeMultipliesCouplesAsComplexNumbers(t *testing.T) {
	const tokens, heads, headDim, dims = 3, 2, 16, 8
	r, frequencies, positions := newRig(t, plain{}, 1), []float32{1, 0.3, 0.01, 1e-4}, []int32{100000, 0, 77}
	for _, interleaved := range []bool{false, true} {
		x, out := r.normals(tokens*heads*headDim), blank(tokens*heads*headDim)
		r.run(&kernel.Rope{
			X: ptr(r, x), Out: ptr(r, out), Frequencies: ptr(r, frequencies), Magnitude: 1.25, Interleaved: interleaved,
			Tokens: tokens, Heads: heads, HeadDim: headDim, Dims: dims, Positions: ptr(r, positions),
		})
		want := wide(x)
		for h := range tokens * heads {
			for i, f := range frequencies {
				a, b := &want[h*headDim+i], &want[h*headDim+i+dims/2]
				if interleaved {
					a, b = &want[h*headDim+2*i], &want[h*headDim+2*i+1]
				}
				z := complex(*a, *b) * cmplx.Rect(1.25, float64(float32(positions[h/heads])*f))
				*a, *b = real(z), imag(z)
			}
		}
		r.expect(fmt.Sprint("interleaved ", interleaved), out, want, precise)
	}
}

func (r *rig) batch(s kernel.Span) kernel.Batch {
	return kernel.Batch{Spans: ptr(r, []kernel.Span{s}), Count: 1, Rows: int(s.Rows), Length: int(s.Past + s.Rows)}
}

type attentionCase struct {
	op            kernel.Attention
	past          int
	q, out, sinks []float32
	keys, values  []float32
	cached        [][]float32 // each position's key in its page, which starts with the past alone
}

func (r *rig) attentionCase(op kernel.Attention, past int, sinks bool) attentionCase {
	const skipped = 4 // values at the start of a page
	width, length := op.KVHeads*op.HeadDim, past+op.Tokens
	c := attentionCase{past: past, q: r.normals(op.Tokens * op.Heads * op.HeadDim), keys: r.normals(length * width), values: r.normals(length * width)}
	c.out = blank(len(c.q))
	if sinks {
		c.sinks = r.normals(op.Heads)
	}
	var table []device.Ptr
	for first := 0; first < length; first += kernel.PageTokens {
		page, stored := blank(skipped+2*kernel.PageTokens*width), max(0, min(past-first, kernel.PageTokens))*width
		copy(page[skipped:], c.keys[first*width:][:stored])
		copy(page[skipped+kernel.PageTokens*width:], c.values[first*width:][:stored])
		table = append(table, ptr(r, page))
		c.cached = slices.AppendSeq(c.cached, slices.Chunk(page[skipped:][:min(length-first, kernel.PageTokens)*width], width))
	}
	op.Q, op.Out, op.K, op.V = ptr(r, c.q), ptr(r, c.out), ptr(r, c.keys[past*width:]), ptr(r, c.values[past*width:])
	op.Batch = r.batch(kernel.Span{Rows: int32(op.Tokens), Past: int32(past), Pages: ptr(r, table)})
	op.Sinks, op.Scale, op.Offset = ptr(r, c.sinks), 0.375, 4*skipped
	c.op = op
	return c
}

func (c attentionCase) want() []float64 {
	op, q, keys := c.op, wide(c.q), wide(c.keys)
	var want []float64
	for i := range op.Tokens * op.Heads {
		position, head := c.past+i/op.Heads, i%op.Heads
		at := func(p int) int { return (p*op.KVHeads + head/(op.Heads/op.KVHeads)) * op.HeadDim }
		weights := tabulate(position+1, func(p int) float64 {
			if op.Window > 0 && p <= position-op.Window {
				return 0
			}
			return math.Exp(float64(op.Scale) * inner(q[i*op.HeadDim:][:op.HeadDim], keys[at(p):]))
		})
		sum := total(len(weights), func(p int) float64 { return weights[p] })
		if c.sinks != nil {
			sum += math.Exp(float64(c.sinks[head]))
		}
		for d := range op.HeadDim {
			want = append(want, total(len(weights), func(p int) float64 { return weights[p] * float64(c.values[at(p)+d]) })/sum)
		}
	}
	return want
}

func TestAttentionMatchesFloat64AndAppendsToTheCache(t *testing.T) {
	eachSet(t, func(r *rig) {
		for i, sizes := range []struct {
			past int
			op   kernel.Attention
		}{
			{0, kernel.Attention{Tokens: 1, Heads: 1, KVHeads: 1, HeadDim: 8}},
			{1100, kernel.Attention{Tokens: 1, Heads: 16, KVHeads: 2, HeadDim: 128}},
			{61, kernel.Attention{Tokens: 70, Heads: 2, KVHeads: 2, HeadDim: 24}},
			{150, kernel.Attention{Tokens: 33, Heads: 10, KVHeads: 2, HeadDim: 64, Window: 128}},
			{0, kernel.Attention{Tokens: 70, Heads: 3, KVHeads: 1, HeadDim: 256, Window: 5}},
			{9, kernel.Attention{Tokens: 2, Heads: 100, KVHeads: 1, HeadDim: 8}},
		} {
			c := r.attentionCase(sizes.op, sizes.past, i%2 == 1)
			r.run(&c.op)
			r.expect(fmt.Sprintf("%+v", sizes), c.out, c.want(), 3*precise)
			r.expect("the cache", slices.Concat(c.cached...), wide(c.keys), 0)
		}
	})
}

func TestANaNKeyReachesTheTokensThatSeeItAndNoOthers(t *testing.T) {
	eachSet(t, func(r *rig) {
		const size = 2 * 8
		c := r.attentionCase(kernel.Attention{Tokens: 9, Heads: 2, KVHeads: 1, HeadDim: 8, Window: 3}, 0, false)
		c.keys[4*8] = nan
		r.run(&c.op)
		for i, v := range c.out {
			if token := i / size; (v != v) != (4 <= token && token < 7) {
				r.Fatalf("token %d has %v", token, v)
			}
		}
	})
}

// calls returns a batch for each run of one sequence's rows, with states of the given length.
func (r *rig) calls(state int, runs ...int32) (batches []kernel.Batch) {
	var s kernel.Span
	for _, rows := range runs {
		s = kernel.Span{First: s.First + s.Rows, Rows: rows, Past: s.Past + s.Rows, Before: s.After, After: ptr(r, blank(state))}
		batches = append(batches, r.batch(s))
	}
	return batches
}

func TestCausalConvMatchesFloat64AcrossCalls(t *testing.T) {
	eachSet(t, func(r *rig) {
		const tokens, channels = 12, 19
		for _, taps := range []int{1, 4, kernel.MaxConv} {
			x, weight, out := r.normals(tokens*channels), r.normals(channels*taps), blank(tokens*channels)
			op := kernel.CausalConv{X: ptr(r, x), Out: ptr(r, out), Weight: ptr(r, weight), Offset: 12, Channels: channels, Taps: taps}
			for _, op.Batch = range r.calls(op.Offset/4+(taps-1)*channels, 2, 1, tokens-3) {
				r.run(&op)
			}
			r.expect(fmt.Sprint(taps, " taps"), out, tabulate(len(out), func(i int) float64 {
				sum := total(min(taps, i/channels+1), func(ago int) float64 {
					return float64(weight[i%channels*taps+taps-1-ago]) * float64(x[i-ago*channels])
				})
				return sum * logistic(sum)
			}), precise)
		}
	})
}

func TestDeltaRuleMatchesFloat64AcrossCalls(t *testing.T) {
	const tokens, keyHeads, heads, keyDim, valueDim = 9, 2, 6, 16, 40
	const width = 2*keyHeads*keyDim + heads*valueDim
	unit := func(x []float32, length float64) []float64 {
		v := wide(x[:keyDim])
		return tabulate(keyDim, func(i int) float64 { return length * v[i] / math.Sqrt(inner(v, v)+1e-6) })
	}
	eachSet(t, func(r *rig) {
		for _, tiled := range []bool{false, true} {
			qkv, decay, beta, bias := r.normals(tokens*width), r.normals(tokens*heads), r.normals(tokens*heads), r.normals(heads)
			rate, out := []float32{-0.1, -0.2, -0.01, -1, -3, -0.5}, blank(tokens*heads*valueDim)
			op := kernel.DeltaRule{
				QKV: ptr(r, qkv), Decay: ptr(r, decay), Beta: ptr(r, beta), Out: ptr(r, out),
				Rate: ptr(r, rate), DecayBias: ptr(r, bias), Offset: 12, Tiled: tiled,
				KeyHeads: keyHeads, ValueHeads: heads, KeyDim: keyDim, ValueDim: valueDim,
			}
			for _, op.Batch = range r.calls(op.Offset/4+heads*keyDim*valueDim, 4, tokens-4) {
				r.run(&op)
			}
			var state [heads][valueDim][keyDim]float64
			r.expect(fmt.Sprint("tiled ", tiled), out, tabulate(len(out), func(i int) float64 {
				gate, h, in := i/valueDim, i/valueDim%heads, qkv[i/valueDim/heads*width:]
				keyHead := map[bool]int{false: h / (heads / keyHeads), true: h % keyHeads}[tiled]
				q, k := unit(in[keyHead*keyDim:], 1/math.Sqrt(keyDim)), unit(in[(keyHeads+keyHead)*keyDim:], 1)
				column := state[h][i%valueDim][:]
				for j := range column {
					column[j] *= math.Pow(1+math.Exp(float64(decay[gate]+bias[h])), float64(rate[h]))
				}
				delta := logistic(float64(beta[gate])) * (float64(in[2*keyHeads*keyDim+i%(heads*valueDim)]) - inner(column, k))
				for j := range column {
					column[j] += k[j] * delta
				}
				return inner(column, q)
			}), precise)
		}
	})
}
