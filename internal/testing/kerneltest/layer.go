package kerneltest

import (
	"fmt"
	"reflect"
	"slices"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/kernel"
)

// A decoder is the shape of a decoder layer, with the options that tell families apart.
type decoder struct {
	name                    string
	weights                 quant.Type
	heads, kvHeads, headDim int
	rotated, past, window   int
	norm                    int // the width that queries and keys are normalised over, if they are
	interleaved, biased     bool
	shared, exact           bool
}

const (
	decoderHidden  = 512
	decoderExperts = 6
	decoderTopK    = 2
)

var decoders = []decoder{
	{name: "normed_heads", weights: quant.Q4_K, heads: 8, kvHeads: 1, headDim: 128, rotated: 128, norm: 128, past: 300},
	{name: "biased", weights: quant.MXFP4, heads: 8, kvHeads: 2, headDim: 64, rotated: 64, past: 40, window: 32, biased: true},
	{name: "normed_rows", weights: quant.Q8_0, heads: 4, kvHeads: 4, headDim: 64, rotated: 64, norm: 256, past: 9},
	{name: "partly_rotated", weights: quant.F16, heads: 4, kvHeads: 2, headDim: 256, rotated: 64, norm: 256, past: 130, shared: true},
	{name: "interleaved", weights: quant.F32, heads: 6, kvHeads: 2, headDim: 40, rotated: 20, norm: 40, interleaved: true, shared: true},
	{name: "exact", weights: quant.Q6_K, heads: 16, kvHeads: 16, headDim: 16, rotated: 16, norm: 16, past: 1, exact: true},
}

// A list is the operations of a layer, each of which writes arrays of its own.
type list struct {
	decoder
	r *Rig
	load
	sequences []Sequence
	ops       []kernel.Op
	sizes     map[device.Ptr]int // of the arrays that ops write
}

// list returns the layer for decoded tokens with pasts of their own, or for two prompts.
func (d decoder) list(r *Rig, n load) *list {
	l := &list{decoder: d, r: r, load: n, sizes: map[device.Ptr]int{}}
	if n.decode {
		l.sequences = Decoding(generate(n.tokens, func(i int) int { return (d.past + 157*i) % 450 })...)
	} else {
		l.sequences = []Sequence{{Past: d.past, Rows: n.tokens - n.tokens/3}, {Rows: n.tokens / 3}}
	}
	x := r.Normal(n.tokens*decoderHidden, 1)
	x = l.add(x, l.attend(l.normalise(x, decoderHidden, decoderHidden)))
	x = l.add(x, l.mix(l.normalise(x, decoderHidden, decoderHidden)))
	l.project(l.normalise(x, decoderHidden, decoderHidden), l.weights, 37, decoderHidden)
	return l
}

// out returns an array of width values for each token.
func (l *list) out(width int) device.Ptr {
	p := l.r.output(l.tokens, width, exactly)
	l.sizes[p] = l.tokens * width
	return p
}

func (l *list) add(a, b device.Ptr) device.Ptr {
	op := &kernel.Binary{A: a, B: b, Out: l.out(decoderHidden), N: l.tokens * decoderHidden}
	l.ops = append(l.ops, op)
	return op.Out
}

func (l *list) normalise(x device.Ptr, width, run int) device.Ptr {
	op := &kernel.RMSNorm{X: x, Weight: l.r.Uniform(run, 0.5, 1.5), Out: l.out(width), Rows: l.tokens * width / run, Width: run, Eps: 1e-6}
	l.ops = append(l.ops, op)
	return op.Out
}

func (l *list) project(x device.Ptr, t quant.Type, rows, cols int) device.Ptr {
	op := &kernel.MatMul{W: l.r.Matrix(t, rows, cols), Bias: l.r.optional(l.biased, rows, 1), X: x, Out: l.out(rows), Tokens: l.tokens, Exact: l.exact, Decode: l.decode}
	l.ops = append(l.ops, op)
	return op.Out
}

// rotate makes the queries or the keys.
func (l *list) rotate(x device.Ptr, heads int) device.Ptr {
	width := heads * l.headDim
	x = l.project(x, l.weights, width, decoderHidden)
	if l.norm > 0 {
		x = l.normalise(x, width, l.norm)
	}
	op := &kernel.Rope{
		X: x, Out: l.out(width), Frequencies: l.r.Frequencies(l.rotated), Tokens: l.tokens, Heads: heads,
		HeadDim: l.headDim, Dims: l.rotated, Positions: l.r.Positions(l.sequences...), Magnitude: 1.1, Interleaved: l.interleaved,
	}
	l.ops = append(l.ops, op)
	return op.Out
}

func (l *list) attend(x device.Ptr) device.Ptr {
	width, kvWidth := l.heads*l.headDim, l.kvHeads*l.headDim
	op := l.r.paged(kernel.Attention{
		Q: l.rotate(x, l.heads), K: l.rotate(x, l.kvHeads), V: l.project(x, quant.Q6_K, kvWidth, decoderHidden),
		Sinks: l.r.optional(l.biased, l.heads, 1), Out: l.out(width), Decode: l.decode,
		Heads: l.heads, KVHeads: l.kvHeads, HeadDim: l.headDim, Window: l.window, Scale: 0.1,
	}, l.sequences)
	l.ops = append(l.ops, op)
	return l.project(op.Out, l.weights, decoderHidden, width)
}

// mix is the MoE block.
func (l *list) mix(x device.Ptr) device.Ptr {
	route := &kernel.Route{
		Routing: kernel.Routing{Experts: decoderExperts, TopK: decoderTopK, Normalize: true, Scale: 1},
		Logits:  l.project(x, quant.F32, decoderExperts, decoderHidden), IDs: l.out(decoderTopK), Weights: l.out(decoderTopK), Tokens: l.tokens,
	}
	ffn, slots := l.r.Experts(ExpertShape{Gate: l.weights, Up: l.weights, Down: quant.Q8_0, Hidden: decoderHidden, Width: 64, Biased: l.biased}, decoderExperts)
	sum := &kernel.Combine{Results: l.out(decoderTopK * decoderHidden), Weights: route.Weights, Out: l.out(decoderHidden), Tokens: l.tokens, TopK: decoderTopK, Width: decoderHidden}
	if l.shared {
		sum.Shared, sum.SharedGate = l.out(decoderHidden), l.project(x, quant.F32, 1, decoderHidden)
		l.ops = append(l.ops, &kernel.Experts{FFN: ffn, Groups: []kernel.Group{{Slot: slots[0], Count: l.tokens}}, X: x, Out: sum.Shared, Tokens: l.tokens, TopK: 1, Decode: l.decode})
	}
	l.ops = append(l.ops, route, l.routed(ffn, slots, x, route.IDs, sum.Results), sum)
	return sum.Out
}

// routed runs the chosen experts. A prompt's are drawn beforehand, as nothing here reads the ids back.
func (l *list) routed(ffn *kernel.FFN, slots []device.Ptr, x, ids, out device.Ptr) kernel.Op {
	if l.decode {
		return &kernel.CachedExperts{FFN: ffn, IDs: ids, Slots: l.r.Bytes(cast[byte](slots)), X: x, Out: out, Tokens: l.tokens, TopK: decoderTopK, Exact: l.exact}
	}
	op := &kernel.Experts{FFN: ffn, X: x, Out: out, Tokens: l.tokens, TopK: decoderTopK, Exact: l.exact}
	op.Groups, op.Pairs = l.r.Groups(slots, l.tokens, decoderTopK)
	return op
}

// arrays returns op's fields that point to arrays written by the list.
func (l *list) arrays(op kernel.Op) []*device.Ptr {
	var fields []*device.Ptr
	for _, field := range reflect.ValueOf(op).Elem().Fields() {
		if p, ok := field.Addr().Interface().(*device.Ptr); ok && l.sizes[*p] > 0 {
			fields = append(fields, p)
		}
	}
	return fields
}

// mentions reports whether any of ops reads or writes p.
func (l *list) mentions(ops []kernel.Op, p device.Ptr) bool {
	return slices.ContainsFunc(ops, func(op kernel.Op) bool {
		return slices.ContainsFunc(l.arrays(op), func(field *device.Ptr) bool { return *field == p })
	})
}

// reorder schedules the list anew. Of the n operations whose inputs are ready, pick chooses one.
func (l *list) reorder(pick func(n int) int) {
	writers := map[device.Ptr]kernel.Op{}
	for _, op := range slices.Backward(l.ops) {
		for _, p := range l.arrays(op) {
			writers[*p] = op
		}
	}
	var done []kernel.Op
	for len(done) < len(l.ops) {
		ready := slices.DeleteFunc(slices.Clone(l.ops), func(op kernel.Op) bool {
			return slices.Contains(done, op) || slices.ContainsFunc(l.arrays(op), func(p *device.Ptr) bool {
				return writers[*p] != op && !slices.Contains(done, writers[*p])
			})
		})
		done = append(done, ready[pick(len(ready))])
	}
	l.ops = done
}

// recycle lets each operation write to an array that is no longer needed, as a heap would have it.
// A fusion that ignores this overwrites what it has yet to read.
func (l *list) recycle() {
	homes := map[device.Ptr]device.Ptr{}
	var free []device.Ptr
	for i, op := range l.ops {
		var dead []device.Ptr
		for _, p := range l.arrays(op) {
			if homes[*p] == 0 {
				homes[*p] = *p
				if j := slices.IndexFunc(free, func(f device.Ptr) bool { return l.sizes[f] >= l.sizes[*p] }); j >= 0 {
					homes[*p] = free[j]
					free = slices.Delete(free, j, j+1)
				}
			}
			if !l.mentions(l.ops[i+1:], *p) {
				dead = append(dead, homes[*p])
			}
			*p = homes[*p]
		}
		free = append(dead, free...)
	}
}

func (l *list) runEach() {
	for _, op := range l.ops {
		l.r.Run(op)
	}
}

// layers requires that a list gives the same bits as its operations do one by one.
func layers(s suite) {
	for i, d := range decoders {
		for _, n := range []load{{1, true}, {6, true}, {33, false}} {
			s.run(rank(i < 2 && n.decode), fmt.Sprint(mode(n.decode), "/", d.name, "/", n.tokens), func(s suite) { checkLayer(s, d, n) })
		}
	}
}

func checkLayer(s suite, d decoder, n load) {
	play := func(skew int, run func(*list)) []result {
		return s.results(skew, func(r *Rig) { run(d.list(r, n)) })
	}
	alone := play(0, (*list).runEach)
	for i, result := range alone {
		if !result.gaps && slices.ContainsFunc(result.values, isGap) {
			s.t.Errorf("result %d, %s, has values that are unwritten or NaN", i, result.name)
		}
	}
	if n.decode {
		s.compare("as a graph", identical, play(0, func(l *list) { l.r.replay(l.ops...) }), alone)
	}
	for i, order := range []func(*list){
		func(*list) {},
		func(l *list) { l.reorder(func(n int) int { return n - 1 }) },
		func(l *list) { l.reorder(l.r.rng.IntN) },
	} {
		together := play(4*(i%2), func(l *list) { order(l); l.r.Run(l.ops...) })
		s.compare(fmt.Sprint("as one list, in order ", i), identical, together, alone)
		if n.decode {
			apart := play(0, func(l *list) { order(l); l.recycle(); l.runEach() })
			together = play(0, func(l *list) { order(l); l.recycle(); l.r.Run(l.ops...) })
			s.compare(fmt.Sprint("with arrays reused, in order ", i), identical, together, apart)
		}
	}
}
