package quant

import "encoding/binary"

// The types here have blocks of eight groups. Each group or run has a small integer scale that
// multiplies the block's, and in some types a minimum, made likewise and subtracted.
const superGroups = 8

// A field is some bits of each of a group's values, a byte apart.
type field struct {
	bytes       *[GroupValues]byte
	shift, mask byte
}

// fieldOf returns group g's field of the given width, where each 32 bytes are filled from their low
// bits up before the next are begun.
func fieldOf(b []byte, g, width int) field {
	return field{(*[GroupValues]byte)(b[g*width/8*GroupValues:]), byte(g * width % 8), 1<<width - 1}
}

func (f field) at(i int) int8 { return int8(f.bytes[i] >> (f.shift & 7) & f.mask) }

// setLevels sets the levels to those of one field.
func (g *Group) setLevels(f field) {
	for i := range RunValues {
		g[0].Levels[i], g[1].Levels[i] = f.at(i), f.at(RunValues+i)
	}
}

// addLevels adds a field of higher bits, whose lowest is worth unit, and takes away the zero point.
func (g *Group) addLevels(f field, unit, zero int8) {
	for i := range RunValues {
		g[0].Levels[i] += f.at(i)*unit - zero
		g[1].Levels[i] += f.at(RunValues+i)*unit - zero
	}
}

// run scales and minimums 16, crumbs 64, scale 2, minimum 2.
func unpackQ2K(b []byte, g int) (group Group) {
	for h, packed := range b[2*g:][:2] {
		group[h].Scale, group[h].Offset = half(b[80:])*float32(packed&15), -half(b[82:])*float32(packed>>4)
	}
	group.setLevels(fieldOf(b[16:], g, 2))
	return group
}

// top bits 32, crumbs 64, the run scales' nibbles 8 and top crumbs 4, scale 2.
func unpackQ3K(b []byte, g int) (group Group) {
	for h := range group {
		r := 2*g + h
		group[h].Scale = half(b[108:]) * sixBits(b[96+r%8]>>(r/8*4), b[104+r%4]>>(r/4*2))
	}
	group.setLevels(fieldOf(b[32:], g, 2))
	group.addLevels(fieldOf(b, g, 1), 4, 4)
	return group
}

// sixBits returns the scale, less 32, whose nibble and top crumb start the two bytes.
func sixBits(low, high byte) float32 { return float32(low&15|high&3<<4) - 32 }

// packedScales returns group g of a Q4_K or Q5_K block, but for its levels. Scales and minimums have
// six bits. The first four groups' take a byte each, whose spare bits top the nibbles of the last four.
func packedScales(b []byte, g int) Group {
	p := b[4:16]
	s, m := p[g]&63, p[g+4]&63
	if g >= 4 {
		s, m = p[g+4]&15|p[g-4]>>6<<4, p[g+4]>>4|p[g]>>6<<4
	}
	return scaled(half(b)*float32(s), -half(b[2:])*float32(m))
}

// scale 2, minimum 2, group scales and minimums 12, nibbles 128.
func unpackQ4K(b []byte, g int) Group {
	group := packedScales(b, g)
	group.setLevels(fieldOf(b[16:], g, 4))
	return group
}

// scale 2, minimum 2, group scales and minimums 12, top bits 32, nibbles 128.
func unpackQ5K(b []byte, g int) Group {
	group := packedScales(b, g)
	group.setLevels(fieldOf(b[48:], g, 4))
	group.addLevels(fieldOf(b[16:], g, 1), 16, 0)
	return group
}

// nibbles 128, top crumbs 64, signed run scales 16, scale 2. Groups g and g+2 share their nibbles' bytes.
func unpackQ6K(b []byte, g int) (group Group) {
	for h, packed := range b[192+2*g:][:2] {
		group[h].Scale = half(b[208:]) * float32(int8(packed))
	}
	group.setLevels(fieldOf(b[g/4*64+g%2*32:], g/2%2, 4))
	group.addLevels(fieldOf(b[128:], g, 2), 16, 32)
	return group
}

// scale 2, the group scales' top crumbs 2 and nibbles 4, nibbles 128.
func unpackIQ4XS(b []byte, g int) Group {
	top := byte(binary.LittleEndian.Uint16(b[2:]) >> (2 * g))
	return lookUp(b[8+16*g:], &nonlinear, half(b)*sixBits(b[4+g/2]>>(g%2*4), top))
}
