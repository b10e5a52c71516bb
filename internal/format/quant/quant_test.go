package quant_test

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/testing/reference"
)

func TestBlocksDecodeExactlyAsThePythonPackageDoes(t *testing.T) {
	first := reference.Open(t, reference.Path(t, "quant-blocks.safetensors"))
	second := reference.Open(t, reference.Path(t, "quant-blocks-2.safetensors")) // with every entry of every codebook
	inSecond := []quant.Type{quant.NVFP4, quant.F8_E4M3, quant.Q1_0, quant.Q2_0, quant.TQ1_0, quant.TQ2_0}
	for _, kind := range quant.Types() {
		if quant.BlockValues(kind) == 1 || !quant.InGGUF(kind) {
			continue
		}
		file := first
		if quant.Codebook(kind) != nil || slices.Contains(inSecond, kind) {
			file = second
		}
		blocks, want := file.Bytes(kind.String()+".blocks"), file.Floats(kind.String()+".values")
		if size := quant.Size(kind, len(want)); size != len(blocks) {
			t.Fatalf("%d values of %v take %d bytes, not %d", len(want), kind, len(blocks), size)
		}
		got := make([]float32, len(want))
		quant.Decode(kind, got, blocks)
		for i := range want {
			if got[i] != want[i] {
				t.Errorf("%v: value %d is %v, not %v", kind, i, got[i], want[i])
				break
			}
		}
	}
}

func TestABlocksFactorScalesItsValues(t *testing.T) {
	for kind, inner := range map[quant.Type]quant.Type{quant.F8_BLOCK: quant.F8_E4M3, quant.NVFP4_SCALED: quant.NVFP4} {
		n := quant.BlockValues(kind)
		block, got, values := quant.Random(kind, n, rand.New(rand.NewPCG(1, 2))), make([]float32, n), make([]float32, n)
		copy(block, []byte{0, 0, 0x40, 0xbf}) // −0.75
		quant.Decode(kind, got, block)
		quant.Decode(inner, values, block[4:])
		for i, v := range values {
			if got[i] != -0.75*v {
				t.Fatalf("%v: value %d is %v, not −0.75 times %v", kind, i, got[i], v)
			}
		}
	}
}

func TestFloatsDecodeFromLittleEndian(t *testing.T) {
	for kind, data := range map[quant.Type][]byte{
		quant.F32:  {0, 0, 0xc0, 0x3f, 0, 0, 0x20, 0xc1},
		quant.F16:  {0, 0x3e, 0, 0xc9},
		quant.BF16: {0xc0, 0x3f, 0x20, 0xc1},
	} {
		var got [2]float32
		if quant.Decode(kind, got[:], data); got != [2]float32{1.5, -10} {
			t.Errorf("%v gives %v, not 1.5 and -10", kind, got)
		}
	}
}

func TestHalvesHaveTheirIEEEValues(t *testing.T) {
	for bits, want := range map[uint16]float64{
		0: 0, 1: 0x1p-24, 0x3ff: 1023 * 0x1p-24, 0x400: 0x1p-14, 0x3c01: 1 + 0x1p-10, 0xc000: -2, 0x7bff: 65504, 0xfc00: math.Inf(-1),
	} {
		if got := quant.FromHalf(bits); float64(got) != want {
			t.Errorf("%#04x is %v, not %v", bits, got, want)
		}
	}
}

func TestNarrowingRoundsToNearestEven(t *testing.T) {
	for name, f := range map[string]struct {
		widen    func(uint16) float32
		narrow   func(float32) uint16
		infinity uint16
	}{"half": {quant.FromHalf, quant.ToHalf, 0x7c00}, "bfloat16": {quant.FromBrain, quant.ToBrain, 0x7f80}} {
		expect := func(v float32, want uint16) {
			if got, negative := f.narrow(v), f.narrow(-v); got != want || negative != want|0x8000 {
				t.Fatalf("±%v as a %s is %#04x and %#04x, not ±%#04x", v, name, got, negative, want)
			}
		}
		for bits := range f.infinity {
			v, step := f.widen(bits), f.widen(bits+1)-f.widen(bits)
			if bits+1 == f.infinity {
				step = v - f.widen(bits-1)
			}
			expect(v, bits)
			expect(v+step*0.49, bits)
			expect(v+step/2, bits+bits&1)
			expect(v+step*0.51, bits+1)
		}
		expect(float32(math.Inf(1)), f.infinity)
		if v := f.widen(f.narrow(math.Float32frombits(0x7f800001))); !math.IsNaN(float64(v)) {
			t.Errorf("a NaN becomes %v as a %s", v, name)
		}
	}
}

func TestRandomValuesAreCentredAndOfModestSize(t *testing.T) {
	const n = 1 << 16
	for _, kind := range quant.Types() {
		values := make([]float32, n)
		quant.Decode(kind, values, quant.Random(kind, n, rand.New(rand.NewPCG(1, 2))))
		var mean, square float64
		for _, v := range values {
			mean += float64(v) / quant.RandomSize / n
			square += math.Pow(float64(v)/quant.RandomSize, 2) / n
		}
		if size := math.Sqrt(square); !(math.Abs(mean) <= 0.1 && 0.7 <= size && size <= 1.4) {
			t.Errorf("%v has a mean of %.2f and a size of %.2f times RandomSize", kind, mean, size)
		}
	}
}
