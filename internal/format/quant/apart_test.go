package quant_test

import (
	"encoding/binary"
	"math"
	"math/rand/v2"
	"testing"

	"github.com/sluice/sluice/internal/format/quant"
)

// minifloat returns the value of a float of a sign and so many bits of exponent and of fraction.
func minifloat(code byte, exponentBits, fractionBits int) float64 {
	exponent, fraction := int(code)>>fractionBits%(1<<exponentBits), int(code)%(1<<fractionBits)
	if exponent > 0 {
		fraction += 1 << fractionBits
	}
	sign := 1 - 2*(int(code)>>(exponentBits+fractionBits)&1)
	return math.Ldexp(float64(sign*fraction), max(exponent, 1)-(1<<(exponentBits-1)-1)-fractionBits)
}

func TestTypesApartHaveTheValuesThatTheirFilesMean(t *testing.T) {
	const rows, cols = 261, 384
	single := func(b []byte) float64 { return float64(math.Float32frombits(binary.LittleEndian.Uint32(b))) }
	for kind, c := range map[quant.Type]struct {
		rowBytes, tableBytes int
		value                func(row, table []byte, i, j int) float64
	}{
		quant.F8_APART: {cols, 3 * 3 * 4, func(row, table []byte, i, j int) float64 {
			return minifloat(row[j], 4, 3) * single(table[4*(i/128*3+j/128):])
		}},
		quant.MXFP4_APART: {cols / 2, rows * cols / 32, func(row, table []byte, i, j int) float64 {
			return math.Ldexp(minifloat(row[j/2]>>(j%2*4), 2, 1), int(table[(i*cols+j)/32])-127)
		}},
		quant.NVFP4_APART: {cols / 64 * 36, 4, func(row, table []byte, _, j int) float64 {
			block, run := row[j/64*36:], j%64/16
			if block[run]&127 == 127 {
				return 0
			}
			scale := float32(minifloat(block[run]&127, 4, 3) * single(table))
			return minifloat(block[4+8*run+j%8]>>(j/8%2*4), 2, 1) * float64(scale)
		}},
	} {
		rng := rand.New(rand.NewPCG(1, 2))
		blocks, table := quant.Random(kind, rows*cols, rng), quant.RandomScales(kind, rows, cols, rng)
		if len(blocks) != rows*c.rowBytes || len(table) != c.tableBytes {
			t.Fatalf("%v has %d bytes and a table of %d, not %d and %d", kind, len(blocks), len(table), rows*c.rowBytes, c.tableBytes)
		}
		for i := range rows {
			row, from := blocks[i*c.rowBytes:][:c.rowBytes], i%3*128
			rest, scales := row[quant.Size(kind, from):], table[quant.ScaleOffset(kind, cols, i, from):]
			apart, together := make([]float32, cols-from), make([]float32, cols-from)
			joined := make([]byte, quant.Size(quant.Joined(kind), cols-from))
			quant.DecodeWith(kind, apart, rest, scales)
			quant.Join(kind, joined, rest, scales)
			quant.Decode(quant.Joined(kind), together, joined)
			for j := range apart {
				if want := float32(c.value(row, table, i, from+j)); apart[j] != want || together[j] != want {
					t.Fatalf("%v: row %d, column %d is %v, and %v once joined, not %v", kind, i, from+j, apart[j], together[j], want)
				}
			}
		}
	}
}

func TestOtherTypesHaveNoTable(t *testing.T) {
	for _, kind := range quant.Types() {
		if quant.Apart(kind) || quant.Joined(kind) != kind || quant.ScalesSize(kind, 256, 256) != 0 {
			t.Errorf("%v is taken to keep its scales apart", kind)
		}
	}
}

func TestNoGGUFNamesATypeApart(t *testing.T) {
	for _, kind := range quant.ApartTypes() {
		if !quant.Apart(kind) || quant.InGGUF(kind) {
			t.Errorf("%v is apart: %v, and in GGUF: %v", kind, quant.Apart(kind), quant.InGGUF(kind))
		}
	}
}
