package cpu

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/kernel"
)

const (
	precise = 2e-6 // what float32 arithmetic comes within
	coarse  = 1e-2 // and one product with 8-bit activations
)

// linear returns x·wᵀ plus the optional bias.
func linear(x, w, bias []float64, cols int) []float64 {
	rows := len(w) / cols
	return tabulate(len(x)/cols*rows, func(i int) float64 {
		sum := inner(x[i/rows*cols:][:cols], w[i%rows*cols:])
		if len(bias) > 0 {
			sum += bias[i%rows]
		}
		return sum
	})
}

// awkward returns a row length that is no whole number of spans if the type allows.
func awkward(t quant.Type) int { return roundUp(275, quant.BlockValues(t)) }

func TestMatMulAndEmbedMatchFloat64ForEveryType(t *testing.T) {
	eachSet(t, func(r *rig) {
		for _, kind := range quant.Types() {
			const rows = 37
			cols := awkward(kind)
			w, values := r.weights(kind, rows, cols)
			for _, tokens := range []int{1, 5} {
				for exact, tolerance := range map[bool]float64{true: precise, false: coarse} {
					x, bias, out := r.normals(tokens*cols), r.normals(rows), blank(tokens*rows)
					r.run(&kernel.MatMul{W: w, Bias: ptr(r, bias), X: ptr(r, x), Out: ptr(r, out), Tokens: tokens, Exact: exact})
					r.expect(fmt.Sprint(kind, tokens, exact), out, linear(wide(x), values, wide(bias), cols), tolerance)
				}
			}
			out := blank(2 * cols)
			r.run(&kernel.Embed{Table: w, IDs: ptr(r, []int32{rows - 1, 0}), Out: ptr(r, out), Tokens: 2})
			r.expect(fmt.Sprint("Embed ", kind), out, slices.Concat(values[(rows-1)*cols:], values[:cols]), 0)
		}
	})
}

func TestMatMulTakesMoreTokensThanItStages(t *testing.T) {
	eachSet(t, func(r *rig) {
		const tokens, rows, cols = 2*stagedTokens + 3, bandRows + 5, 32
		w, values := r.weights(quant.Q4_0, rows, cols)
		x, out := r.normals(tokens*cols), blank(tokens*rows)
		r.run(&kernel.MatMul{W: w, X: ptr(r, x), Out: ptr(r, out), Tokens: tokens})
		r.expect("MatMul", out, linear(wide(x), values, nil, cols), coarse)
	})
}

func TestMatMulBackMatchesFloat64ForEveryType(t *testing.T) {
	eachSet(t, func(r *rig) {
		for i, kind := range everyType {
			rows, cols, tokens, accumulate := 37, stripCols+awkward(kind), []int{1, 7, batchTokens + 1}[i%3], i%2 == 0
			w, values := r.weights(kind, rows, cols)
			grad, out, before := r.normals(tokens*rows), blank(tokens*cols), make([]float32, tokens*cols)
			if accumulate {
				before = r.normals(tokens * cols)
				copy(out, before)
			}
			r.run(&kernel.MatMulBack{W: w, Grad: ptr(r, grad), Out: ptr(r, out), Tokens: tokens, Accumulate: accumulate})
			r.expect(kind.String(), out, tabulate(len(out), func(i int) float64 {
				return float64(before[i]) + total(rows, func(j int) float64 { return float64(grad[i/cols*rows+j]) * values[j*cols+i%cols] })
			}), precise)
		}
	})
}

func TestOuterMatchesFloat64(t *testing.T) {
	eachSet(t, func(r *rig) {
		const tokens, rows, cols = 19, 53, stripCols + 9
		grad, x, out, bias := r.normals(tokens*rows), r.normals(tokens*cols), blank(rows*cols), blank(rows)
		r.run(
			&kernel.Outer{Grad: ptr(r, grad), X: ptr(r, x), Out: ptr(r, out), Tokens: tokens, Rows: rows, Cols: cols},
			&kernel.Outer{Grad: ptr(r, grad), Out: ptr(r, bias), Tokens: tokens, Rows: rows, Cols: 1},
		)
		r.expect("weights", out, tabulate(len(out), func(i int) float64 {
			return total(tokens, func(t int) float64 { return float64(grad[t*rows+i/cols]) * float64(x[t*cols+i%cols]) })
		}), precise)
		r.expect("bias", bias, tabulate(rows, func(i int) float64 {
			return total(tokens, func(t int) float64 { return float64(grad[t*rows+i]) })
		}), precise)
	})
}

func TestRMSNormAndItsGradientMatchFloat64(t *testing.T) {
	eachSet(t, func(r *rig) {
		const rows, width, eps = 3, 21, 0.125
		x, weight, grad, out, back := r.normals(rows*width), r.normals(width), r.normals(rows*width), blank(rows*width), blank(rows*width)
		norm := func(x []float64) []float64 {
			return tabulate(len(x), func(i int) float64 {
				row := x[i/width*width:][:width]
				return x[i] / math.Sqrt(inner(row, row)/width+eps) * float64(weight[i%width])
			})
		}
		r.run(
			&kernel.RMSNorm{X: ptr(r, x), Weight: ptr(r, weight), Out: ptr(r, out), Rows: rows, Width: width, Eps: eps},
			&kernel.RMSNormBack{X: ptr(r, x), Weight: ptr(r, weight), Grad: ptr(r, grad), Out: ptr(r, back), Rows: rows, Width: width, Eps: eps},
		)
		r.expect("forward", out, norm(wide(x)), precise)
		r.expect("backward", back, slopes(x, grad, norm), precise)
	})
}

var activations = map[kernel.Function]func(g, u float64) float64{
	kernel.SiLU: func(g, u float64) float64 { return g * logistic(g) * u },
	kernel.GELU: func(g, u float64) float64 { return g / 2 * (1 + math.Erf(g/math.Sqrt(2))) * u },
	kernel.GELUTanh: func(g, u float64) float64 {
		return g / 2 * (1 + math.Tanh(math.Sqrt(2/math.Pi)*(g+0.044715*g*g*g))) * u
	},
	kernel.ReLU:    func(g, u float64) float64 { return max(g, 0) * u },
	kernel.Sigmoid: func(g, u float64) float64 { return logistic(g) * u },
	kernel.ClampedSwiGLU: func(g, u float64) float64 {
		return min(g, 1.25) * logistic(1.75*min(g, 1.25)) * (max(-1.25, min(u, 1.25)) + 1)
	},
}

func activation(f kernel.Function) kernel.Activation {
	return kernel.Activation{Function: f, Alpha: 1.75, Limit: 1.25}
}

func activated(f kernel.Function, gate, up []float64) []float64 {
	if len(up) == 0 {
		up = slices.Repeat([]float64{1}, len(gate))
	}
	return tabulate(len(gate), func(i int) float64 { return activations[f](gate[i], up[i]) })
}

func TestActivationsAndTheirGradientsMatchFloat64(t *testing.T) {
	eachSet(t, func(r *rig) {
		const n = 101
		for f := range kernel.Function(len(activations)) {
			for _, c := range [][2][]float32{{r.normals(n), blank(n)}, {}} {
				gate, up, grad, out, gateGrad, upGrad := r.normals(n), c[0], r.normals(n), blank(n), blank(n), c[1]
				forward := &kernel.Activate{Activation: activation(f), Gate: ptr(r, gate), Up: ptr(r, up), Out: ptr(r, out), N: n}
				backward := &kernel.ActivateBack{
					Activation: activation(f), Gate: forward.Gate, Up: forward.Up, Grad: ptr(r, grad),
					GateGrad: ptr(r, gateGrad), UpGrad: ptr(r, upGrad), N: n,
				}
				r.run(forward, backward)
				r.expect(fmt.Sprint("function ", f), out, activated(f, wide(gate), wide(up)), precise)
				r.expect(fmt.Sprint("gate of ", f), gateGrad, slopes(gate, grad, func(g []float64) []float64 { return activated(f, g, wide(up)) }), precise)
				r.expect(fmt.Sprint("up of ", f), upGrad, slopes(up, grad, func(u []float64) []float64 { return activated(f, wide(gate), u) }), precise)

				gate[0] = nan
				if r.run(forward, backward); out[0] == out[0] || gateGrad[0] == gateGrad[0] {
					r.Errorf("function %d turns NaN into %v, with a gradient of %v", f, out[0], gateGrad[0])
				}
			}
		}
	})
}

func TestSimpleOperationsGiveTheObviousResults(t *testing.T) {
	eachSet(t, func(r *rig) {
		out := blank(4)
		a, b, o := ptr(r, []float32{1, -2, 3, 4}), ptr(r, []float32{5, 6, -7, 8}), ptr(r, out)
		for _, c := range []struct {
			op   kernel.Op
			want []float32
		}{
			{&kernel.Binary{Kind: kernel.Add, A: a, B: b, Out: o, N: 4}, []float32{6, 4, -4, 12}},
			{&kernel.Binary{Kind: kernel.Sub, A: o, B: b, Out: o, N: 4}, []float32{1, -2, 3, 4}},
			{&kernel.Binary{Kind: kernel.Mul, A: b, B: o, Out: o, N: 4}, []float32{5, -12, -21, 32}},
			{&kernel.Scale{X: a, Out: o, N: 4, Factor: -2}, []float32{-2, 4, -6, -8}},
			{&kernel.Scale{X: a, Out: o, N: 4, Factor: -2, Limit: 3}, []float32{-2, 3, -3, -3}},
			{&kernel.Gather{X: a, Index: ptr(r, []int32{3, 0}), Factors: b, Out: o, Rows: 2, Width: 2, Divisor: 2}, []float32{24, 32, 5, -10}},
			{&kernel.Gather{X: a, Out: o, Rows: 4, Width: 1, Divisor: 2}, []float32{1, 1, -2, -2}},
			{&kernel.Scatter{X: b, Index: ptr(r, []int32{1}), Out: o, Rows: 1, Width: 2}, []float32{1, 1, 5, 6}},
			{&kernel.RowDot{A: a, B: b, Out: o, Rows: 2, Width: 2}, []float32{-7, 11, 5, 6}},
			{&kernel.Combine{Results: a, Weights: b, Out: o, Tokens: 2, TopK: 2, Width: 1}, []float32{-7, 11, 5, 6}},
			{&kernel.Combine{Results: a, Shared: b, Out: o, Tokens: 1, TopK: 2, Width: 2}, []float32{9, 8, 5, 6}},
			{&kernel.Combine{Shared: a, SharedGate: ptr(r, []float32{0, 99}), Out: o, Tokens: 2, Width: 2}, []float32{0.5, -1, 3, 4}},
		} {
			if r.run(c.op); !slices.Equal(out, c.want) {
				r.Errorf("%T%+[1]v gives %v, not %v", c.op, out, c.want)
			}
		}
	})
}

func TestMisuseIsAnError(t *testing.T) {
	b := &backend{plain{}, 1}
	if err := b.Prepare([]quant.Type{quant.Q4_K, 15}); err == nil || !strings.Contains(err.Error(), "type 15") {
		t.Errorf("an unknown type gives %v", err)
	}
	op := &kernel.MatMul{W: kernel.Matrix{Rows: 1, Cols: 1}, Tokens: 1}
	if _, err := b.Lower(nil, []kernel.Op{op}, kernel.Workspace{}); err == nil || !strings.Contains(err.Error(), "scratch") {
		t.Errorf("missing scratch gives %v", err)
	}
}
