package cpu

import (
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"testing"

	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/sys/mmap"
)

// A twinTest holds one instruction set to plain Go. Its arrays end at a page that faults.
type twinTest struct {
	*testing.T
	routines
	rng *rand.Rand
}

func eachAssembly(t *testing.T, f func(t twinTest)) {
	sets := available()
	if len(sets) == 1 {
		t.Skip("this processor has no assembly")
	}
	for _, r := range sets[:len(sets)-1] {
		t.Run(fmt.Sprint(r), func(t *testing.T) { f(twinTest{t, r, rand.New(rand.NewPCG(3, 4))}) })
	}
}

func guarded[T any](t twinTest, values []T) []T {
	page, size := os.Getpagesize(), len(values)*sizeOf[T]()
	end := roundUp(size, page)
	memory, err := mmap.Anonymous(end + page)
	if err == nil {
		t.Cleanup(func() { _ = mmap.Unmap(memory) })
		err = mmap.Guard(memory[end:])
	}
	if err != nil {
		t.Fatal(err)
	}
	return append(cast[T](memory[end-size : end])[:0], values...)
}

func (t twinTest) normals(n int) []float32 {
	x := guarded(t, make([]float32, n))
	for i := range x {
		x[i] = float32(t.rng.NormFloat64())
	}
	return x
}

// grid returns a random grid with gaps between its rows.
func (t twinTest) grid(rows, cols int) grid {
	return grid{t.normals((rows-1)*(cols+3) + cols), rows, cols, cols + 3}
}

func (g grid) clone() grid { return grid{slices.Clone(g.data), g.rows, g.cols, g.stride} }

func (t twinTest) agree(what string, got, want []float32, tolerance float32) {
	t.Helper()
	for i, w := range want {
		if !(math.Abs(float64(got[i]-w)) <= float64(tolerance)*(1+math.Abs(float64(w)))) {
			t.Fatalf("%s: value %d is %v, and in plain Go %v", what, i, got[i], w)
		}
	}
}

func isFinite(f float32) bool { return f-f == 0 }

var (
	lengths = []int{1, 3, 7, 8, 9, 15, 16, 17, 31, 32, 40, 64, 100, 1100}
	inf     = float32(math.Inf(1))
)

// widths returns row lengths that end at every place in a span that the type allows.
func widths(kind quant.Type) []int {
	switch quant.BlockValues(kind) {
	case 1:
		return lengths
	case groupValues:
		return []int{32, 64, 96, 128, 160, 192, 224, 256, 288, 640, 2880}
	}
	return []int{256, 512, 2816}
}

func TestAssemblyDecodesEveryTypeExactly(t *testing.T) {
	eachAssembly(t, func(t twinTest) {
		for _, kind := range quant.Types() {
			for _, n := range widths(kind) {
				src, got, want := guarded(t, quant.Random(kind, n, t.rng)), t.normals(n), make([]float32, n)
				if kind == quant.MXFP4 {
					src[0] = byte(n / 32 % 3) // two of these scales are subnormal
				}
				t.decode(kind, got, src)
				quant.Decode(kind, want, src)
				if !slices.Equal(got, want) {
					t.Fatalf("%d values of %v are\n%v, and in plain Go\n%v", n, kind, got, want)
				}
			}
		}
	})
}

func TestAssemblyDotsAgreeAndIgnoreTheirTile(t *testing.T) {
	eachAssembly(t, func(t twinTest) {
		for tokens := 1; tokens <= 14; tokens++ {
			for _, n := range lengths {
				rows := 1 + t.rng.IntN(14)
				x, w, got := t.grid(tokens, n), t.grid(rows, n), t.grid(tokens, rows)
				want, alone, what := got.clone(), got.clone(), fmt.Sprintf("%d×%d×%d", tokens, rows, n)
				t.dots(got, x, w)
				plain{}.dots(want, x, w)
				t.agree(what, got.data, want.data, 1e-4)
				for i := range tokens * rows {
					i, j := i/rows, i%rows
					t.dots(alone.rowRange(i, i+1).colRange(j, j+1), x.rowRange(i, i+1), w.rowRange(j, j+1))
				}
				t.agree(what+" one by one", alone.data, got.data, 0)
			}
		}
	})
}

func TestDotsInPlaceEqualDotsAfterDecoding(t *testing.T) {
	eachAssembly(t, func(t twinTest) {
		for _, kind := range []quant.Type{quant.F16, quant.BF16} {
			for _, cols := range []int{16, 48, 2880} {
				x, w, got, want := t.grid(1, cols), t.matrix(kind, 12, cols), t.grid(1, 12), t.grid(1, 12)
				if rows := t.dotsInPlace(got, x, w); rows != 12 {
					t.Fatalf("%d of 12 rows of %v are taken in place", rows, kind)
				}
				t.dots(want, x, decoded(w))
				t.agree(kind.String(), got.data, want.data, 0)
			}
		}
	})
}

func decoded(w matrix) grid {
	values := dense(make([]float32, w.rows*w.cols), w.rows, w.cols)
	quant.Decode(w.kind, values.data, w.data)
	return values
}

func TestAssemblyMixesAgree(t *testing.T) {
	eachAssembly(t, func(t twinTest) {
		for rows := 1; rows <= 14; rows++ {
			for i, n := range lengths {
				depth, keep := 1+t.rng.IntN(20), []float32{0, 1, 0.7}[(rows+i)%3]
				a, b, got := t.grid(rows, depth).factors(), t.grid(depth, n), t.grid(rows, n)
				if i%2 == 0 {
					a = t.grid(depth, rows).transposed()
				}
				if keep == 0 {
					got.data[0] = nan
				}
				want := got.clone()
				t.mix(got, keep, a, b)
				plain{}.mix(want, keep, a, b)
				t.agree(fmt.Sprintf("%d×%d×%d keeping %v", rows, depth, n, keep), got.data, want.data, 1e-5)
			}
		}
	})
}

func TestAssemblyRecurrenceAgrees(t *testing.T) {
	eachAssembly(t, func(t twinTest) {
		for _, n := range lengths {
			rows := 1 + t.rng.IntN(20)
			s := deltaStep{0.7, t.normals(rows), t.normals(rows), t.normals(rows), t.normals(n), t.normals(n), t.normals(n)}
			twin, got := s, t.grid(rows, n)
			twin.out, twin.recalled = make([]float32, n), make([]float32, n)
			want := got.clone()
			t.recur(got, s)
			plain{}.recur(want, twin)
			t.agree(fmt.Sprint(rows, "×", n), slices.Concat(got.data, s.out, s.recalled), slices.Concat(want.data, twin.out, twin.recalled), 1e-5)
		}
	})
}

// elementwise calls each routine on x, a and b, and leaves any result in x.
var elementwise = map[string]func(r routines, x, a, b []float32){
	"scaleBy":    func(r routines, x, _, _ []float32) { r.scaleBy(x, 0.3) },
	"times":      func(r routines, x, a, _ []float32) { r.times(x, a, x, 0.3) },
	"addProduct": func(r routines, x, a, b []float32) { r.addProduct(x, a, b) },
	"gate":       func(r routines, x, a, _ []float32) { r.gate(x, a, x, 1.7) },
	"steep gate": func(r routines, x, a, _ []float32) { r.gate(x, a, x, 80) },
	"exps":       func(r routines, x, _, _ []float32) { x[0] += r.exps(x, 0.5) },
	"dot":        func(r routines, x, _, _ []float32) { x[0] = r.dot(x, x) },
}

func TestAssemblyElementwiseRoutinesAgreeAndKeepNaN(t *testing.T) {
	eachAssembly(t, func(t twinTest) {
		for name, call := range elementwise {
			for _, n := range lengths {
				got, a, b := t.normals(n), t.normals(n), t.normals(n)
				want := slices.Clone(got)
				call(t.routines, got, a, b)
				call(plain{}, want, a, b)
				t.agree(fmt.Sprint(name, " of ", n), got, want, 2e-6)

				got[n-1] = nan
				if call(t.routines, got, a, b); isFinite(got[n-1]) {
					t.Errorf("%s of %d turns NaN into %v", name, n, got[n-1])
				}
			}
		}
	})
}

func TestAssemblyFindsTheLargestOfNegativeValues(t *testing.T) {
	eachAssembly(t, func(t twinTest) {
		for _, n := range lengths {
			x := t.normals(n)
			for i := range x {
				x[i] -= 10
			}
			t.agree(fmt.Sprint("of ", n), []float32{t.largest(x)}, []float32{plain{}.largest(x)}, 0)
		}
	})
}

func TestAssemblyExpIsAccurateAndSaturates(t *testing.T) {
	eachAssembly(t, func(t twinTest) {
		for v := float32(-87); v < 88; v += 0.0137 {
			if got, want := t.exps([]float32{v}, 0), exp(v); !(math.Abs(float64(got/want-1)) <= 3e-7) {
				t.Fatalf("exp(%v) is %v, not %v", v, got, want)
			}
		}
		got := []float32{-inf, -1e30, -200, 0, 200, inf}
		if t.exps(got, 0); !slices.Equal(got, []float32{0, 0, 0, 1, inf, inf}) {
			t.Errorf("the extremes give %v", got)
		}
	})
}

// roundedTwin is the twin of round: it returns what x is worth once rounded.
func roundedTwin(x []float32) []float32 {
	var rounded []float32
	for group := range slices.Chunk(x, groupValues) {
		largest := max(slices.Max(group), -slices.Min(group))
		for _, v := range group {
			level := math.RoundToEven(float64(v * (127 / max(largest, 0x1p-120))))
			rounded = append(rounded, float32(level)*(largest/127))
		}
	}
	return rounded
}

func TestAssemblyRoundingFillsEveryFieldOfASpan(t *testing.T) {
	eachAssembly(t, func(t twinTest) {
		x, spans := t.normals(spanValues), guarded(t, make([]span, 1))
		t.rounder().round(batch{tokens: 1, spans: spans}, 0, 0, x)
		s, want := &spans[0], roundedTwin(x)
		var values, halfValues [spanValues]float32
		var sums [8]float32
		var halfSums [16]float32
		for i, level := range s.values {
			values[i], halfValues[i] = float32(level)*s.scales[i/32], float32(level)*s.halfScales[i/16]
			sums[i/32] += want[i]
			halfSums[i/16] += want[i]
		}
		t.agree("values", slices.Concat(values[:], halfValues[:]), slices.Repeat(want, 2), 1e-6)
		t.agree("sums", slices.Concat(s.sums[:], s.halfSums[:]), slices.Concat(sums[:], halfSums[:]), 1e-5)
	})
}

// multiplyRounded rounds x, in two pieces and over garbage, and multiplies it by w.
func (t twinTest) multiplyRounded(x grid, w matrix) grid {
	garbage := slices.Repeat([]byte{0xff}, (x.rows*ceilDiv(x.cols, spanValues))*sizeOf[span]())
	rounded, cut := batch{tokens: x.rows, spans: cast[span](guarded(t, garbage))}, t.rng.IntN(x.cols/groupValues)*groupValues
	for i := range x.rows {
		t.rounder().round(rounded, i, cut, x.row(i)[cut:])
		t.rounder().round(rounded, i, 0, x.row(i)[:cut])
	}
	out := t.grid(x.rows, roundUp(w.rows, panelRows)).corner(x.rows, w.rows)
	t.rounder().multiply(out, rounded, w, &guarded(t, make([]panel, 1))[0])
	return out
}

func (t twinTest) matrix(kind quant.Type, rows, cols int) matrix {
	return matrix{kind, rows, cols, quant.Size(kind, cols), guarded(t, quant.Random(kind, rows*cols, t.rng)), nil}
}

func (t twinTest) checkRounded(x grid, w matrix) {
	t.Helper()
	got, weights := t.multiplyRounded(x, w), decoded(w)
	for i := range x.rows {
		want := make([]float32, w.rows)
		plain{}.dots(single(want), single(roundedTwin(x.row(i))), weights)
		t.agree(fmt.Sprintf("token %d of %d by %d×%d %v", i, x.rows, w.rows, w.cols, w.kind), got.row(i), want, 3e-5)
	}
}

func eachQuantised(t *testing.T, f func(t twinTest, kind quant.Type, tokens int)) {
	eachAssembly(t, func(t twinTest) {
		for _, kind := range quant.Types() {
			if quant.BlockValues(kind) > 1 {
				for _, tokens := range []int{1, 2, 3, 7} {
					f(t, kind, tokens)
				}
			}
		}
	})
}

func TestRoundedProductsAgreeWithRoundingInPlainGo(t *testing.T) {
	eachQuantised(t, func(t twinTest, kind quant.Type, tokens int) {
		for _, cols := range widths(kind) {
			x := t.grid(tokens, cols)
			clear(x.row(tokens - 1)[:groupValues])
			t.checkRounded(x, t.matrix(kind, 1+t.rng.IntN(70), cols))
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
				if quant.Decode(kind, values, w.data); !(max(slices.Max(values), -slices.Min(values)) < 1) {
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
			out := t.multiplyRounded(x, t.matrix(kind, 5, 512))
			for i := range tokens {
				if slices.ContainsFunc(out.row(i), func(v float32) bool { return isFinite(v) == (i == 0) }) {
					t.Fatalf("%v: with %v in token 0, token %d of %d gives %v", kind, bad, i, tokens, out.row(i))
				}
			}
		}
	})
}
