package cpu

import (
	"testing"

	"github.com/sluice/sluice/internal/format/quant"
)

// oneAndMany checks a matrix through its stream, and through its panels.
func (t twinTest) oneAndMany(w matrix) {
	t.Helper()
	t.checkRounded(t.grid(1, w.cols), w)
	t.checkRounded(t.grid(streamedTokens+1, w.cols), w)
}

// distinctEntries counts the different runs of so many levels in w, by their sizes alone unless signed.
func distinctEntries(w matrix, values int, signed bool) int {
	seen := map[[8]int8]bool{}
	var group quant.Group
	for g := range w.rows * w.cols / groupValues {
		group.Unpack(w.kind, w.data, g)
		for first := 0; first < groupValues; first += values {
			var entry [8]int8
			for i, level := range group[first/quant.RunValues].Levels[first%quant.RunValues:][:values] {
				if entry[i] = level; !signed {
					entry[i] = max(level, -level)
				}
			}
			seen[entry] = true
		}
	}
	return len(seen)
}

func TestAssemblyKnowsEveryCodebookEntry(t *testing.T) {
	eachAssembly(t, func(t twinTest) {
		for _, c := range []struct {
			kind          quant.Type
			values, spans int
			variants      int // of each entry, by its nudge or its signs, that the kernels may look up apart
		}{
			{quant.IQ1_S, 8, 1600, 2},
			{quant.IQ1_M, 8, 1600, 2},
			{quant.IQ2_XXS, 8, 128, 1},
			{quant.IQ2_XS, 8, 256, 1},
			{quant.IQ2_S, 8, 512, 1},
			{quant.IQ3_XXS, 4, 1024, 16},
			{quant.IQ3_S, 4, 2048, 16},
		} {
			w := t.matrix(c.kind, c.spans/2, 2*spanValues)
			if got, want := distinctEntries(w, c.values, c.variants > 1), c.variants*len(quant.Codebook(c.kind))/c.values; got != want {
				t.Fatalf("the matrix has %d of the %d entries of %v", got, want, c.kind)
			}
			t.oneAndMany(w)
		}
	})
}

func TestAssemblyKnowsEveryByteInEveryPlace(t *testing.T) {
	eachAssembly(t, func(t twinTest) {
		for kind, levelBytes := range map[quant.Type]int{quant.F8_E4M3: 256, quant.NVFP4: 144, quant.TQ1_0: 52} {
			w := t.matrix(kind, 256, spanValues)
			for j := range w.rows {
				for i := range levelBytes {
					w.row(j)[i] = byte(j + 37*i)
				}
			}
			t.oneAndMany(w)
		}
	})
}

func TestRowsMayBeTooLongToRearrange(t *testing.T) {
	eachAssembly(t, func(t twinTest) {
		for _, kind := range []quant.Type{quant.F8_E4M3, quant.Q4_K} {
			for _, spans := range []int{copiedSpans / 2, copiedSpans} {
				for _, cols := range []int{spans * spanValues, spans*spanValues + quant.BlockValues(kind)} {
					t.checkRounded(t.grid(1, cols), t.matrix(kind, 2, cols))
				}
			}
		}
	})
}

func TestATypeWithoutAssemblyRunsInPlainGo(t *testing.T) {
	eachAssembly(t, func(t twinTest) {
		bare := *t.routines.(*vector)
		clear(bare.formats[:])
		t.routines = &bare
		for _, kind := range []quant.Type{quant.Q2_K, quant.Q4_1} {
			t.oneAndMany(t.matrix(kind, 3, awkward(kind)))
		}
	})
}
