package kerneltest

import (
	"bytes"
	"math"
	"unsafe"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/kernel"
)

type element interface {
	byte | uint16 | int32 | float32
}

// cast returns the same memory as a slice of another type.
func cast[To, From element](s []From) []To {
	n := len(s) * int(unsafe.Sizeof(From(0))) / int(unsafe.Sizeof(To(0)))
	return unsafe.Slice((*To)(unsafe.Pointer(unsafe.SliceData(s))), n)
}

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

// Floats uploads values.
func (r *Rig) Floats(values []float32) device.Ptr { return r.input(cast[byte](values), r.skew) }

// Ints uploads values.
func (r *Rig) Ints(values []int32) device.Ptr { return r.input(cast[byte](values), r.skew) }

// Normal uploads n random values, normally distributed around zero.
func (r *Rig) Normal(n int, deviation float32) device.Ptr { return r.Floats(r.normals(n, deviation)) }

// Uniform uploads n random values from low to high.
func (r *Rig) Uniform(n int, low, high float32) device.Ptr {
	return r.Floats(generate(n, func(int) float32 { return low + (high-low)*r.rng.Float32() }))
}

// Matrix uploads random weights of about [quant.RandomSize].
func (r *Rig) Matrix(t quant.Type, rows, cols int) kernel.Matrix {
	return kernel.Matrix{Type: t, Rows: rows, Cols: cols, Data: r.Bytes(quant.Random(t, rows*cols, r.rng))}
}

// Output returns room for n values, poisoned.
func (r *Rig) Output(n int) device.Ptr { return r.output(1, n, exactly) }

// Cache returns one half of a KV cache in the device's format: past random rows, then garbage.
func (r *Rig) Cache(past, tokens, width int) device.Ptr {
	// Drawing from a pool is several times faster, which a long past needs.
	pool := generate(1024, func(int) uint16 { return quant.ToHalf(float32(r.rng.NormFloat64())) })
	halves := generate(past*width, func(int) uint16 { return pool[r.rng.IntN(len(pool))] })
	size := kernel.CacheBytes(r.dev.Info().Kind)
	b := r.alloc((past+tokens)*width*size, 0)
	b.result = &result{width: width, half: size == 2, tolerance: cached}
	if b.result.half {
		r.write(b.ptr, cast[byte](halves))
	} else {
		r.write(b.ptr, cast[byte](widen(halves)))
	}
	return b.ptr
}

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
