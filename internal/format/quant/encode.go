package quant

import (
	"encoding/binary"
	"math"
	"slices"
)

// EncodeQ8 returns values, which are whole blocks, as Q8_0. A block's scale is a half, so those whose values are
// all below 0.01 lose precision.
func EncodeQ8(values []float32) []byte {
	out := make([]byte, 0, Size(Q8_0, len(values)))
	for block := range slices.Chunk(values, BlockValues(Q8_0)) {
		var largest float32
		for _, v := range block {
			largest = max(largest, v, -v)
		}
		half := ToHalf(largest / 127)
		out = binary.LittleEndian.AppendUint16(out, half)
		scale := max(FromHalf(half), math.SmallestNonzeroFloat32)
		for _, v := range block {
			out = append(out, byte(int8(min(max(math.RoundToEven(float64(v/scale)), -127), 127))))
		}
	}
	return out
}
