package quant

import (
	"encoding/binary"
	"math"
	"unsafe"
)

// Decode fills dst, a whole number of blocks long, with the values at the start of src.
func Decode(t Type, dst []float32, src []byte) { DecodeWith(t, dst, src, nil) }

// DecodeWith is [Decode] for any type. If that keeps its scales apart, the values are of one row, and the
// scales start with that of the first.
func DecodeWith(t Type, dst []float32, src, scales []byte) {
	switch t {
	case F32:
		for i := range dst {
			dst[i] = single(src[4*i:])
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
		for i := range len(dst) / GroupValues {
			// A group is unpacked where its values will lie, since one on the stack would be allocated.
			out := dst[i*GroupValues:][:GroupValues]
			room := (*Group)(unsafe.Pointer(&out[0]))
			room.UnpackWith(t, src, scales, i)
			if g := *room; Wide(t) {
				g.decodeWide(out)
			} else {
				g.decode(out, HasOffsets(t))
			}
		}
	}
}

const _ = 4*GroupValues - unsafe.Sizeof(Group{}) // it fits

func (g *Group) decodeWide(dst []float32) {
	for h := range g {
		for i, code := range &g[h].Levels {
			dst[h*RunValues+i] = g[h].Scale * float32(WideLevel(code))
		}
	}
}

func (g *Group) decode(dst []float32, offsets bool) {
	for h := range g {
		out, scale, offset := (*[RunValues]float32)(dst[h*RunValues:]), g[h].Scale, g[h].Offset
		if !offsets {
			offset = math.Float32frombits(1 << 31) // adding −0 changes nothing, not even a zero's sign
		}
		for i, level := range &g[h].Levels {
			out[i] = scale*float32(level) + offset
		}
	}
}

func half(b []byte) float32 { return FromHalf(binary.LittleEndian.Uint16(b)) }

func single(b []byte) float32 { return math.Float32frombits(binary.LittleEndian.Uint32(b)) }
