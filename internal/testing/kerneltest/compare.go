package kerneltest

import (
	"math"

	"github.com/pkg/errors"
)

// A tolerance says how far a result may be from the reference. A value's error is measured against
// the largest of its own size, its row's root mean square and the floor.
type tolerance struct {
	// rms bounds the root mean square of the errors, and one error may be outlier times as large.
	// Zero asks for the same bits.
	rms float64
	// floor is the size that a value would have but for cancellation, for rows too short to show it.
	floor float64
	// gaps lets the reference leave values unwritten or make them NaN. The result must do the same.
	gaps bool
	// opaque marks a result whose order is the backend's own, so that only invariance applies to it.
	opaque bool
}

const outlier = 5

// The tolerances, by what is rounded.
var (
	exactly  = tolerance{}
	single   = tolerance{rms: 1e-6}   // a few float32 operations
	summed   = tolerance{rms: 5e-6}   // a long float32 sum, in any order
	cached   = tolerance{rms: 3e-4}   // one rounding to float16
	attended = tolerance{rms: 1.5e-3} // float16 queries, keys, probabilities and values
	halved   = tolerance{rms: 1e-3}   // a product of float16 factors
	brained  = tolerance{rms: 4e-3}   // a product of bfloat16 factors
	eightBit = tolerance{rms: 1.2e-2} // a product with 8-bit activations
)

func (t tolerance) times(f float64) tolerance { t.rms *= f; return t }

func (t tolerance) above(floor float64) tolerance { t.floor = floor; return t }

func (t tolerance) withGaps() tolerance { t.gaps = true; return t }

// A result is an array that operations have written, as rows of width values.
type result struct {
	tolerance
	name   string
	width  int
	half   bool // it is stored as float16
	values []float32
}

func (r result) holding(data []byte) result {
	if r.half {
		r.values = widen(cast[uint16](data))
	} else {
		r.values = cast[float32](data)
	}
	return r
}

// identical reports the first value whose bits differ.
func identical(got, want result) error {
	for i, w := range want.values {
		if g := got.values[i]; math.Float32bits(g) != math.Float32bits(w) {
			return want.mismatch(i, g)
		}
	}
	return nil
}

// approximates reports where got is farther from the reference than the tolerance allows.
func approximates(got, want result) error {
	switch {
	case want.opaque:
		return nil
	case want.rms == 0:
		return identical(got, want)
	}
	var squares, size float64
	for i, w := range want.values {
		if i%want.width == 0 {
			size = max(rootMeanSquare(want.values[i:i+want.width]), want.floor, 1e-30)
		}
		g := got.values[i]
		if isGap(w) || isGap(g) {
			if !want.gaps || isGap(w) != isGap(g) || isPoison(w) != isPoison(g) {
				return want.mismatch(i, g)
			}
			continue
		}
		diff := math.Abs(float64(g)-float64(w)) / max(size, math.Abs(float64(w)))
		if !(diff <= outlier*want.rms) {
			return errors.Wrapf(want.mismatch(i, g), "an error of %.2g is over %.2g", diff, outlier*want.rms)
		}
		squares += diff * diff
	}
	// A handful of errors can all be outliers.
	if rms := math.Sqrt(squares / float64(max(len(want.values), outlier*outlier))); !(rms <= want.rms) {
		return errors.Errorf("the errors' root mean square of %.2g is over %.2g", rms, want.rms)
	}
	return nil
}

func (r result) mismatch(i int, got float32) error {
	want := r.values[i]
	return errors.Errorf("row %d, column %d of %d×%d is %g (%#x), want %g (%#x); unwritten is %#x",
		i/r.width, i%r.width, len(r.values)/r.width, r.width,
		got, math.Float32bits(got), want, math.Float32bits(want), uint32(poisonBits))
}

func isPoison(v float32) bool { return math.Float32bits(v) == poisonBits }

func isNaN(v float32) bool { return math.IsNaN(float64(v)) }

func isGap(v float32) bool { return isPoison(v) || isNaN(v) }

func rootMeanSquare(row []float32) float64 {
	var squares float64
	for _, v := range row {
		if !isGap(v) {
			squares += float64(v) * float64(v)
		}
	}
	return math.Sqrt(squares / float64(len(row)))
}
