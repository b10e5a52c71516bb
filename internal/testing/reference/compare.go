package reference

import (
	"math"
	"slices"
	"unsafe"
)

// Error returns the relative L2 error, ‖got − want‖ / ‖want‖. It is +Inf, which no tolerance
// admits, if either holds a NaN, if they are empty, or if their lengths differ.
func Error(got, want []float32) float64 {
	if len(got) != len(want) || len(want) == 0 {
		return math.Inf(1)
	}
	var diff, norm float64
	for i, w := range want {
		d := float64(got[i]) - float64(w)
		diff += d * d
		norm += float64(w) * float64(w)
	}
	if diff == 0 {
		return 0
	}
	if e := math.Sqrt(diff / norm); !math.IsNaN(e) {
		return e
	}
	return math.Inf(1)
}

// RowErrors returns the median and the largest [Error] among rows of the given width. If any row's
// is +Inf, so are both.
func RowErrors(got, want []float32, width int) (median, worst float64) {
	if len(got) != len(want) || len(want) == 0 || len(want)%width != 0 {
		return math.Inf(1), math.Inf(1)
	}
	var errs []float64
	for at := 0; at < len(want); at += width {
		errs = append(errs, Error(got[at:at+width], want[at:at+width]))
	}
	slices.Sort(errs)
	if worst = errs[len(errs)-1]; math.IsInf(worst, 1) {
		return worst, worst
	}
	return errs[len(errs)/2], worst
}

// Bytes returns the memory of values, for comparing their bits.
func Bytes(values []float32) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(values))), 4*len(values))
}
