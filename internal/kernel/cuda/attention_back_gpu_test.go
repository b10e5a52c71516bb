//go:build gpu

package cuda_test

import (
	"math"
	"testing"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/internal/testing/kerneltest"
)

// The CPU's twin is too slow for a whole step of a real model, so the reference is the GPU's float32.
func TestAttentionBackOnTensorCoresFollowsFloat32AtAnyScale(t *testing.T) {
	const tokens, heads, kvHeads, dim = 4096, 32, 4, 128
	r := openRig(t)
	op := r.AttentionBack(kernel.AttentionBack{Attention: kernel.Attention{Heads: heads, KVHeads: kvHeads, HeadDim: dim}}, kerneltest.Sequence{Rows: tokens})
	op.Scale *= 3
	for _, size := range []float32{1e-9, 1e9} {
		op.Grad = r.Normal(tokens*heads*dim, size)
		gradients := func(exact bool) [][]float32 {
			op.Exact = exact
			r.Run(op)
			read := func(p device.Ptr, heads int) []float32 { return r.Read(p, tokens*heads*dim) }
			return [][]float32{read(op.QGrad, heads), read(op.KGrad, kvHeads), read(op.VGrad, kvHeads)}
		}
		got, want := gradients(false), gradients(true)
		for i, name := range []string{"queries", "keys", "values"} {
			var errors, squares float64
			for j, w := range want[i] {
				diff := float64(got[i][j] - w)
				errors, squares = errors+diff*diff, squares+float64(w)*float64(w)
			}
			relative := math.Sqrt(errors / squares)
			t.Logf("gradients of %g: the error for the %s is %.2g", size, name, relative)
			if !(relative <= 2e-3) {
				t.Fail()
			}
		}
	}
}
