package cpu

import (
	"unsafe"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/kernel"
)

const cacheLine = 64

// view returns the n elements at p, or nil for an array that is absent or empty.
func view[T any](h device.Host, p device.Ptr, n int) []T {
	if p == 0 || n == 0 {
		return nil
	}
	return cast[T](h.Bytes(p, n*sizeOf[T]()))
}

func cast[T any](b []byte) []T {
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(b))), len(b)/sizeOf[T]())
}

func sizeOf[T any]() int { return int(unsafe.Sizeof(*new(T))) }

// part returns x[lo:hi] of an optional array.
func part(x []float32, lo, hi int) []float32 {
	if x == nil {
		return nil
	}
	return x[lo:hi]
}

func (l launch) floats(p device.Ptr, n int) []float32 { return view[float32](l.host, p, n) }

// An index is an optional array of int32, which stands for 0, 1, 2, … when absent.
type index []int32

func (l launch) index(p device.Ptr, n int) index { return view[int32](l.host, p, n) }

func (x index) at(i int) int {
	if x == nil {
		return i
	}
	return int(x[i])
}

// A grid is a matrix of float32 whose rows lie stride values apart.
type grid struct {
	data               []float32
	rows, cols, stride int
}

func dense(data []float32, rows, cols int) grid { return grid{data, rows, cols, cols} }

func single(row []float32) grid { return dense(row, 1, len(row)) }

func (l launch) grid(p device.Ptr, rows, cols int) grid {
	return dense(l.floats(p, rows*cols), rows, cols)
}

func (g grid) row(i int) []float32 { return g.data[i*g.stride:][:g.cols] }

func (g grid) rowRange(lo, hi int) grid { return grid{g.data[lo*g.stride:], hi - lo, g.cols, g.stride} }

func (g grid) colRange(lo, hi int) grid { return grid{g.data[lo:], g.rows, hi - lo, g.stride} }

// head returns the i-th run of so many columns.
func (g grid) head(i, cols int) grid { return g.colRange(i*cols, (i+1)*cols) }

// corner returns the first rows and columns.
func (g grid) corner(rows, cols int) grid { return grid{g.data, rows, cols, g.stride} }

// Factors are a matrix that is read one value at a time, and so may run in either direction.
type factors struct {
	data         []float32
	down, across int // strides
}

func (g grid) factors() factors { return factors{g.data, g.stride, 1} }

func (g grid) transposed() factors { return factors{g.data, 1, g.stride} }

// A matrix is a weight with its optional bias.
type matrix struct {
	kind       quant.Type
	rows, cols int
	stride     int // in bytes
	data       []byte
	bias       []float32

	scales []byte // the whole table, if the type keeps them apart
	top    int    // the number of the first row, as the table counts them
}

func (l launch) matrix(m kernel.Matrix, bias device.Ptr) matrix {
	stride := quant.Size(m.Type, m.Cols)
	return matrix{
		kind: m.Type, rows: m.Rows, cols: m.Cols, stride: stride, data: l.host.Bytes(m.Data, m.Rows*stride), bias: l.floats(bias, m.Rows),
		scales: view[byte](l.host, m.Scales, quant.ScalesSize(m.Type, m.Rows, m.Cols)),
	}
}

func (m matrix) row(i int) []byte { return m.data[i*m.stride:][:m.stride] }

// scalesFrom returns the table from the scale of one value on, or nil if there is none.
func (m matrix) scalesFrom(row, col int) []byte {
	if m.scales == nil {
		return nil
	}
	return m.scales[quant.ScaleOffset(m.kind, m.cols, m.top+row, col):]
}

func (m matrix) rowRange(lo, hi int) matrix {
	m.rows, m.data, m.bias, m.top = hi-lo, m.data[lo*m.stride:], part(m.bias, lo, hi), m.top+lo
	return m
}

// A scratch hands out a launch's workspace. One without memory only counts.
type scratch struct {
	memory []byte
	used   int
}

// take returns n elements with undefined contents, on cache lines of their own.
func take[T any](s *scratch, n int) []T {
	start, size := s.used, n*sizeOf[T]()
	s.used += roundUp(size, cacheLine)
	if s.memory == nil || n == 0 {
		return nil
	}
	return cast[T](s.memory[start:][:size])
}

// takeGrid returns a grid whose rows are an odd number of cache lines apart, so that they fall
// into different sets of the cache.
func takeGrid(s *scratch, rows, cols int) grid {
	stride := (ceilDiv(4*cols, cacheLine) | 1) * cacheLine / 4
	return grid{take[float32](s, rows*stride), rows, cols, stride}
}

// perWorker holds a grid for each worker.
type perWorker struct {
	all  grid
	rows int
}

func (b *backend) takePerWorker(s *scratch, rows, cols int) perWorker {
	return perWorker{takeGrid(s, b.workers*rows, cols), rows}
}

func (p perWorker) of(worker int) grid { return p.all.rowRange(worker*p.rows, (worker+1)*p.rows) }
