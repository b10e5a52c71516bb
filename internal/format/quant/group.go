package quant

import "math/bits"

// Every quantised type lays a row out as groups, each of two runs.
const (
	RunValues   = 16
	GroupValues = 2 * RunValues
)

// A Run is consecutive values of a quantised row. Value i is Scale·Levels[i] + Offset.
type Run struct {
	Levels        [RunValues]int8 // less the type's zero point, if it has one
	Scale, Offset float32
}

// A Group is two runs. They have the same scale and offset unless the type is [Split].
type Group [2]Run

// Split reports whether each run of a quantised type has a scale of its own.
func Split(t Type) bool { return formats[t].traits&split != 0 }

// HasOffsets reports whether a quantised type stores offsets. If not, they are zero.
func HasOffsets(t Type) bool { return formats[t].traits&offsets != 0 }

// Wide reports whether a quantised type's levels need more than a byte. Its runs then hold codes,
// which [WideLevel] turns into levels.
func Wide(t Type) bool { return formats[t].traits&wide != 0 }

// Unpack sets g to group i of a row of a quantised type. A g on the stack moves to the heap.
func (g *Group) Unpack(t Type, row []byte, i int) {
	f := &formats[t]
	groups := uint(f.values) / GroupValues // a power of two
	f.unpack(g, row[i>>bits.TrailingZeros(groups)*f.bytes:][:f.bytes], i&int(groups-1))
}

// setScale gives both runs the same scale and offset.
func (g *Group) setScale(scale, offset float32) {
	g[0].Scale, g[0].Offset, g[1].Scale, g[1].Offset = scale, offset, scale, offset
}
