package kerneltest

import (
	"math"
	"slices"
	"testing"
)

func TestComparisonCatchesEveryKindOfWrongValue(t *testing.T) {
	unwritten := math.Float32frombits(poisonBits)
	ones := slices.Repeat([]float32{1}, 100)
	but := func(v float32) []float32 { return append([]float32{v}, ones[1:]...) }
	for _, c := range []struct {
		name      string
		got, want []float32
		tol       tolerance
		passes    bool
	}{
		{"a small error", but(1.004), ones, halved, true},
		{"one large error", but(1.006), ones, halved, false},
		{"small errors everywhere", slices.Repeat([]float32{1.002}, 100), ones, halved, false},
		{"the last bit", but(math.Nextafter32(1, 2)), ones, exactly, false},
		{"NaN", but(nan), ones, halved.withGaps(), false},
		{"infinity", but(inf), ones, halved, false},
		{"NaN on both sides", but(nan), but(nan), halved, false},
		{"an expected NaN", but(nan), but(nan), halved.withGaps(), true},
		{"an unwritten value", but(unwritten), ones, halved.withGaps(), false},
		{"a write into a gap", but(nan), but(unwritten), halved.withGaps(), false},
	} {
		err := approximates(result{values: c.got}, result{tolerance: c.tol, width: 100, values: c.want})
		if (err == nil) != c.passes {
			t.Errorf("%s: the comparison returned %v", c.name, err)
		}
	}
}
