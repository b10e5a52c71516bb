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
	eachOf(t, sets[:len(sets)-1], f)
}

func eachOf(t *testing.T, sets []routines, f func(t twinTest)) {
	for _, r := range sets {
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

	everyType = slices.Concat(quant.Types(), quant.ApartTypes())
)

// widths returns row lengths that end at every place in a span that the type allows.
func widths(kind quant.Type) []int {
	block := quant.BlockValues(kind)
	if block == 1 {
		return lengths
	}
	var widths []int
	for n := block; n <= spanValues+block; n += block {
		widths = append(widths, n)
	}
	return append(widths, 2880/block*block)
}

func TestAssemblyDecodesEveryTypeExactly(t *testing.T) {
	eachAssembly(t, func(t twinTest) {
		for _, kind := range everyType {
			for _, n := range widths(kind) {
				w, got, want := t.matrix(kind, 1, n), t.normals(n), make([]float32, n)
				if exponents := map[quant.Type][]byte{quant.MXFP4: w.data, quant.MXFP4_APART: w.scales}[kind]; exponents != nil {
					exponents[0] = byte(n / 32 % 3) // two of these scales are subnormal
				}
				t.decode(kind, got, w.data, w.scales)
				quant.Decode(quant.Joined(kind), want, w.joined(0))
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
	for i := range w.rows {
		quant.Decode(quant.Joined(w.kind), values.row(i), w.joined(i))
	}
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

func (t twinTest) matrix(kind quant.Type, rows, cols int) matrix {
	w := matrix{kind: kind, rows: rows, cols: cols, stride: quant.Size(kind, cols), data: guarded(t, quant.Random(kind, rows*cols, t.rng))}
	if quant.Apart(kind) {
		w.scales = guarded(t, quant.RandomScales(kind, rows, cols, t.rng))
	}
	return w
}

// joined returns a row as the joined type has it.
func (m matrix) joined(i int) []byte {
	if !quant.Apart(m.kind) {
		return m.row(i)
	}
	row := make([]byte, quant.Size(quant.Joined(m.kind), m.cols))
	quant.Join(m.kind, row, m.row(i), m.scalesFrom(i, 0))
	return row
}
