package cpu

import (
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/kernel"
)

// An expertsCase is an Experts of top-2 whose groups have the given counts, and its answer.
type expertsCase struct {
	op   kernel.Experts
	out  []float32
	want []float64
}

func (r *rig) expertsCase(types [3]quant.Type, f kernel.Function, gated bool, counts ...int) expertsCase {
	const hidden = 256
	width, n := roundUp(288, quant.BlockValues(types[2])), 0
	for _, count := range counts {
		n += count
	}
	x, pairs, ffn := r.normals(n/2*hidden), make([]int32, n), &kernel.FFN{Gated: gated, Activation: activation(f)}
	for i, p := range r.rng.Perm(n) {
		pairs[i] = int32(p)
	}
	c := expertsCase{out: blank(n * hidden), want: make([]float64, n*hidden)}
	c.op = kernel.Experts{FFN: ffn, Pairs: ptr(r, pairs), X: ptr(r, x), Out: ptr(r, c.out), Tokens: n / 2, TopK: 2}
	first := 0
	for _, count := range counts {
		var slot []byte
		project := func(p *kernel.Projection, t quant.Type, rows, cols int) func([]float64) []float64 {
			w, values := r.weights(t, rows, cols)
			bias, size := r.normals(rows), rows*quant.Size(t, cols)
			*p = kernel.Projection{Type: t, Rows: rows, Cols: cols, Offset: len(slot), BiasOffset: len(slot) + size}
			p.ScalesOffset = p.BiasOffset + 4*rows
			slot = slices.Concat(slot, r.Bytes(w.Data, size), r.Bytes(ptr(r, bias), 4*rows), view[byte](r, w.Scales, quant.ScalesSize(t, rows, cols)))
			return func(x []float64) []float64 { return linear(x, values, wide(bias), cols) }
		}
		gate, up := project(&ffn.Gate, types[0], width, hidden), project(&ffn.Up, types[1], width, hidden)
		down := project(&ffn.Down, types[2], hidden, width)
		for _, p := range pairs[first:][:count] {
			in := wide(x[p/2*hidden:][:hidden])
			if gated {
				copy(c.want[p*hidden:], down(activated(f, gate(in), up(in))))
			} else {
				copy(c.want[p*hidden:], down(activated(f, up(in), nil)))
			}
		}
		c.op.Groups = append(c.op.Groups, kernel.Group{Slot: ptr(r, slot), First: first, Count: count})
		first += count
	}
	return c
}

var scalesApart = [3]quant.Type{quant.F8_APART, quant.NVFP4_APART, quant.MXFP4_APART}

func TestExpertsOfMixedTypesMatchFloat64(t *testing.T) {
	eachSet(t, func(r *rig) {
		for i, types := range [][3]quant.Type{
			{quant.Q4_K, quant.Q6_K, quant.Q5_0}, {quant.F16, quant.IQ4_XS, quant.F32}, {quant.F32, quant.Q2_K, quant.Q8_0},
			{quant.Q3_K, quant.BF16, quant.IQ4_NL}, {quant.MXFP4, quant.MXFP4, quant.MXFP4}, scalesApart,
		} {
			c := r.expertsCase(types, kernel.Function(i), i != 2, 1, 2, 7)
			r.run(&c.op)
			r.expect(fmt.Sprint(types), c.out, c.want, 2*coarse)
			c.op.Exact = true
			r.run(&c.op)
			r.expect(fmt.Sprint("exact ", types), c.out, c.want, precise)
		}
	})
}

func TestExpertsGiveTheSameBitsInWavesAndLeaveOtherRowsAlone(t *testing.T) {
	r := newRig(t, available()[0], 3)
	c := r.expertsCase([3]quant.Type{quant.Q4_K, quant.F16, quant.Q4_1}, kernel.SiLU, true, 1, 70, 2, stagedTokens+1, 4)
	r.run(&c.op)
	r.expect("together", c.out, c.want, 2*coarse)
	together, done := wide(c.out), 0
	copy(c.out, blank(len(c.out)))
	for _, g := range slices.Backward(c.op.Groups) {
		wave := c.op
		wave.Groups = []kernel.Group{g}
		r.run(&wave)
		done += g.Count * wave.FFN.Down.Rows
		if written := len(slices.DeleteFunc(wide(c.out), math.IsNaN)); written != done {
			t.Errorf("%d values have been written, not %d", written, done)
		}
	}
	r.expect("in waves", c.out, together, 0)
}

func TestResultsDoNotDependOnWorkersOrOnTheOrderOfTasks(t *testing.T) {
	play := func(r *rig) []float32 {
		const tokens, rows, cols = 5, 203, 1312
		x, y := ptr(r, r.normals(tokens*cols)), ptr(r, r.normals(tokens*rows))
		var outs [][]float32
		for _, kind := range []quant.Type{quant.F32, quant.BF16, quant.Q5_1} {
			w, _ := r.weights(kind, rows, cols)
			one, many, back := blank(rows), blank(tokens*rows), blank(tokens*cols)
			r.run(
				&kernel.MatMul{W: w, X: x, Out: ptr(r, one), Tokens: 1},
				&kernel.MatMul{W: w, X: x, Out: ptr(r, many), Tokens: tokens},
				&kernel.MatMulBack{W: w, Grad: y, Out: ptr(r, back), Tokens: tokens},
			)
			outs = append(outs, one, many, back)
		}
		experts := r.expertsCase([3]quant.Type{quant.Q6_K, quant.F32, quant.Q8_0}, kernel.SiLU, true, 1, 5)
		attention := r.attentionCase(kernel.Attention{Tokens: 9, Heads: 6, KVHeads: 2, HeadDim: 40, Window: 200}, 300, true)
		r.run(&experts.op, &attention.op)
		return slices.Concat(append(outs, experts.out, attention.out)...)
	}
	eachSet(t, func(r *rig) {
		want := wide(play(newRig(r.T, r.routines, 1)))
		for _, workers := range []int{2, 7, 64} {
			r.expect(fmt.Sprint(workers, " workers"), play(newRig(r.T, r.routines, workers)), want, 0)
		}
	})
}

func TestRouteChoosesByItsRules(t *testing.T) {
	r, huge := newRig(t, plain{}, 1), float32(math.Inf(1))
	sigmoids := kernel.Routing{TopK: 3, Scoring: kernel.SigmoidScores}
	grouped := func(top, best int) kernel.Routing {
		return kernel.Routing{TopK: 2, Scoring: kernel.SigmoidScores, Groups: 3, TopGroups: top, GroupBest: best}
	}
	for name, c := range map[string]struct {
		routing      kernel.Routing
		logits, bias []float32
		want         []int32
	}{
		"best first":                    {kernel.Routing{TopK: 2}, []float32{0, 2, -1, 3}, nil, []int32{3, 1}},
		"ties to the lower index":       {kernel.Routing{TopK: 3}, []float32{1, 2, 1, 2}, nil, []int32{1, 3, 0}},
		"a softmax of NaN":              {kernel.Routing{TopK: 2}, []float32{0, nan, 5, huge}, nil, []int32{0, 1}},
		"negative ranks":                {sigmoids, []float32{0, 0, 0, 0}, []float32{-3, -1, -2, -4}, []int32{1, 2, 0}},
		"NaN below minus infinity":      {sigmoids, []float32{math.Float32frombits(droppedBits), 0, 0}, []float32{0, -huge, 0}, []int32{2, 1, 0}},
		"groups by their best":          {grouped(1, 1), []float32{1, 1, -9, 2, 0, 0}, nil, []int32{3, 2}},
		"groups by their best two":      {grouped(1, 2), []float32{1, 1, -9, 2, 0, 0}, nil, []int32{0, 1}},
		"NaN before a group that lost":  {grouped(1, 1), []float32{0, 0, nan, 2, 0, 0}, nil, []int32{3, 2}},
		"a group with NaN is worth NaN": {grouped(2, 2), []float32{nan, 9, 0, 1, 0, 2}, nil, []int32{5, 3}},
	} {
		c.routing.Experts = len(c.logits)
		ids := make([]int32, len(c.want))
		r.run(&kernel.Route{
			Routing: c.routing, Logits: ptr(r, c.logits), SelectionBias: ptr(r, c.bias),
			IDs: ptr(r, ids), Weights: ptr(r, blank(len(ids))), Tokens: 1,
		})
		if !slices.Equal(ids, c.want) {
			t.Errorf("%s: chose %v, not %v", name, ids, c.want)
		}
	}
}

func TestRouteWeightsAndTheirGradientsMatchFloat64(t *testing.T) {
	const tokens, experts, topK = 4, 9, 3
	r := newRig(t, plain{}, 1)
	for i := range 4 {
		routing := kernel.Routing{Experts: experts, TopK: topK, Scoring: kernel.Scoring(i % 2), Normalize: i >= 2, Scale: 2.5}
		logits, grad, ids := r.normals(tokens*experts), r.normals(tokens*topK), make([]int32, tokens*topK)
		weights, back := blank(tokens*topK), blank(tokens*experts)
		r.run(
			&kernel.Route{Routing: routing, Logits: ptr(r, logits), SelectionBias: ptr(r, r.normals(experts)), IDs: ptr(r, ids), Weights: ptr(r, weights), Tokens: tokens},
			&kernel.RouteBack{Routing: routing, Logits: ptr(r, logits), IDs: ptr(r, ids), Grad: ptr(r, grad), Out: ptr(r, back), Tokens: tokens},
		)
		weigh := func(logits []float64) []float64 {
			score := func(pair int) float64 {
				row := logits[pair/topK*experts:]
				if routing.Scoring == kernel.SigmoidScores {
					return logistic(row[ids[pair]])
				}
				return math.Exp(row[ids[pair]]) / total(experts, func(e int) float64 { return math.Exp(row[e]) })
			}
			return tabulate(len(ids), func(pair int) float64 {
				if routing.Normalize {
					return 2.5 * score(pair) / total(topK, func(k int) float64 { return score(pair/topK*topK + k) })
				}
				return 2.5 * score(pair)
			})
		}
		r.expect(fmt.Sprintf("%+v", routing), weights, weigh(wide(logits)), precise)
		r.expect(fmt.Sprintf("gradient of %+v", routing), back, slopes(logits, grad, weigh), precise)
	}
}
