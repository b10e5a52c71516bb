package cuda

import (
	"math/bits"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/kernel"
)

// An engine is a kernel that multiplies by weights, and the module that holds it. Engines round
// differently, so the choice of one depends on nothing but an operation's types and shapes.
type engine string

const (
	vectorBytes  engine = "vector_bytes"
	vectorFloats engine = "vector_floats"
	tilesHalves  engine = "tiles_halves"
	tilesBack    engine = "tiles_back"
	tilesFloats  engine = "tiles_floats"
)

func vectorEngine(t quant.Type, exact bool) engine {
	if exact || quant.BlockValues(t) == 1 {
		return vectorFloats
	}
	return vectorBytes
}

func tileEngine(t quant.Type, exact bool) engine {
	if exact || t == quant.F32 {
		return tilesFloats
	}
	return tilesHalves
}

// The rest of this file mirrors product.cuh, which explains it.

const (
	maxMatrices = 8
	tileTokens  = 64
	vectorJobs  = 32 // in a launch
	tileJobs    = 128
)

type job struct {
	slot          device.Ptr
	first         int32
	count, packed uint16
}

type rowMap struct {
	pairs   device.Ptr
	divisor int32
}

var (
	packedRows = rowMap{}
	sameRows   = rowMap{divisor: 1}
)

// work is a Work up to its jobs.
type work struct {
	from, to rowMap
	tokens   int32
}

func denseWork(tokens int) work { return work{sameRows, sameRows, int32(tokens)} }

type table struct {
	start            device.Ptr
	lineBytes, shift int32
}

func scalesOf(w kernel.Matrix) table {
	if !quant.Apart(w.Type) {
		return table{}
	}
	return table{w.Scales, int32(quant.ScalesSize(w.Type, 1, w.Cols)), int32(bits.TrailingZeros(uint(quant.TileRows(w.Type))))}
}

type matrix struct {
	data, bias     device.Ptr
	scales         table
	out            device.Ptr
	format         quant.Type
	rows, rowBytes int32
	biased         int32
	blocks, share  int32
}

func denseMatrix(w kernel.Matrix, bias, out device.Ptr) matrix {
	return matrix{
		data: w.Data, bias: bias, scales: scalesOf(w), out: out, biased: flag(bias != 0),
		format: w.Type, rows: int32(w.Rows), rowBytes: int32(quant.Size(w.Type, w.Cols)),
	}
}

func expertMatrix(p kernel.Projection, out device.Ptr) matrix {
	w, bias := p.At(0)
	m := denseMatrix(w, bias, out)
	m.biased = flag(p.BiasOffset >= 0) // an offset may be zero
	return m
}
