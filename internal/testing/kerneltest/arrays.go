package kerneltest

import (
	"bytes"
	"math"
	"unsafe"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/kernel"
)

// cast returns the same memory as a slice of another type. Neither type holds Go pointers.
func cast[To, From any](s []From) []To {
	return unsafe.Slice((*To)(unsafe.Pointer(unsafe.SliceData(s))), len(s)*sizeOf[From]()/sizeOf[To]())
}

func sizeOf[T any]() int { return int(unsafe.Sizeof(*new(T))) }

// download returns the n elements at p.
func download[T any](r *Rig, p device.Ptr, n int) []T { return cast[T](r.read(nil, p, n*sizeOf[T]())) }

func widen(halves []uint16) []float32 {
	return generate(len(halves), func(i int) float32 { return quant.FromHalf(halves[i]) })
}

func (r *Rig) input(data []byte, skew int) device.Ptr {
	b := r.alloc(len(data), skew)
	b.constant = data
	r.write(b.ptr, data)
	return b.ptr
}

// Bytes uploads data to an aligned address.
func (r *Rig) Bytes(data []byte) device.Ptr { return r.input(data, 0) }

// variable is Bytes for data that operations may change.
func (r *Rig) variable(data []byte) device.Ptr {
	p := r.alloc(len(data), 0).ptr
	r.write(p, data)
	return p
}

// Floats uploads values.
func (r *Rig) Floats(values []float32) device.Ptr { return r.input(cast[byte](values), r.skew) }

// Ints uploads values.
func (r *Rig) Ints(values []int32) device.Ptr { return r.input(cast[byte](values), r.skew) }

// Normal uploads n random values, normally distributed around zero.
func (r *Rig) Normal(n int, deviation float32) device.Ptr {
	return r.input(r.once(draw{n: n, deviation: deviation}, func() []byte { return cast[byte](r.normals(n, deviation)) }), r.skew)
}

// Uniform uploads n random values from low to high.
func (r *Rig) Uniform(n int, low, high float32) device.Ptr {
	return r.Floats(generate(n, func(int) float32 { return low + (high-low)*r.rng.Float32() }))
}

// Matrix uploads random weights of about [quant.RandomSize].
func (r *Rig) Matrix(t quant.Type, rows, cols int) kernel.Matrix {
	t, blocks, scales := r.weights(t, rows, cols)
	w := kernel.Matrix{Type: t, Rows: rows, Cols: cols, Data: r.Bytes(blocks)}
	if quant.Apart(t) {
		w.Scales = r.Bytes(scales)
	}
	return w
}

// Output returns room for n values, poisoned.
func (r *Rig) Output(n int) device.Ptr { return r.output(1, n, exactly) }

// Frequencies uploads the frequencies of a rotary embedding over dims values.
func (r *Rig) Frequencies(dims int) device.Ptr {
	return r.Floats(generate(dims/2, func(i int) float32 {
		return float32(math.Pow(1e6, -2*float64(i)/float64(dims)))
	}))
}

// output returns a poisoned result, to be compared row by row.
func (r *Rig) output(rows, width int, tol tolerance) device.Ptr {
	return r.update(cast[float32](bytes.Repeat([]byte{poison}, 4*rows*width)), width, tol)
}

// update returns a result that starts out as values.
func (r *Rig) update(values []float32, width int, tol tolerance) device.Ptr {
	b := r.alloc(4*len(values), r.skew)
	b.result = &result{width: width, tolerance: tol}
	r.write(b.ptr, cast[byte](values))
	return b.ptr
}

func (r *Rig) normals(n int, deviation float32) []float32 {
	return generate(n, func(int) float32 { return deviation * float32(r.rng.NormFloat64()) })
}

// shuffled returns the numbers below n in random order.
func (r *Rig) shuffled(n int) []int32 {
	order := r.rng.Perm(n)
	return generate(n, func(i int) int32 { return int32(order[i]) })
}

// picks returns n random numbers below limit, with repeats.
func (r *Rig) picks(n, limit int) []int32 {
	return generate(n, func(int) int32 { return r.rng.Int32N(int32(limit)) })
}

// optional returns n normal values if present is set, and otherwise no address.
func (r *Rig) optional(present bool, n int, deviation float32) device.Ptr {
	if !present {
		return 0
	}
	return r.Normal(n, deviation)
}

func generate[T any](n int, f func(i int) T) []T {
	values := make([]T, n)
	for i := range values {
		values[i] = f(i)
	}
	return values
}
