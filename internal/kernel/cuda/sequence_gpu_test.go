//go:build gpu

package cuda_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/internal/kernel/cuda"
	"github.com/sluice/sluice/internal/testing/kerneltest"
)

// rotatedAttention returns attention of the given sizes, behind the norm and rotation of each head.
func rotatedAttention(r *kerneltest.Rig, sizes kernel.Attention, sequences ...kerneltest.Sequence) []kernel.Op {
	var ops []kernel.Op
	a, positions := r.Attention(sizes, sequences...), r.Positions(sequences...)
	rotate := func(x device.Ptr, heads int) device.Ptr {
		n := a.Tokens * heads * a.HeadDim
		norm := &kernel.RMSNorm{X: x, Weight: r.Uniform(a.HeadDim, 0.5, 1.5), Out: r.Output(n), Rows: a.Tokens * heads, Width: a.HeadDim, Eps: 1e-6}
		rope := &kernel.Rope{
			X: norm.Out, Out: r.Output(n), Frequencies: r.Frequencies(a.HeadDim),
			Tokens: a.Tokens, Heads: heads, HeadDim: a.HeadDim, Dims: a.HeadDim, Positions: positions, Magnitude: 1,
		}
		ops = append(ops, norm, rope)
		return rope.Out
	}
	a.Q, a.K = rotate(a.Q, a.Heads), rotate(a.K, a.KVHeads)
	return append(ops, a)
}

// headShapes are those of Qwen3-30B-A3B, OLMoE, gpt-oss and Qwen3.5: heads, key heads and head size.
var headShapes = [][3]int{{32, 4, 128}, {16, 16, 128}, {64, 8, 64}, {16, 2, 256}}

func eachHeadShape(b *testing.B, batches [][]kerneltest.Sequence, f func(*testing.B, *kerneltest.Rig, kernel.Attention, []kerneltest.Sequence)) {
	dev := openGPU(b)
	backend := cuda.New(dev)
	for _, h := range headShapes {
		for _, batch := range batches {
			b.Run(fmt.Sprintf("%dx%dx%d/%dx%d+%d", h[0], h[1], h[2], len(batch), batch[0].Past, batch[0].Rows), func(b *testing.B) {
				f(b, kerneltest.NewRig(b, dev, backend), kernel.Attention{Heads: h[0], KVHeads: h[1], HeadDim: h[2]}, batch)
			})
		}
	}
}

func decoding(sequences, past int) []kerneltest.Sequence {
	return slices.Repeat(kerneltest.Decoding(past), sequences)
}

// An iteration is eight layers, whose long caches do not fit in L2 together.
func BenchmarkAttendToken(b *testing.B) {
	const layers = 8
	batches := [][]kerneltest.Sequence{decoding(1, 99), decoding(1, 299), decoding(1, 999), decoding(1, 4095), decoding(8, 299)}
	eachHeadShape(b, batches, func(b *testing.B, r *kerneltest.Rig, sizes kernel.Attention, batch []kerneltest.Sequence) {
		sizes.Decode = true
		var ops []kernel.Op
		for range layers {
			ops = slices.Concat(ops, rotatedAttention(r, sizes, batch...))
		}
		r.Time(b, ops...)
		b.ReportMetric(b.Elapsed().Seconds()*1e6/float64(b.N*layers), "µs/layer")
	})
}

func BenchmarkAttendPrompt(b *testing.B) {
	batches := [][]kerneltest.Sequence{{{Rows: 512}}, {{Rows: 4096}}, {{Past: 4096, Rows: 4}}}
	eachHeadShape(b, batches, func(b *testing.B, r *kerneltest.Rig, a kernel.Attention, batch []kerneltest.Sequence) {
		r.Time(b, r.Attention(a, batch...))
		flops := 4 * a.Heads * a.HeadDim * batch[0].Rows * (batch[0].Past + batch[0].Rows/2)
		b.ReportMetric(float64(flops)*float64(b.N)/b.Elapsed().Seconds()/1e12, "TFLOP/s")
	})
}

func BenchmarkNormAndRope(b *testing.B) {
	r := openRig(b)
	r.Time(b, rotatedAttention(r, kernel.Attention{Heads: 32, KVHeads: 4, HeadDim: 128}, kerneltest.Sequence{Rows: 4096})[:4]...)
}

func BenchmarkDeltaNet(b *testing.B) {
	const heads, dim, channels, taps = 32, 128, 8192, 4
	dev := openGPU(b)
	backend := cuda.New(dev)
	for _, tokens := range []int{1, 4096} {
		b.Run(fmt.Sprint("CausalConv/", tokens), func(b *testing.B) {
			r := kerneltest.NewRig(b, dev, backend)
			first := r.CausalConv(kernel.CausalConv{Channels: channels, Taps: taps}, kerneltest.Sequence{Rows: 1})
			r.Run(first)
			r.Time(b, r.CausalConv(*first, kerneltest.Sequence{Past: 1, Rows: tokens}))
		})
		b.Run(fmt.Sprint("DeltaRule/", tokens), func(b *testing.B) {
			r := kerneltest.NewRig(b, dev, backend)
			first := r.DeltaRule(kernel.DeltaRule{KeyHeads: heads / 2, ValueHeads: heads, KeyDim: dim, ValueDim: dim}, kerneltest.Sequence{Rows: 1})
			r.Run(first)
			r.Time(b, r.DeltaRule(*first, kerneltest.Sequence{Past: 1, Rows: tokens}))
		})
	}
}

func BenchmarkOuter(b *testing.B) {
	const rows, cols = 768, 2048
	dev := openGPU(b)
	backend := cuda.New(dev)
	for _, tokens := range []int{16, 512} {
		b.Run(fmt.Sprint(tokens), func(b *testing.B) {
			r := kerneltest.NewRig(b, dev, backend)
			r.Time(b, &kernel.Outer{Grad: r.Normal(tokens*rows, 1), X: r.Normal(tokens*cols, 1), Out: r.Output(rows * cols), Tokens: tokens, Rows: rows, Cols: cols})
			b.ReportMetric(2*rows*cols*float64(tokens*b.N)/b.Elapsed().Seconds()/1e12, "TFLOP/s")
		})
	}
}

// The shapes are those of DeepSeek-V3, GLM-4.7-Flash and the global layers of Gemma 4.
func BenchmarkAttendWide(b *testing.B) {
	dev := openGPU(b)
	backend := cuda.New(dev)
	for _, a := range []kernel.Attention{
		{Heads: 128, KVHeads: 1, HeadDim: 64, Latent: 512}, {Heads: 20, KVHeads: 1, HeadDim: 64, Latent: 512}, {Heads: 16, KVHeads: 2, HeadDim: 512},
	} {
		for _, s := range []kerneltest.Sequence{{Past: 299, Rows: 1}, {Past: 16383, Rows: 1}, {Past: 2048, Rows: 128}} {
			b.Run(fmt.Sprintf("%dx%d+%d/%d+%d", a.Heads, a.HeadDim, a.Latent, s.Past, s.Rows), func(b *testing.B) {
				r := kerneltest.NewRig(b, dev, backend)
				a.Decode = s.Rows == 1
				r.Time(b, r.Attention(a, s))
			})
		}
	}
}

func BenchmarkAttentionBack(b *testing.B) {
	batches := [][]kerneltest.Sequence{{{Rows: 4096}}, slices.Repeat([]kerneltest.Sequence{{Rows: 128}}, 32)}
	for _, exact := range []bool{false, true} {
		b.Run(fmt.Sprint("exact=", exact), func(b *testing.B) {
			eachHeadShape(b, batches, func(b *testing.B, r *kerneltest.Rig, a kernel.Attention, batch []kerneltest.Sequence) {
				r.Time(b, r.AttentionBack(kernel.AttentionBack{Attention: a, Exact: exact}, batch...))
			})
		})
	}
}

// The shapes are those of GLM-4.7-Flash and the global layers of Gemma 4.
func BenchmarkAttentionBackWide(b *testing.B) {
	for _, a := range []kernel.Attention{{Heads: 20, KVHeads: 1, HeadDim: 64, Latent: 512}, {Heads: 16, KVHeads: 2, HeadDim: 512}} {
		b.Run(fmt.Sprintf("%dx%d+%d", a.Heads, a.HeadDim, a.Latent), func(b *testing.B) {
			r := openRig(b)
			r.Time(b, r.AttentionBack(kernel.AttentionBack{Attention: a}, kerneltest.Sequence{Rows: 4096}))
		})
	}
}

func BenchmarkDeltaRuleBack(b *testing.B) {
	r := openRig(b)
	r.Time(b, r.DeltaRuleBack(kernel.DeltaRule{KeyHeads: 16, ValueHeads: 32, KeyDim: 128, ValueDim: 128}, kerneltest.Sequence{Rows: 4096}))
}
