package cpu

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"unsafe"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/kernel"
)

// A rig is a device.Host whose arrays are Go slices, and which runs tasks in a random order on
// random workers. Every rig makes the same random arrays.
type rig struct {
	*testing.T
	*backend
	arrays     [][]byte
	rng, order *rand.Rand
}

func newRig(t *testing.T, r routines, workers int) *rig {
	return &rig{t, &backend{r, workers}, nil, rand.New(rand.NewPCG(1, 2)), rand.New(rand.NewPCG(uint64(workers), 0))}
}

func eachSet(t *testing.T, f func(r *rig)) {
	for _, set := range available() {
		t.Run(fmt.Sprint(set), func(t *testing.T) { f(newRig(t, set, 3)) })
	}
}

func (r *rig) Bytes(p device.Ptr, n int) []byte { return r.arrays[p>>32-1][uint32(p):][:n:n] }

func (r *rig) Parallel(tasks int, f func(task, worker int)) {
	for _, task := range r.order.Perm(tasks) {
		f(task, r.order.IntN(r.workers))
	}
}

// ptr gives x an address. Kernels then read and write x itself.
func ptr[T any](r *rig, x []T) device.Ptr {
	if x == nil {
		return 0
	}
	r.arrays = append(r.arrays, unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(x))), len(x)*sizeOf[T]()))
	return device.Ptr(len(r.arrays)) << 32
}

// blank returns an output, or scratch, that is all NaN.
func blank(n int) []float32 { return slices.Repeat([]float32{nan}, n) }

func (r *rig) run(ops ...kernel.Op) {
	r.Helper()
	launches, err := r.Lower(nil, ops, kernel.Workspace{Scratch: ptr(r, blank(r.Scratch(ops)/4))})
	if err != nil {
		r.Fatal(err)
	}
	for _, k := range launches {
		k.Run(r)
	}
}

func (r *rig) normals(n int) []float32 {
	x := make([]float32, n)
	for i := range x {
		x[i] = float32(r.rng.NormFloat64())
	}
	return x
}

// weights returns a random matrix and its values.
func (r *rig) weights(t quant.Type, rows, cols int) (kernel.Matrix, []float64) {
	w := kernel.Matrix{Type: t, Rows: rows, Cols: cols, Data: ptr(r, quant.Random(t, rows*cols, r.rng))}
	if quant.Apart(t) {
		w.Scales = ptr(r, quant.RandomScales(t, rows, cols, r.rng))
	}
	return w, wide(decoded(launch{backend: r.backend, host: r}.matrix(w, 0)).data)
}

// expect fails unless the relative L2 error is within the tolerance.
func (r *rig) expect(what string, got []float32, want []float64, tolerance float64) {
	r.Helper()
	diff := tabulate(len(want), func(i int) float64 { return float64(got[i]) - want[i] })
	if e, size := math.Sqrt(inner(diff, diff)), math.Sqrt(inner(want, want)); len(got) != len(want) || !(e <= tolerance*size) {
		r.Errorf("%s: the error is %.3g of a size of %.3g", what, e, size)
	}
}

func tabulate(n int, f func(i int) float64) []float64 {
	values := make([]float64, n)
	for i := range values {
		values[i] = f(i)
	}
	return values
}

func total(n int, f func(i int) float64) (sum float64) {
	for i := range n {
		sum += f(i)
	}
	return sum
}

func wide(x []float32) []float64 {
	return tabulate(len(x), func(i int) float64 { return float64(x[i]) })
}

func inner(a, b []float64) float64 { return total(len(a), func(i int) float64 { return a[i] * b[i] }) }

func logistic(x float64) float64 { return 1 / (1 + math.Exp(-x)) }

// slopes returns the gradient of grad·f(x), by finite differences.
func slopes(x, grad []float32, f func(x []float64) []float64) []float64 {
	const h = 1e-6
	at, weights := wide(x), wide(grad)
	return tabulate(len(x), func(i int) float64 {
		at[i] = float64(x[i]) + h
		above := inner(weights, f(at))
		at[i] = float64(x[i]) - h
		below := inner(weights, f(at))
		at[i] = float64(x[i])
		return (above - below) / (2 * h)
	})
}
