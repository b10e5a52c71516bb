package quant

import "encoding/binary"

// The types here have blocks of eight groups. Each group or run has a small integer scale that
// multiplies the block's, and in some types a minimum, made likewise and subtracted.

// ones has a one in each byte. Levels are unpacked eight at a time.
const ones = 0x0101010101010101

// A field is some bits of each of a group's values, a byte each.
type field [GroupValues / 8]uint64

// fieldOf returns group i's field of the given width, where each 32 bytes are filled from their low
// bits up before the next are begun.
func fieldOf(b []byte, i, width int) (f field) {
	b = b[i*width/8*GroupValues:][:GroupValues]
	for j := range f {
		f[j] = binary.LittleEndian.Uint64(b[8*j:]) >> (i * width & 7) & ((1<<width - 1) * ones)
	}
	return f
}

// setLevels sets the levels to low + unit·high − zero.
func (g *Group) setLevels(low, high field, unit, zero uint64) {
	for j := range low {
		g.setEight(j, (low[j]+unit*high[j]+(128-zero)*ones)^128*ones) // no byte borrows from the next
	}
}

// setEight sets the j-th eight levels to the bytes of w.
func (g *Group) setEight(j int, w uint64) {
	*(*[8]int8)(g[j/2].Levels[j%2*8:]) = [8]int8{
		int8(w), int8(w >> 8), int8(w >> 16), int8(w >> 24), int8(w >> 32), int8(w >> 40), int8(w >> 48), int8(w >> 56),
	}
}

// run scales and minimums 16, crumbs 64, scale 2, minimum 2.
func (g *Group) unpackQ2K(b []byte, i int) {
	for h, packed := range b[2*i:][:2] {
		g[h].Scale, g[h].Offset = half(b[80:])*float32(packed&15), -half(b[82:])*float32(packed>>4)
	}
	g.setLevels(fieldOf(b[16:], i, 2), field{}, 0, 0)
}

// top bits 32, crumbs 64, the run scales' nibbles 8 and top crumbs 4, scale 2.
func (g *Group) unpackQ3K(b []byte, i int) {
	for h := range g {
		r := 2*i + h
		g[h].Scale, g[h].Offset = half(b[108:])*sixBits(b[96+r%8]>>(r/8*4), b[104+r%4]>>(r/4*2)), 0
	}
	g.setLevels(fieldOf(b[32:], i, 2), fieldOf(b, i, 1), 4, 4)
}

// sixBits returns the scale, less 32, whose nibble and top crumb start the two bytes.
func sixBits(low, high byte) float32 { return float32(low&15|high&3<<4) - 32 }

// unpackScales sets the scale and offset of group i of Q4_K or Q5_K. Scales and minimums have
// six bits. The first four groups' take a byte each, whose spare bits top the nibbles of the last four.
func (g *Group) unpackScales(b []byte, i int) {
	p := b[4:16]
	s, m := p[i]&63, p[i+4]&63
	if i >= 4 {
		s, m = p[i+4]&15|p[i-4]>>6<<4, p[i+4]>>4|p[i]>>6<<4
	}
	g.setScale(half(b)*float32(s), -half(b[2:])*float32(m))
}

// scale 2, minimum 2, group scales and minimums 12, nibbles 128.
func (g *Group) unpackQ4K(b []byte, i int) {
	g.unpackScales(b, i)
	g.setLevels(fieldOf(b[16:], i, 4), field{}, 0, 0)
}

// scale 2, minimum 2, group scales and minimums 12, top bits 32, nibbles 128.
func (g *Group) unpackQ5K(b []byte, i int) {
	g.unpackScales(b, i)
	g.setLevels(fieldOf(b[48:], i, 4), fieldOf(b[16:], i, 1), 16, 0)
}

// nibbles 128, top crumbs 64, signed run scales 16, scale 2. Groups i and i+2 share their nibbles' bytes.
func (g *Group) unpackQ6K(b []byte, i int) {
	for h, packed := range b[192+2*i:][:2] {
		g[h].Scale, g[h].Offset = half(b[208:])*float32(int8(packed)), 0
	}
	g.setLevels(fieldOf(b[i/4*64+i%2*32:], i/2%2, 4), fieldOf(b[128:], i, 2), 16, 32)
}

// scale 2, the group scales' top crumbs 2 and nibbles 4, nibbles 128.
func (g *Group) unpackIQ4XS(b []byte, i int) {
	top := byte(binary.LittleEndian.Uint16(b[2:]) >> (2 * i))
	g.lookUp(b[8+16*i:], &nonlinear, half(b)*sixBits(b[4+i/2]>>(i%2*4), top))
}
