package cpu

import (
	"fmt"
	"math"
	"math/cmplx"
	"slices"
	"testing"

	"github.com/sluice/sluice/internal/kernel"
)

func TestRopeMultipliesCouplesAsComplexNumbers(t *testing.T) {
	const tokens, heads, headDim, dims, past = 3, 2, 16, 8, 100000
	r, frequencies := newRig(t, plain{}, 1), []float32{1, 0.3, 0.01, 1e-4}
	for _, interleaved := range []bool{false, true} {
		x, out := r.normals(tokens*heads*headDim), blank(tokens*heads*headDim)
		r.run(&kernel.Rope{
			X: ptr(r, x), Out: ptr(r, out), Frequencies: ptr(r, frequencies), Magnitude: 1.25, Interleaved: interleaved,
			Tokens: tokens, Heads: heads, HeadDim: headDim, Dims: dims, Past: past,
		})
		want := wide(x)
		for h := range tokens * heads {
			for i, f := range frequencies {
				a, b := &want[h*headDim+i], &want[h*headDim+i+dims/2]
				if interleaved {
					a, b = &want[h*headDim+2*i], &want[h*headDim+2*i+1]
				}
				z := complex(*a, *b) * cmplx.Rect(1.25, float64(float32(past+h/heads)*f))
				*a, *b = real(z), imag(z)
			}
		}
		r.expect(fmt.Sprint("interleaved ", interleaved), out, want, precise)
	}
}

type attentionCase struct {
	op                  kernel.Attention
	q, out, sinks       []float32
	keys, values, cache []float32 // the cache starts with the past keys alone
}

func (r *rig) attentionCase(op kernel.Attention, sinks bool) attentionCase {
	width := op.KVHeads * op.HeadDim
	past, all := op.Past*width, (op.Past+op.Tokens)*width
	c := attentionCase{q: r.normals(op.Tokens * op.Heads * op.HeadDim), keys: r.normals(all), values: r.normals(all)}
	c.out, c.cache = blank(len(c.q)), slices.Concat(c.keys[:past], blank(all-past))
	if sinks {
		c.sinks = r.normals(op.Heads)
	}
	op.Q, op.Out, op.K, op.V = ptr(r, c.q), ptr(r, c.out), ptr(r, c.keys[past:]), ptr(r, c.values[past:])
	op.Keys, op.Values = ptr(r, c.cache), ptr(r, slices.Concat(c.values[:past], blank(all-past)))
	op.Sinks, op.Scale = ptr(r, c.sinks), 0.375
	c.op = op
	return c
}

func (c attentionCase) want() []float64 {
	op, q, keys := c.op, wide(c.q), wide(c.keys)
	var want []float64
	for i := range op.Tokens * op.Heads {
		position, head := op.Past+i/op.Heads, i%op.Heads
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
		for i, op := range []kernel.Attention{
			{Tokens: 1, Heads: 1, KVHeads: 1, HeadDim: 8},
			{Tokens: 1, Past: 1100, Heads: 16, KVHeads: 2, HeadDim: 128},
			{Tokens: 70, Past: 61, Heads: 2, KVHeads: 2, HeadDim: 24},
			{Tokens: 33, Past: 150, Heads: 10, KVHeads: 2, HeadDim: 64, Window: 128},
			{Tokens: 70, Heads: 3, KVHeads: 1, HeadDim: 256, Window: 5},
			{Tokens: 2, Past: 9, Heads: 100, KVHeads: 1, HeadDim: 8},
		} {
			c := r.attentionCase(op, i%2 == 1)
			r.run(&c.op)
			r.expect(fmt.Sprintf("%+v", op), c.out, c.want(), 3*precise)
			r.expect("the cache", c.cache, wide(c.keys), 0)
		}
	})
}

func TestANaNKeyReachesTheTokensThatSeeItAndNoOthers(t *testing.T) {
	eachSet(t, func(r *rig) {
		const size = 2 * 8
		c := r.attentionCase(kernel.Attention{Tokens: 9, Heads: 2, KVHeads: 1, HeadDim: 8, Window: 3}, false)
		c.keys[4*8] = nan
		r.run(&c.op)
		for i, v := range c.out {
			if token := i / size; (v != v) != (4 <= token && token < 7) {
				r.Fatalf("token %d has %v", token, v)
			}
		}
	})
}

func TestCausalConvMatchesFloat64AcrossCalls(t *testing.T) {
	eachSet(t, func(r *rig) {
		const tokens, channels = 12, 19
		for _, taps := range []int{1, 4, kernel.MaxConv} {
			x, weight, out := r.normals(tokens*channels), r.normals(channels*taps), blank(tokens*channels)
			op := kernel.CausalConv{Weight: ptr(r, weight), Channels: channels, Taps: taps}
			for _, call := range [][2]int{{0, 2}, {2, 3}, {3, tokens}} {
				op.X, op.Out, op.Tokens = ptr(r, x[call[0]*channels:]), ptr(r, out[call[0]*channels:]), call[1]-call[0]
				op.Before, op.After = op.After, ptr(r, blank((taps-1)*channels))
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
				Rate: ptr(r, rate), DecayBias: ptr(r, bias), Tiled: tiled,
				KeyHeads: keyHeads, ValueHeads: heads, KeyDim: keyDim, ValueDim: valueDim,
			}
			for _, call := range [][2]int{{0, 4}, {4, tokens}} {
				first := call[0] * heads
				op.QKV, op.Decay, op.Beta = ptr(r, qkv[call[0]*width:]), ptr(r, decay[first:]), ptr(r, beta[first:])
				op.Out, op.Tokens = ptr(r, out[first*valueDim:]), call[1]-call[0]
				op.Before, op.After = op.After, ptr(r, blank(heads*keyDim*valueDim))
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
