package quant

import (
	"encoding/binary"
	"math"
)

// Decode fills dst, a whole number of blocks long, with the values at the start of src.
func Decode(t Type, dst []float32, src []byte) {
	switch t {
	case F32:
		for i := range dst {
			dst[i] = math.Float32frombits(binary.LittleEndian.Uint32(src[4*i:]))
		}
	case F16:
		for i := range dst {
			dst[i] = half(src[2*i:])
		}
	case BF16:
		for i := range dst {
			dst[i] = FromBrain(binary.LittleEndian.Uint16(src[2*i:]))
		}
	default:
		for g := range len(dst) / GroupValues {
			group := Unpack(t, src, g)
			group.decode(dst[g*GroupValues:], HasOffsets(t))
		}
	}
}

func (g *Group) decode(dst []float32, offsets bool) {
	for h, run := range g {
		out := (*[RunValues]float32)(dst[h*RunValues:])
		offset := float32(math.Copysign(0, -1)) // adding this changes nothing, not even a zero's sign
		if offsets {
			offset = run.Offset
		}
		for i, level := range &run.Levels {
			out[i] = run.Scale*float32(level) + offset
		}
	}
}

func half(b []byte) float32 { return FromHalf(binary.LittleEndian.Uint16(b)) }
