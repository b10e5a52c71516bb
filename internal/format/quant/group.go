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
func Split(t Type) bool { return packings[t].split }

// HasOffsets reports whether a quantised type stores offsets. If not, they are zero.
func HasOffsets(t Type) bool { return packings[t].offsets }

// Unpack returns group g of a row of a quantised type.
func Unpack(t Type, row []byte, g int) Group {
	f := &formats[t]
	if f.values == GroupValues {
		return packings[t].unpack(row[g*f.bytes:][:f.bytes], 0)
	}
	return packings[t].unpack(row[g/superGroups*f.bytes:][:f.bytes], g%superGroups)
}

// packings says how to read group g of a block. Each function's comment lists the block's fields in
// order, with their sizes in bytes.
var packings = [...]struct {
	unpack         func(block []byte, g int) Group
	split, offsets bool
}{
	Q4_0:   {unpack: unpackQ40},
	Q4_1:   {unpack: unpackQ41, offsets: true},
	Q5_0:   {unpack: unpackQ50},
	Q5_1:   {unpack: unpackQ51, offsets: true},
	Q8_0:   {unpack: unpackQ80},
	Q2_K:   {unpack: unpackQ2K, split: true, offsets: true},
	Q3_K:   {unpack: unpackQ3K, split: true},
	Q4_K:   {unpack: unpackQ4K, offsets: true},
	Q5_K:   {unpack: unpackQ5K, offsets: true},
	Q6_K:   {unpack: unpackQ6K, split: true},
	IQ4_NL: {unpack: unpackIQ4NL},
	IQ4_XS: {unpack: unpackIQ4XS},
	MXFP4:  {unpack: unpackMXFP4},
}

// scaled returns a group whose levels are yet to be set.
func scaled(scale, offset float32) Group {
	return Group{{Scale: scale, Offset: offset}, {Scale: scale, Offset: offset}}
}
