package arithmetic

import (
	"encoding/binary"
	"math"
	"math/big"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/kernel"
)

var (
	inf = float32(math.Inf(1))
	nan = float32(math.NaN())
)

func TestFMARoundsOnce(t *testing.T) {
	exact := func(x float32) *big.Float { return big.NewFloat(float64(x)).SetPrec(600) }
	rng, traps := rand.New(rand.NewPCG(1, 2)), 0
	for range 20000 {
		// Products of 13-bit numbers are often ties, which a far smaller addend breaks.
		short := func() float32 { return float32(math.Ldexp(float64(rng.IntN(1<<14)-1<<13), rng.IntN(140)-90)) }
		a, b := short(), short()
		c := float32(math.Ldexp(rng.NormFloat64()*float64(a)*float64(b), -rng.IntN(80)))
		sum := exact(a)
		want, _ := sum.Add(sum.Mul(sum, exact(b)), exact(c)).Float32()
		if got := fma(a, b, c); math.Float32bits(got) != math.Float32bits(want) {
			t.Fatalf("%x·%x + %x is %x, not %x", a, b, c, got, want)
		}
		if float32(math.FMA(float64(a), float64(b), float64(c))) != want {
			traps++
		}
	}
	if traps == 0 {
		t.Error("no case tells one rounding from two")
	}
	if got := fma(inf, 2, 1); got != inf {
		t.Errorf("∞·2 + 1 is %v", got)
	}
}

func TestRoundingTakesTiesToEvenAndMarksWhatIsNotFinite(t *testing.T) {
	x := make([]float32, quant.GroupValues)
	copy(x, []float32{-254, 1, 3, 5, -3, 2.9})
	x[31] = 20
	want := Rounded{[2][16]int8{{-127, 0, 2, 2, -2, 1}, {15: 10}}, [2]int32{-124, 10}, 2}
	if got := Round(x); got != want {
		t.Errorf("got %v, want %v", got, want)
	}
	if got := Round(make([]float32, quant.GroupValues)); got != (Rounded{}) {
		t.Errorf("zeros give %v", got)
	}
	for _, x[7] = range []float32{nan, -nan, inf, -inf} {
		if scale := Round(x).Scale; scale == scale {
			t.Errorf("%v gives a scale of %v", x[7], scale)
		}
	}
}

func TestDotIsTheProductOfWeightsAndRoundedInput(t *testing.T) {
	const cols = 768
	rng := rand.New(rand.NewPCG(3, 4))
	for _, kind := range quant.Types() {
		if quant.BlockValues(kind) == 1 {
			continue
		}
		row, weights, x := quant.Random(kind, cols, rng), make([]float32, cols), make([]float32, cols)
		quant.Decode(kind, weights, row)
		for i := range x {
			x[i] = float32(rng.NormFloat64())
		}
		var want float64
		for i, w := range weights {
			r := Round(x[i/32*32:])
			want += float64(w) * float64(r.Scale) * float64(r.Levels[i/16%2][i%16])
		}
		if got := Dot(kind, row, x); !(math.Abs(float64(got)-want) <= 2e-6) {
			t.Errorf("%v: got %v, want %v", kind, got, want)
		}
	}
}

// Two large terms cancel, and a small one survives only if it joins them after they have.
func TestDotAddsGroupsInTheStatedOrder(t *testing.T) {
	for _, c := range []struct {
		plus, minus, small int
		survives           bool
	}{{0, 8, 16, true}, {0, 16, 8, false}, {0, 4, 2, true}, {0, 2, 4, false}, {1, 3, 0, true}, {0, 1, 2, false}} {
		row, x := make([]byte, 17*34), slices.Repeat([]float32{127}, 17*32)
		for g, scale := range map[int]float32{c.plus: 0x1p15, c.minus: -0x1p15, c.small: 0x1p-14} {
			binary.LittleEndian.PutUint16(row[34*g:], quant.ToHalf(scale))
			row[34*g+2] = 1
		}
		if got := Dot(quant.Q8_0, row, x); (got != 0) != c.survives {
			t.Errorf("%+v: got %v", c, got)
		}
	}
}

func TestExpIsAccurateAndSaturates(t *testing.T) {
	for x := float32(-87); x < 88; x += 0.0137 {
		if got, want := exp(x), math.Exp(float64(x)); !(math.Abs(float64(got)/want-1) <= 3e-7) {
			t.Fatalf("exp(%v) is %v, not %v", x, got, want)
		}
	}
	for x, want := range map[float32]float32{-inf: 0, -200: 0, 0: 1, 200: inf, inf: inf} {
		if got := exp(x); got != want {
			t.Errorf("exp(%v) is %v", x, got)
		}
	}
}

func TestActivationsMatchFloat64AndKeepNaN(t *testing.T) {
	const u = -1.5
	logistic := func(x float64) float64 { return 1 / (1 + math.Exp(-x)) }
	for f, want := range map[kernel.Function]func(g float64) float64{
		kernel.SiLU:    func(g float64) float64 { return g * logistic(g) * u },
		kernel.ReLU:    func(g float64) float64 { return max(g, 0) * u },
		kernel.Sigmoid: func(g float64) float64 { return logistic(g) * u },
		kernel.GELUTanh: func(g float64) float64 {
			return g / 2 * (1 + math.Tanh(math.Sqrt(2/math.Pi)*(g+0.044715*g*g*g))) * u
		},
		kernel.ClampedSwiGLU: func(g float64) float64 { return min(g, 1.25) * logistic(1.75*min(g, 1.25)) * (1 - 1.25) },
	} {
		a := kernel.Activation{Function: f, Alpha: 1.75, Limit: 1.25}
		for g := float32(-4); g < 4; g += 0.1 {
			if got := Activate(a, g, u); !(math.Abs(float64(got)-want(float64(g))) <= 1e-6) {
				t.Fatalf("function %d of %v is %v, not %v", f, g, got, want(float64(g)))
			}
		}
		if ofGate, ofUp := Activate(a, nan, 1), Activate(a, 1, nan); ofGate == ofGate || ofUp == ofUp {
			t.Errorf("function %d turns NaN into %v and %v", f, ofGate, ofUp)
		}
	}
}
