package quant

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
func Split(t Type) bool { return t == Q2_K || t == Q3_K || t == Q6_K }

// HasOffsets reports whether a quantised type stores offsets. If not, they are zero.
func HasOffsets(t Type) bool { return t == Q4_1 || t == Q5_1 || t == Q2_K || t == Q4_K || t == Q5_K }

// Unpack sets g to group i of a row of a quantised type.
//
// The comment of each type's method lists its block's fields in order, with their sizes in bytes.
// They are not in a table because a call through one would move g to the heap.
func (g *Group) Unpack(t Type, row []byte, i int) {
	f, block := &formats[t], i
	if f.values > GroupValues {
		block, i = i/superGroups, i%superGroups
	}
	switch b := row[block*f.bytes:][:f.bytes]; t {
	case Q4_0:
		g.unpackQ40(b)
	case Q4_1:
		g.unpackQ41(b)
	case Q5_0:
		g.unpackQ50(b)
	case Q5_1:
		g.unpackQ51(b)
	case Q8_0:
		g.unpackQ80(b)
	case Q2_K:
		g.unpackQ2K(b, i)
	case Q3_K:
		g.unpackQ3K(b, i)
	case Q4_K:
		g.unpackQ4K(b, i)
	case Q5_K:
		g.unpackQ5K(b, i)
	case Q6_K:
		g.unpackQ6K(b, i)
	case IQ4_NL:
		g.unpackIQ4NL(b)
	case IQ4_XS:
		g.unpackIQ4XS(b, i)
	case MXFP4:
		g.unpackMXFP4(b)
	default:
		panic(t.String() + " has no groups")
	}
}

// setScale gives both runs the same scale and offset.
func (g *Group) setScale(scale, offset float32) {
	g[0].Scale, g[0].Offset, g[1].Scale, g[1].Offset = scale, offset, scale, offset
}
