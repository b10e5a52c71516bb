package quant

import "encoding/binary"

// Some files keep a matrix as bare blocks, and its scales in a table apart, with a line of them for
// each row of tiles. The values of such a type are those of its joined type, whose blocks start with
// their tile's scale: see [Join].
type table struct {
	joined             Type
	tileRows, tileCols int
}

// whole is the side of a tile that covers any matrix.
const whole = 1 << 30

var tables = [Limit]table{
	F8_APART:    {F8_BLOCK, 128, 128},
	MXFP4_APART: {MXFP4, 1, 32},
	NVFP4_APART: {NVFP4_SCALED, whole, whole},
}

// ApartTypes returns the formats that keep their scales apart.
func ApartTypes() []Type { return []Type{MXFP4_APART, NVFP4_APART, F8_APART} }

// Apart reports whether t is one of [ApartTypes]. [Size] then counts only its blocks.
func Apart(t Type) bool { return int(t) < len(tables) && tables[t].tileRows > 0 }

// Joined returns the type that has t's values with the scales in its blocks, which may be t.
func Joined(t Type) Type {
	if Apart(t) {
		return tables[t].joined
	}
	return t
}

// TileRows returns how many rows share a line of scales, for a type that keeps them apart. It is a power of two.
func TileRows(t Type) int { return tables[t].tileRows }

func scaleBytes(t Type) int { return formats[tables[t].joined].bytes - formats[t].bytes }

// ScalesSize returns the bytes of a matrix's table of scales, or zero if it has none.
func ScalesSize(t Type, rows, cols int) int {
	if !Apart(t) {
		return 0
	}
	tiles := func(n, side int) int { return (n + side - 1) / side }
	return tiles(rows, tables[t].tileRows) * tiles(cols, tables[t].tileCols) * scaleBytes(t)
}

// ScaleOffset returns where the table of a matrix with cols columns has the scale of one value.
func ScaleOffset(t Type, cols, row, col int) int {
	return row/tables[t].tileRows*ScalesSize(t, 1, cols) + col/tables[t].tileCols*scaleBytes(t)
}

// UnpackWith is [Group.Unpack] for any quantised type. If that keeps its scales apart, they are the row's line.
func (g *Group) UnpackWith(t Type, row, scales []byte, i int) {
	switch t {
	case F8_APART:
		g.setCodes(row[GroupValues*i:], single(scales[i/4*4:]))
	case NVFP4_APART:
		g.Unpack(NVFP4, row, i)
		g.scaleBy(single(scales))
	case MXFP4_APART:
		var block [17]byte
		joinMXFP4(block[:], row[16*i:], scales[i:])
		g.unpackMXFP4(block[:], 0)
	default:
		g.Unpack(t, row, i)
	}
}

// Join fills dst with blocks of t's joined type, from as many bare blocks of one row, and the scales from
// that of the first on.
func Join(t Type, dst, blocks, scales []byte) {
	if t == MXFP4_APART {
		joinMXFP4(dst, blocks, scales)
		return
	}
	size, step := formats[t].bytes, formats[t].values/tables[t].tileCols*4
	for at := 0; len(dst) > 0; at += step {
		binary.LittleEndian.PutUint32(dst, binary.LittleEndian.Uint32(scales[at:]))
		copy(dst[4:][:size], blocks[:size])
		dst, blocks = dst[4+size:], blocks[size:]
	}
}

// Apart, byte j holds codes 2j and 2j+1; joined, it holds codes j and j+16. So the two halves of a
// block trade nibbles, bytes, pairs and fours.
func joinMXFP4(dst, codes, exponents []byte) {
	le := binary.LittleEndian
	for _, exponent := range exponents[:len(dst)/17] {
		in, out := (*[16]byte)(codes), (*[17]byte)(dst)
		a, b := trade(le.Uint64(in[:8]), le.Uint64(in[8:]), 4, 0x0f0f0f0f0f0f0f0f)
		a, b = trade(a, b, 8, 0x00ff00ff00ff00ff)
		a, b = trade(a, b, 16, 0x0000ffff0000ffff)
		out[0] = exponent
		le.PutUint32(out[1:], uint32(a))
		le.PutUint32(out[5:], uint32(b))
		le.PutUint32(out[9:], uint32(a>>32))
		le.PutUint32(out[13:], uint32(b>>32))
		dst, codes = dst[len(out):], codes[len(in):]
	}
}

// trade exchanges a's odd fields of so many bits for b's even ones, which the mask selects.
func trade(a, b uint64, bits int, mask uint64) (uint64, uint64) {
	differ := (a>>bits ^ b) & mask
	return a ^ differ<<bits, b ^ differ
}
