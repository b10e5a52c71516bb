package reference

import (
	"math"
	"testing"
)

func TestErrorIsRelativeToWhatIsWanted(t *testing.T) {
	if got := Error([]float32{3, 5}, []float32{3, 4}); got != 0.2 {
		t.Errorf("the error is %v, want 0.2", got)
	}
}

func TestNoToleranceAdmitsANaNOrAnotherLength(t *testing.T) {
	want := []float32{1, 2, 3}
	for _, got := range [][]float32{{1, 2, float32(math.NaN())}, {1, 2}, nil} {
		if median, _ := RowErrors(got, want, 1); !math.IsInf(median, 1) || !math.IsInf(Error(got, want), 1) {
			t.Errorf("%v passes for %v", got, want)
		}
	}
}

func TestTheMedianRowIgnoresOneBadRow(t *testing.T) {
	if median, worst := RowErrors([]float32{1, 2, 6}, []float32{1, 2, 3}, 1); median != 0 || worst != 1 {
		t.Errorf("the median is %v and the worst %v, want 0 and 1", median, worst)
	}
}
