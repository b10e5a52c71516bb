package cpu

import (
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/internal/kernel/arithmetic"
)

// The tests here hold every instruction set, and plain Go, to the bits of package arithmetic.

func sameBits(a, b float32) bool {
	return math.Float32bits(a) == math.Float32bits(b) || a != a && b != b
}

// multiplyRounded rounds x, in two pieces and over garbage, and multiplies it by w.
func (t twinTest) multiplyRounded(x grid, w matrix) grid {
	garbage := func(n int) []byte { return guarded(t, slices.Repeat([]byte{0xff}, n)) }
	rounded := batch{tokens: x.rows, spans: cast[span](garbage(x.rows * ceilDiv(x.cols, spanValues) * sizeOf[span]()))}
	cut := t.rng.IntN(x.cols/groupValues) * groupValues
	for i := range x.rows {
		t.rounder().round(rounded, i, cut, x.row(i)[cut:])
		t.rounder().round(rounded, i, 0, x.row(i)[:cut])
	}
	out := t.grid(x.rows, roundUp(w.rows, panelRows)).corner(x.rows, w.rows)
	t.rounder().multiply(out, rounded, w, &cast[panel](garbage(sizeOf[panel]()))[0])
	return out
}

func (t twinTest) checkRounded(x grid, w matrix) grid {
	t.Helper()
	out := t.multiplyRounded(x, w)
	for i := range x.rows {
		for j, got := range out.row(i) {
			if want := arithmetic.Dot(quant.Joined(w.kind), w.joined(j), x.row(i)); !sameBits(got, want) {
				t.Fatalf("token %d of %d by row %d of %d×%d %v is %x, not %x", i, x.rows, j, w.rows, w.cols, w.kind, got, want)
			}
		}
	}
	return out
}

func eachQuantised(t *testing.T, f func(t twinTest, kind quant.Type, tokens int)) {
	eachOf(t, available(), func(t twinTest) {
		for _, kind := range everyType {
			if quant.BlockValues(kind) > 1 {
				for _, tokens := range []int{1, 2, 7} {
					f(t, kind, tokens)
				}
			}
		}
	})
}

func TestRoundedProductsHaveTheDefinedBits(t *testing.T) {
	eachQuantised(t, func(t twinTest, kind quant.Type, tokens int) {
		for _, cols := range widths(kind) {
			x := t.grid(tokens, cols)
			clear(x.row(tokens - 1)[cols-groupValues:])
			t.checkRounded(x, t.matrix(kind, 1+t.rng.IntN(70), cols))
		}
		t.checkRounded(t.grid(batchTokens+1-tokens, 512), t.matrix(kind, 3, 512))
	})
}

// Weights of random bytes have scales of every kind, and these inputs underflow and overflow.
func TestRoundedProductsHaveTheDefinedBitsAtTheEndsOfTheRange(t *testing.T) {
	eachQuantised(t, func(t twinTest, kind quant.Type, tokens int) {
		for _, size := range []float32{0x1p-143, 0x1p-135, 0x1p-121, 1, 0x1p100, 0x1p125} {
			x, w := t.grid(tokens, awkward(kind)), t.matrix(kind, 16, awkward(kind))
			t.scaleBy(x.data, size)
			for i := range w.data[:8*w.stride] {
				w.data[i] = byte(t.rng.Uint32())
			}
			for i := range w.scales[:len(w.scales)/2] {
				w.scales[i] = byte(t.rng.Uint32())
			}
			t.checkRounded(x, w)
		}
	})
}

// Sums in 16 bits come nearest to overflowing when every activation and level is at its extreme.
func TestRoundedProductsDoNotSaturate(t *testing.T) {
	eachQuantised(t, func(t twinTest, kind quant.Type, tokens int) {
		for _, fill := range []byte{0xff, 0x80, 0x77, 0x7f, 0} {
			x, w := t.grid(tokens, 256), t.matrix(kind, 1, 256)
			for i := range x.data {
				x.data[i] = []float32{0.01, -0.01}[i/x.stride%2]
			}
			values := make([]float32, 256)
			for i, old := range w.data { // every byte but those that would make a scale huge
				w.data[i] = fill
				if quant.DecodeWith(kind, values, w.data, w.scales); !(max(slices.Max(values), -slices.Min(values)) < 1) {
					w.data[i] = old
				}
			}
			t.checkRounded(x, w)
		}
	})
}

func TestRoundingKeepsNaNAndInfinityToTheirOwnToken(t *testing.T) {
	eachQuantised(t, func(t twinTest, kind quant.Type, tokens int) {
		for _, bad := range []float32{nan, -nan, inf, -inf} {
			x := t.grid(tokens, 512)
			x.row(0)[t.rng.IntN(512)] = bad
			out := t.checkRounded(x, t.matrix(kind, 5, 512))
			for i := range tokens {
				if slices.ContainsFunc(out.row(i), func(v float32) bool { return isFinite(v) == (i == 0) }) {
					t.Fatalf("%v: with %v in token 0, token %d of %d gives %v", kind, bad, i, tokens, out.row(i))
				}
			}
		}
	})
}

// Streams work ahead of their products, and the shortest matrices end before they are under way.
func TestRoundedProductsReadNothingPastTinyMatrices(t *testing.T) {
	eachQuantised(t, func(t twinTest, kind quant.Type, tokens int) {
		for rows := 1; rows <= 5; rows++ {
			t.checkRounded(t.grid(tokens, spanValues), t.matrix(kind, rows, spanValues))
		}
	})
}

// A band starts anywhere in a tile, and each half of its stream meets the next tile at a row of its own.
func TestEachRowOfABandFindsItsLineOfScales(t *testing.T) {
	eachOf(t, available(), func(t twinTest) {
		for _, kind := range quant.ApartTypes() {
			w := t.matrix(kind, 3*128+33, awkward(kind))
			for _, rows := range [][2]int{{0, 129}, {96, 96 + bandRows}, {224, 288}, {192, w.rows}, {w.rows - 1, w.rows}} {
				for _, tokens := range []int{1, 3} {
					t.checkRounded(t.grid(tokens, w.cols), w.rowRange(rows[0], rows[1]))
				}
			}
		}
	})
}

// A mapped file keeps blocks and scales at any address.
func TestBlocksAndScalesNeedNoAlignment(t *testing.T) {
	eachOf(t, available(), func(t twinTest) {
		for _, kind := range quant.ApartTypes() {
			for skew := 1; skew < 16; skew++ {
				w := t.matrix(kind, 3, awkward(kind))
				skewed := func(b []byte) []byte { return guarded(t, slices.Concat(b, make([]byte, skew)))[:len(b)] }
				w.data, w.scales = skewed(w.data), skewed(w.scales)
				t.checkRounded(t.grid(1+skew%3, w.cols), w)
			}
		}
	})
}

func TestActivationsHaveTheDefinedBits(t *testing.T) {
	eachSet(t, func(r *rig) {
		edges := []float32{0, float32(math.Copysign(0, -1)), 0x1p-140, -0x1p-140, 87.5, -87.5, -88.5, 88.5, -100, 1e30, -1e30, inf, -inf, nan}
		gate, up := r.normals(4001), r.normals(4001)
		r.scaleBy(gate[:2000], 20)
		copy(gate, edges)
		copy(up[len(edges):], edges)
		for f := range activations {
			if f == kernel.GELU {
				continue
			}
			for _, up := range [][]float32{up, nil} {
				out := blank(len(gate))
				r.run(&kernel.Activate{Activation: activation(f), Gate: ptr(r, gate), Up: ptr(r, up), Out: ptr(r, out), N: len(out)})
				for i, g := range gate {
					if want := arithmetic.Activate(activation(f), g, upValue(up, i)); !sameBits(out[i], want) {
						r.Fatalf("function %d of %x and %x is %x, not %x", f, g, upValue(up, i), out[i], want)
					}
				}
			}
		}
	})
}

// defined returns a projection of x, with its bias.
func (r *rig) defined(p kernel.Projection, slot device.Ptr, x []float32) []float32 {
	w, out := launch{backend: r.backend, host: r}.matrix(p.At(slot)), make([]float32, p.Rows)
	for j := range out {
		out[j] = arithmetic.Dot(w.kind, w.row(j), x) + w.bias[j]
	}
	return out
}

func TestExpertsHaveTheDefinedBits(t *testing.T) {
	eachSet(t, func(r *rig) {
		c := r.expertsCase([3]quant.Type{quant.Q4_K, quant.Q6_K, quant.MXFP4}, kernel.ClampedSwiGLU, true, 1, 2, 7)
		r.run(&c.op)
		f, pairs := c.op.FFN, view[int32](r, c.op.Pairs, c.op.Tokens*c.op.TopK)
		x := dense(view[float32](r, c.op.X, c.op.Tokens*f.Up.Cols), c.op.Tokens, f.Up.Cols)
		for _, g := range c.op.Groups {
			for _, p := range pairs[g.First:][:g.Count] {
				in := x.row(int(p) / c.op.TopK)
				hidden := r.defined(f.Up, g.Slot, in)
				for j, gate := range r.defined(f.Gate, g.Slot, in) {
					hidden[j] = arithmetic.Activate(f.Activation, gate, hidden[j])
				}
				r.expect(fmt.Sprint("pair ", p), c.out[int(p)*f.Down.Rows:][:f.Down.Rows], wide(r.defined(f.Down, g.Slot, hidden)), 0)
			}
		}
	})
}
