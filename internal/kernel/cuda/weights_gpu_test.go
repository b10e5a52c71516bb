//go:build gpu

package cuda_test

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/internal/kernel/cuda"
	"github.com/sluice/sluice/internal/testing/kerneltest"
)

// A bench times launches on the GPU alone, over more weights than fit in L2.
type bench struct {
	*kerneltest.Rig
	b   *testing.B
	dev device.Device
}

func newBench(b *testing.B, dev device.Device, backend kernel.Backend) bench {
	return bench{kerneltest.NewRig(b, dev, backend), b, dev}
}

func (r bench) must(err error) {
	r.b.Helper()
	if err != nil {
		r.b.Fatal(err)
	}
}

// repeat returns `total` new bytes, filled with copies of the n bytes at p.
func (r bench) repeat(p device.Ptr, n, total int) device.Ptr {
	to, err := r.dev.Alloc(total)
	r.must(err)
	r.b.Cleanup(func() { _, _ = r.Stream().Sync(), r.dev.Free(to) })
	r.must(r.Stream().Copy(to, p, min(n, total)))
	for ; n < total; n *= 2 {
		r.must(r.Stream().Copy(to.Add(n), to, min(n, total-n)))
	}
	return to
}

// floats is Normal, quickly.
func (r bench) floats(n int) device.Ptr {
	const distinct = 4099
	return r.repeat(r.Normal(min(n, distinct), 1), 4*min(n, distinct), 4*n)
}

// matrices returns n random matrices.
func (r bench) matrices(t quant.Type, rows, cols, n int) []kernel.Matrix {
	const distinct = 17
	rowBytes := quant.Size(t, cols)
	sample := r.Matrix(t, distinct, cols)
	all := r.repeat(sample.Data, distinct*rowBytes, n*rows*rowBytes)
	matrices := make([]kernel.Matrix, n)
	for i := range matrices {
		matrices[i] = kernel.Matrix{Type: t, Rows: rows, Cols: cols, Data: all.Add(i * rows * rowBytes)}
		if quant.Apart(t) {
			matrices[i].Scales = r.repeat(sample.Scales, quant.ScalesSize(t, distinct, cols), quant.ScalesSize(t, rows, cols))
		}
	}
	return matrices
}

// experts returns n experts of Qwen3-30B-A3B.
func (r bench) experts(down quant.Type, n int) (*kernel.FFN, []device.Ptr) {
	ffn, one := r.Experts(kerneltest.ExpertShape{Gate: quant.Q4_K, Up: quant.Q4_K, Down: down, Hidden: hidden, Width: width}, 1)
	size := ffn.Down.Offset + hidden*quant.Size(down, width)
	all := r.repeat(one[0], size, n*size)
	slots := make([]device.Ptr, n)
	for i := range slots {
		slots[i] = all.Add(i * size)
	}
	return ffn, slots
}

// time runs the lists in turn, and returns the median seconds that one took. They are queued behind
// other work, which hides the host's cost of launching them and empties L2.
func (r bench) time(lists ...[]kernel.Op) float64 {
	const fillBytes, launchesPerFill = 256 << 20, 8
	var launches []device.Kernel
	for _, ops := range lists {
		launches = append(launches, r.Lower(ops...)...)
	}
	s, spare := r.Stream(), r.floats(fillBytes/4)
	start, err := r.dev.NewEvent()
	r.must(err)
	defer start.Close()
	r.must(s.Launch(launches...))
	var seconds []float64
	for r.b.Loop() {
		for range 4 + len(launches)/launchesPerFill {
			r.must(s.Fill(spare, 1, fillBytes))
		}
		r.must(s.Record(start))
		r.must(s.Launch(launches...))
		r.must(start.Sync())
		began := time.Now()
		r.must(s.Sync())
		seconds = append(seconds, time.Since(began).Seconds()/float64(len(lists)))
	}
	slices.Sort(seconds)
	median := seconds[len(seconds)/2]
	r.b.ReportMetric(median*1e9, "ns/op")
	r.b.ReportMetric(float64(len(launches))/float64(len(lists)), "launches")
	return median
}

// The sizes of Qwen3-30B-A3B.
const (
	hidden, width    = 2048, 768
	heads, kvHeads   = 32, 4
	headDim          = 128
	experts, topK    = 128, 8
	vocabularyLength = 151936
)

// A layer is the operations of one of its layers, in the order in which they are lowered.
type layer struct {
	hits, misses, qkv, attention, out, route []kernel.Op
}

// layers returns n layers. Every other one has Q6_K values and down matrices, as Q4_K_M has.
func (r bench) layers(n, tokens int) []layer {
	decode := tokens <= 32
	array := func(width int) device.Ptr { return r.floats(tokens * width) }
	product := func(w kernel.Matrix, x device.Ptr) *kernel.MatMul {
		return &kernel.MatMul{W: w, X: x, Out: array(w.Rows), Tokens: tokens, Exact: w.Type == quant.F32, Decode: decode}
	}
	addAndNorm := func(x device.Ptr) (*kernel.Binary, *kernel.RMSNorm) {
		sum := &kernel.Binary{A: array(hidden), B: x, Out: array(hidden), N: tokens * hidden}
		return sum, &kernel.RMSNorm{X: sum.Out, Weight: r.floats(hidden), Out: array(hidden), Rows: tokens, Width: hidden, Eps: 1e-6}
	}
	ids, err := r.dev.AllocPinned(4 * tokens * topK)
	r.must(err)
	r.b.Cleanup(func() { _, _ = r.Stream().Sync(), r.dev.FreePinned(ids) })

	layers := make([]layer, n)
	for i := range layers {
		finer := [2]quant.Type{quant.Q4_K, quant.Q6_K}[i%2]
		ffn, slots := r.experts(finer, min(experts, topK*tokens*tokens))
		hits := kernel.Experts{FFN: ffn, X: array(hidden), Out: array(topK * hidden), Tokens: tokens, TopK: topK, Decode: decode}
		hits.Groups, hits.Pairs = r.Groups(slots, tokens, topK)
		misses := hits
		hits.Groups, misses.Groups = hits.Groups[:len(hits.Groups)-1], hits.Groups[len(hits.Groups)-1:]

		combine := &kernel.Combine{Results: hits.Out, Weights: array(topK), Out: array(hidden), Tokens: tokens, TopK: topK, Width: hidden}
		sum, norm := addAndNorm(combine.Out)
		q := product(r.matrices(quant.Q4_K, heads*headDim, hidden, 1)[0], norm.Out)
		k := product(r.matrices(quant.Q4_K, kvHeads*headDim, hidden, 1)[0], norm.Out)
		v := product(r.matrices(finer, kvHeads*headDim, hidden, 1)[0], norm.Out)
		out := product(r.matrices(quant.Q4_K, hidden, heads*headDim, 1)[0], array(heads*headDim))
		sum2, norm2 := addAndNorm(out.Out)
		logits := product(r.matrices(quant.F32, experts, hidden, 1)[0], norm2.Out)
		route := &kernel.Route{
			Routing: kernel.Routing{Experts: experts, TopK: topK, Normalize: true, Scale: 1},
			Logits:  logits.Out, IDs: ids.Ptr, Weights: array(topK), Tokens: tokens,
		}
		layers[i] = layer{
			hits: []kernel.Op{&hits}, misses: []kernel.Op{&misses}, qkv: []kernel.Op{combine, sum, norm, q, k, v},
			out: []kernel.Op{out}, route: []kernel.Op{sum2, norm2, logits, route},
		}
		if decode {
			layers[i].attention = rotatedAttention(r.Rig, kernel.Attention{Heads: heads, KVHeads: kvHeads, HeadDim: headDim, Decode: true}, decoding(tokens, 99)...)
		}
	}
	return layers
}

func prepared(b *testing.B, types ...quant.Type) (device.Device, kernel.Backend) {
	dev := openGPU(b)
	backend := cuda.New(dev)
	if err := backend.Prepare(types); err != nil {
		b.Fatal(err)
	}
	return dev, backend
}

// BenchmarkLayer times a layer and its parts. Attention is left out for prompts.
func BenchmarkLayer(b *testing.B) {
	dev, backend := prepared(b, quant.Q4_K, quant.Q6_K, quant.F32)
	parts := []struct {
		name string
		ops  func(layer) []kernel.Op
	}{
		{"whole", func(l layer) []kernel.Op { return slices.Concat(l.hits, l.misses, l.qkv, l.attention, l.out, l.route) }},
		{"hits", func(l layer) []kernel.Op { return l.hits }},
		{"miss", func(l layer) []kernel.Op { return l.misses }},
		{"qkv", func(l layer) []kernel.Op { return l.qkv }},
		{"out", func(l layer) []kernel.Op { return l.out }},
		{"route", func(l layer) []kernel.Op { return l.route }},
	}
	for _, size := range [][2]int{{1, 24}, {2, 8}, {8, 4}, {16, 4}, {512, 2}, {4096, 2}} {
		b.Run(fmt.Sprint(size[0]), func(b *testing.B) {
			r := newBench(b, dev, backend)
			layers := r.layers(size[1], size[0])
			for _, part := range parts {
				b.Run(part.name, func(b *testing.B) {
					var lists [][]kernel.Op
					for _, l := range layers {
						lists = append(lists, part.ops(l))
					}
					newBench(b, dev, backend).time(lists...)
				})
			}
		})
	}
}

// BenchmarkTypes times each weight type on an output head for one token, and on a prompt.
func BenchmarkTypes(b *testing.B) {
	dev := openGPU(b)
	for _, t := range append(quant.Types(), quant.ApartTypes()...) {
		backend := cuda.New(dev)
		product := func(b *testing.B, tokens, rows int) (seconds float64) {
			r := newBench(b, dev, backend)
			x, out := r.floats(tokens*hidden), r.floats(tokens*rows)
			var lists [][]kernel.Op
			for _, w := range r.matrices(t, rows, hidden, 4) {
				lists = append(lists, []kernel.Op{&kernel.MatMul{W: w, X: x, Out: out, Tokens: tokens, Decode: tokens == 1}})
			}
			return r.time(lists...)
		}
		b.Run(fmt.Sprint("token/", t), func(b *testing.B) {
			seconds := product(b, 1, vocabularyLength)
			b.ReportMetric(float64(vocabularyLength*quant.Size(t, hidden)+quant.ScalesSize(t, vocabularyLength, hidden))/seconds/1e9, "GB/s")
			b.ReportMetric(vocabularyLength*hidden/seconds/1e9, "Gweights/s")
		})
		b.Run(fmt.Sprint("prompt/", t), func(b *testing.B) {
			const tokens, rows = 4096, 4096
			b.ReportMetric(2*tokens*rows*hidden/product(b, tokens, rows)/1e12, "TFLOP/s")
		})
	}
}

// BenchmarkPrepare measures the driver's compiler if CUDA_CACHE_DISABLE is 1.
func BenchmarkPrepare(b *testing.B) {
	dev := openGPU(b)
	for b.Loop() {
		if err := cuda.New(dev).Prepare([]quant.Type{quant.Q4_K, quant.Q6_K, quant.F32}); err != nil {
			b.Fatal(err)
		}
	}
}
