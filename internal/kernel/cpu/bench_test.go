package cpu_test

import (
	"bytes"
	"cmp"
	"fmt"
	"runtime"
	"slices"
	"testing"

	"github.com/sluice/sluice/device/host"
	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/internal/kernel/cpu"
	"github.com/sluice/sluice/internal/testing/kerneltest"
)

// coldBytes of weights are more than a cache holds, so they come from memory as a model's do.
const coldBytes = 192 << 20

// A workload returns its operations, with the bytes of weights and the multiply-adds that they take.
type workload func(r *kerneltest.Rig) (ops []kernel.Op, size, products int)

func measure(b *testing.B, name string, w workload) {
	for set, backend := range cpu.Backends(runtime.GOMAXPROCS(0)) {
		b.Run(set+"/"+name, func(b *testing.B) {
			dev := host.New()
			b.Cleanup(func() { _ = dev.Close() })
			r := kerneltest.NewRig(b, dev, backend)
			ops, size, products := w(r)
			launches := r.Lower(ops...)
			for b.Loop() {
				if err := cmp.Or(r.Stream().Launch(launches...), r.Stream().Sync()); err != nil {
					b.Fatal(err)
				}
			}
			each := float64(b.Elapsed().Nanoseconds()) / float64(b.N)
			b.ReportMetric(float64(size)/each, "GB/s")
			b.ReportMetric(2*float64(products)/each, "GFLOP/s") // for one token, twice the weights a second
		})
	}
}

// weights returns n rows that repeat a few random ones, which is quicker than drawing them all.
func weights(r *kerneltest.Rig, t quant.Type, rows, cols int) kernel.Matrix {
	data := bytes.Repeat(quant.Random(t, 64*cols, r.Rand()), rows/64)
	w := kernel.Matrix{Type: t, Rows: rows, Cols: cols, Data: r.Bytes(data)}
	if quant.Apart(t) {
		w.Scales = r.Bytes(quant.RandomScales(t, rows, cols, r.Rand()))
	}
	return w
}

func matMul(t quant.Type, tokens, rows int, exact bool) workload {
	const cols = 2048
	return func(r *kerneltest.Rig) ([]kernel.Op, int, int) {
		op := &kernel.MatMul{W: weights(r, t, rows, cols), X: r.Normal(tokens*cols, 1), Out: r.Output(tokens * rows), Tokens: tokens, Exact: exact, Decode: tokens <= 16}
		return []kernel.Op{op}, rows*quant.Size(t, cols) + quant.ScalesSize(t, rows, cols), tokens * rows * cols
	}
}

func coldRows(t quant.Type) int { return coldBytes / quant.Size(t, 2048) &^ 63 }

func BenchmarkOneToken(b *testing.B) {
	for _, t := range slices.Concat(quant.Types(), quant.ApartTypes()) {
		measure(b, t.String(), matMul(t, 1, coldRows(t), false))
	}
	measure(b, "Q4_K,exact", matMul(quant.Q4_K, 1, coldRows(quant.Q4_K), true))
}

func BenchmarkFewTokens(b *testing.B) {
	for _, tokens := range []int{2, 3, 4, 8, 16} {
		measure(b, fmt.Sprint("Q4_K,", tokens), matMul(quant.Q4_K, tokens, coldRows(quant.Q4_K), false))
	}
}

func BenchmarkPrompt(b *testing.B) {
	for _, t := range slices.Concat(quant.Types(), quant.ApartTypes()) {
		measure(b, t.String(), matMul(t, 128, 4096, false))
	}
	measure(b, "Q4_K,exact", matMul(quant.Q4_K, 128, 4096, true))
}

// BenchmarkExperts runs top-8 of 64 experts of 2048×1024, for 128 tokens or for eight single ones.
func BenchmarkExperts(b *testing.B) {
	const hidden, width, experts, topK = 2048, 1024, 64, 8
	for _, tokens := range []int{1, 128} {
		measure(b, fmt.Sprint(tokens), func(r *kerneltest.Rig) (ops []kernel.Op, size, products int) {
			ffn, slots := r.Experts(kerneltest.ExpertShape{Hidden: hidden, Width: width, Gate: quant.Q4_K, Up: quant.Q4_K, Down: quant.Q4_K}, experts)
			for among := range slices.Chunk(slots, min(experts, tokens*topK)) {
				groups, pairs := r.Groups(among, tokens, topK)
				ops = append(ops, &kernel.Experts{
					FFN: ffn, Groups: groups, Pairs: pairs, Tokens: tokens, TopK: topK, Decode: tokens == 1,
					X: r.Normal(tokens*hidden, 1), Out: r.Output(tokens * topK * hidden),
				})
				size += len(groups) * quant.Size(quant.Q4_K, 3*hidden*width)
			}
			return ops, size, len(ops) * tokens * topK * 3 * hidden * width
		})
	}
}

// BenchmarkTraining takes each of a step's three products through many float32 matrices.
func BenchmarkTraining(b *testing.B) {
	const rows, cols = 768, 2048
	for _, tokens := range []int{8, 64} {
		for _, name := range []string{"MatMul", "MatMulBack", "Outer"} {
			measure(b, fmt.Sprint(name, ",", tokens), func(r *kerneltest.Rig) (ops []kernel.Op, size, products int) {
				x, y, xGrad, yGrad := r.Normal(tokens*cols, 1), r.Output(tokens*rows), r.Output(tokens*cols), r.Normal(tokens*rows, 1)
				for ; size < coldBytes; size += 4 * rows * cols {
					w := weights(r, quant.F32, rows, cols)
					ops = append(ops, map[string]kernel.Op{
						"MatMul":     &kernel.MatMul{W: w, X: x, Out: y, Tokens: tokens},
						"MatMulBack": &kernel.MatMulBack{W: w, Grad: yGrad, Out: xGrad, Tokens: tokens},
						"Outer":      &kernel.Outer{Grad: yGrad, X: x, Out: w.Data, Tokens: tokens, Rows: rows, Cols: cols},
					}[name])
				}
				return ops, size, size / 4 * tokens
			})
		}
	}
}

func BenchmarkAttention(b *testing.B) {
	for _, c := range []struct{ tokens, past int }{{1, 256}, {1, 16384}, {128, 0}, {128, 4096}} {
		measure(b, fmt.Sprintf("%d after %d", c.tokens, c.past), func(r *kerneltest.Rig) ([]kernel.Op, int, int) {
			op := r.Attention(kernel.Attention{Heads: 32, KVHeads: 4, HeadDim: 128, Decode: c.tokens == 1}, kerneltest.Sequence{Past: c.past, Rows: c.tokens})
			return []kernel.Op{op}, 2 * 4 * (c.past + c.tokens) * 4 * 128, c.tokens * (2*c.past + c.tokens + 1) * 32 * 128
		})
	}
}

// BenchmarkSparseAttention has the heads and the budgets of GLM-5, GLM-5.3-Flash and Qwen4.
func BenchmarkSparseAttention(b *testing.B) {
	const past, seen = 16383, 2048
	for _, c := range []struct{ heads, kvHeads, headDim, latent, groupSize int }{{64, 1, 64, 512, 1}, {64, 1, 0, 512, 4}, {24, 2, 256, 0, 4}} {
		measure(b, fmt.Sprintf("%d+%d in groups of %d", c.headDim, c.latent, c.groupSize), func(r *kerneltest.Rig) ([]kernel.Op, int, int) {
			sizes := kernel.Attention{Heads: c.heads, KVHeads: c.kvHeads, HeadDim: c.headDim, Latent: c.latent, Decode: true}
			op, groups := r.Attention(sizes, kerneltest.Sequence{Past: past, Rows: 1}), make([]int32, seen/c.groupSize)
			for i := range groups {
				groups[i] = int32(i * (past + 1) / seen)
			}
			op.Selection = kernel.Selection{Groups: r.Ints(groups), GroupSize: c.groupSize, Best: len(groups)}
			width := c.headDim + op.ValueDim()
			return []kernel.Op{op}, 4 * seen * c.kvHeads * width, seen * c.heads * (width + c.latent)
		})
	}
}

func BenchmarkDeltaRule(b *testing.B) {
	for _, tokens := range []int{1, 128} {
		measure(b, fmt.Sprint(tokens), func(r *kerneltest.Rig) ([]kernel.Op, int, int) {
			op := r.DeltaRule(kernel.DeltaRule{KeyHeads: 16, ValueHeads: 32, KeyDim: 128, ValueDim: 128}, kerneltest.Sequence{Rows: tokens})
			return []kernel.Op{op}, 4 * 32 * 128 * 128, 3 * tokens * 32 * 128 * 128
		})
	}
}
