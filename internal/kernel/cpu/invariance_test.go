package cpu

import (
	"fmt"
	"slices"
	"testing"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/kernel"
)

const cutTokens = batchTokens + 6

// sameHoweverCut runs an operation on cutTokens tokens at once, and then in pieces on other numbers
// of workers. Each token has an input and an output of the given widths.
func (r *rig) sameHoweverCut(what string, in, out int, op func(x, y device.Ptr, tokens int) kernel.Op) {
	r.Helper()
	x := ptr(r, r.normals(cutTokens*in))
	play := func(workers int, pieces ...int) []float32 {
		r.workers = workers
		y, first := blank(cutTokens*out), 0
		for _, n := range pieces {
			r.run(op(x.Add(4*first*in), ptr(r, y[first*out:]), n))
			first += n
		}
		return y
	}
	whole := wide(play(1, cutTokens))
	r.expect(what+" in pieces", play(7, 1, 2, 3, 4, 5, 13, cutTokens-28), whole, 0)
	r.expect(what+" one by one", play(2, slices.Repeat([]int{1}, cutTokens)...), whole, 0)
}

func TestATokenHasTheSameProductInAnyCompany(t *testing.T) {
	eachSet(t, func(r *rig) {
		const rows = 38
		for _, kind := range quant.Types() {
			for _, cols := range slices.Compact([]int{awkward(kind), roundUp(awkward(kind), 16)}) {
				w, _ := r.weights(kind, rows, cols)
				bias := ptr(r, r.normals(rows))
				for _, exact := range []bool{false, true} {
					r.sameHoweverCut(fmt.Sprint(kind, cols, exact), cols, rows, func(x, y device.Ptr, tokens int) kernel.Op {
						return &kernel.MatMul{W: w, Bias: bias, X: x, Out: y, Tokens: tokens, Exact: exact}
					})
				}
			}
		}
	})
}

func TestATokenHasTheSameExpertResultInAnyCompany(t *testing.T) {
	eachSet(t, func(r *rig) {
		for _, exact := range []bool{false, true} {
			c := r.expertsCase([3]quant.Type{quant.Q5_K, quant.BF16, quant.Q4_0}, kernel.GELU, true, 2)
			f, slot := c.op.FFN, c.op.Groups[0].Slot
			r.sameHoweverCut(fmt.Sprint("exact ", exact), f.Up.Cols, f.Down.Rows, func(x, y device.Ptr, tokens int) kernel.Op {
				return &kernel.Experts{FFN: f, Groups: []kernel.Group{{Slot: slot, Count: tokens}}, X: x, Out: y, Tokens: tokens, TopK: 1, Exact: exact}
			})
		}
	})
}

func TestATokenIsNormedRoutedAndCombinedAlikeInAnyCompany(t *testing.T) {
	eachSet(t, func(r *rig) {
		const width, topK = 1003, 3
		weight, ids := ptr(r, r.normals(width)), ptr(r, make([]int32, cutTokens*topK))
		for name, c := range map[string]struct {
			in, out int
			op      func(x, y device.Ptr, tokens int) kernel.Op
		}{
			"RMSNorm": {width, width, func(x, y device.Ptr, tokens int) kernel.Op {
				return &kernel.RMSNorm{X: x, Weight: weight, Out: y, Rows: tokens, Width: width, Eps: 1e-6}
			}},
			"Activate": {width, width, func(x, y device.Ptr, tokens int) kernel.Op {
				return &kernel.Activate{Activation: activation(kernel.GELUTanh), Gate: x, Up: x, Out: y, N: tokens * width}
			}},
			"Route": {width, topK, func(x, y device.Ptr, tokens int) kernel.Op {
				routing := kernel.Routing{Experts: width, TopK: topK, Normalize: true, Scale: 1}
				return &kernel.Route{Routing: routing, Logits: x, IDs: ids, Weights: y, Tokens: tokens}
			}},
			"Combine": {topK * width, width, func(x, y device.Ptr, tokens int) kernel.Op {
				weights := ptr(r, slices.Repeat([]float32{0.6, 0.3, 0.1}, tokens))
				return &kernel.Combine{Results: x, Weights: weights, Out: y, Tokens: tokens, TopK: topK, Width: width}
			}},
		} {
			r.sameHoweverCut(name, c.in, c.out, c.op)
		}
	})
}
