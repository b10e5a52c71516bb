package cuda_test

import (
	"testing"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/kernel"
)

// routedBlock returns a router and experts that may be missing, on made-up addresses.
func routedBlock(tokens int) []kernel.Op {
	const hidden, width, experts, topK = 512, 256, 16, 4
	var last device.Ptr
	array := func() device.Ptr { last += 1 << 20; return last }
	logits := &kernel.MatMul{
		W: kernel.Matrix{Type: quant.F32, Rows: experts, Cols: hidden, Data: array()},
		X: array(), Out: array(), Tokens: tokens, Decode: true,
	}
	route := &kernel.Route{Routing: kernel.Routing{Experts: experts, TopK: topK}, Logits: logits.Out, IDs: array(), Weights: array(), Tokens: tokens}
	inward := kernel.Projection{Type: quant.Q4_K, Rows: width, Cols: hidden, BiasOffset: -1}
	down := kernel.Projection{Type: quant.Q4_K, Rows: hidden, Cols: width, BiasOffset: -1}
	return []kernel.Op{logits, route, &kernel.CachedExperts{
		FFN: &kernel.FFN{Gate: inward, Up: inward, Down: down, Gated: true},
		IDs: route.IDs, Slots: array(), X: logits.X, Out: array(), Tokens: tokens, TopK: topK,
		Misses: kernel.Misses{Sources: array(), Pieces: 3, Victims: array(), Log: array()},
	}}
}

func TestMissesCostOneTokenNoLaunch(t *testing.T) {
	wantLaunches(t, []string{"vector_router", "vector_bytes", "vector_bytes"}, routedBlock(1)...)
	wantLaunches(t, []string{"dispatch", "vector_bytes", "vector_bytes"}, routedBlock(1)[2])
}

func TestOnlyABatchThatOutgrowsAJobHasLaunchesForLaterOnes(t *testing.T) {
	const product = "vector_bytes_4"
	wantLaunches(t, []string{"vector_router", "dispatch", product, product}, routedBlock(4)...)
	wantLaunches(t, []string{"vector_router", "dispatch", product, product, product, product}, routedBlock(5)...)
}
