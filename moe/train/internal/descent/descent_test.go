package descent

import (
	"math/rand/v2"
	"slices"
	"testing"
)

func TestAssemblyGivesTheBitsOfItsTwinAndStaysInBounds(t *testing.T) {
	adam := &Adam[float32]{Beta1: 0.9, Rest1: 0.1, Beta2: 0.99, Rest2: 0.01, Unbias: 3, Epsilon: 1e-8, Keep: 0.999, Rate: 0.02}
	for n := range 40 {
		var got, want [4][]float32 // w, g, m and v, each followed by a canary
		for i := range got {
			for range n + 1 {
				got[i] = append(got[i], rand.Float32()-float32(i%3)/2)
			}
			want[i] = slices.Clone(got[i])
		}
		SGD(got[0][:n], got[1][:n], 0.99, 0.1)
		plainSGD(want[0][:n], want[1][:n], 0.99, 0.1)
		adam.Step(got[0][:n], got[1][:n], got[2][:n], got[3][:n])
		plainAdam(adam, want[0][:n], want[1][:n], want[2][:n], want[3][:n])
		var sums partialSums
		plainSquares(&sums, want[1][:n])
		squares := 0.0
		for _, sum := range sums {
			squares += sum
		}
		if got := SumSquares(got[1][:n]); got != squares {
			t.Fatalf("%d squares sum to %v, want %v", n, got, squares)
		}
		for i := range got {
			if !slices.Equal(got[i], want[i]) {
				t.Fatalf("with %d values, array %d is %v, want %v", n, i, got[i], want[i])
			}
		}
	}
}
