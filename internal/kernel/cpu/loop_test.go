package cpu

import (
	"testing"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/kernel"
)

// inOrder is a rig that allocates nothing to run tasks, and counts its loops.
type inOrder struct {
	*rig
	loops int
}

func (h *inOrder) Parallel(tasks int, f func(task, worker int)) {
	h.loops++
	for task := range tasks {
		f(task, task%h.workers)
	}
}

// largeOps returns operations that are worth spreading over the cores.
func (r *rig) largeOps() []kernel.Op {
	const rows, width, n = 520, 256, 520 * 256
	x, out, other := ptr(r, r.normals(n)), ptr(r, blank(n)), ptr(r, blank(n))
	ids, routing := ptr(r, make([]int32, 2*rows)), kernel.Routing{Experts: 16, TopK: 2, Scale: 1}
	w, _ := r.weights(quant.Q4_K, 96, width)
	halves, _ := r.weights(quant.F16, 96, width)
	experts := r.expertsCase([3]quant.Type{quant.Q4_K, quant.F32, quant.Q8_0}, kernel.SiLU, true, 1, 9)
	apart := r.expertsCase(scalesApart, kernel.SiLU, true, 1, 9)
	exact := apart.op
	exact.Exact = true
	slots := ptr(r, []device.Ptr{experts.op.Groups[0].Slot})
	attention := r.attentionCase(kernel.Attention{Tokens: 9, Heads: 6, KVHeads: 2, HeadDim: 40}, 300, true)
	batch := r.batch(kernel.Span{Rows: 80, Before: x, After: other})
	return []kernel.Op{
		&kernel.Rope{X: x, Out: out, Positions: ids, Frequencies: x, Tokens: rows, Heads: 4, HeadDim: 64, Dims: 8},
		&attention.op,
		&kernel.CausalConv{Batch: batch, X: x, Weight: x, Out: out, Channels: width, Taps: 4},
		&kernel.DeltaRule{Batch: batch, QKV: x, Decay: x, Beta: x, Rate: x, DecayBias: x, Out: out, KeyHeads: 1, ValueHeads: 2, KeyDim: 32, ValueDim: 32},
		&kernel.TopK{X: x, Out: out, Rows: rows, Width: width, K: 2},
		&kernel.CachedExperts{FFN: experts.op.FFN, Slots: slots, IDs: ptr(r, make([]int32, 9)), X: x, Out: out, Tokens: 9, TopK: 1},
		&kernel.Embed{Table: w, IDs: ids, Out: out, Tokens: rows},
		&kernel.MatMul{W: w, X: x, Out: out, Tokens: 24},
		&kernel.MatMul{W: halves, Bias: x, X: x, Out: out, Tokens: 24},
		&kernel.RMSNorm{X: x, Weight: x, Out: out, Rows: rows, Width: width},
		&kernel.Binary{A: x, B: x, Out: out, N: n},
		&kernel.Scale{X: x, Out: out, N: n},
		&kernel.Activate{Gate: x, Up: x, Out: out, N: 2 * taskCost},
		&kernel.Route{Routing: routing, Logits: x, IDs: ids, Weights: out, Tokens: rows},
		&experts.op, &apart.op, &exact,
		&kernel.Combine{Results: x, Shared: x, Out: out, Tokens: rows / 2, TopK: 2, Width: width},
		&kernel.MatMulBack{W: w, Grad: x, Out: out, Tokens: batchTokens + 1},
		&kernel.Outer{Grad: x, X: x, Out: out, Tokens: 24, Rows: 96, Cols: width},
		&kernel.ActivateBack{Gate: x, Up: x, Grad: x, GateGrad: out, UpGrad: other, N: taskCost},
		&kernel.RMSNormBack{X: x, Weight: x, Grad: x, Out: out, Rows: rows, Width: width},
		&kernel.Gather{X: x, Out: out, Rows: rows, Width: width, Divisor: 1},
		&kernel.Scatter{X: x, Out: out, Rows: rows, Width: width},
		&kernel.RowDot{A: x, B: x, Out: out, Rows: rows, Width: width},
		&kernel.RouteBack{Routing: routing, Logits: x, IDs: ids, Grad: x, Out: out, Tokens: rows},
	}
}

func TestALaunchAllocatesNothingWhenItRunsAgain(t *testing.T) {
	eachSet(t, func(r *rig) {
		ops := r.largeOps()
		launches, err := r.Lower(nil, ops, kernel.Workspace{Scratch: ptr(r, blank(r.Scratch(ops)/4))})
		if err != nil {
			r.Fatal(err)
		}
		for _, k := range launches {
			host := &inOrder{rig: r}
			if n := testing.AllocsPerRun(2, func() { k.Run(host) }); n > 0 || host.loops == 0 {
				r.Errorf("%s makes %v allocations, with %d parallel loops", k.Name, n, host.loops)
			}
		}
	})
}
