package quant

import "encoding/binary"

// The types here have blocks of 256 values, in groups of 16 or 32. Each group has a small integer
// scale that multiplies the block's, and in some types a minimum, made likewise and subtracted.

// crumb returns the i-th of 256 two-bit fields: 32 bytes hold 128 of them, low bits first.
func crumb(b []byte, i int) byte { return b[i/128*32+i%32] >> (i / 32 % 4 * 2) & 3 }

// bit returns the i-th of the 256 one-bit fields in 32 bytes, low bits first.
func bit(b []byte, i int) byte { return b[i%32] >> (i / 32) & 1 }

// nibble returns the i-th four-bit field, where a run of bytes has its low nibbles first.
func nibble(b []byte, i, run int) byte { return b[i/(2*run)*run+i%run] >> (i / run % 2 * 4) & 15 }

// group scales and minimums 16, crumbs 64, scale 2, minimum 2.
func decodeQ2K(dst []float32, b []byte) {
	d, m := half(b[80:]), half(b[82:])
	for g, packed := range b[:16] {
		scale, minimum := d*float32(packed&15), m*float32(packed>>4)
		for i := 16 * g; i < 16*g+16; i++ {
			dst[i] = scale*float32(crumb(b[16:], i)) - minimum
		}
	}
}

// top bits 32, crumbs 64, the group scales' nibbles 8 and top crumbs 4, scale 2.
func decodeQ3K(dst []float32, b []byte) {
	d := half(b[108:])
	for g := range 16 {
		scale := d * (float32(nibble(b[96:], g, 8)|b[104+g%4]>>(g/4*2)&3<<4) - 32)
		for i := 16 * g; i < 16*g+16; i++ {
			dst[i] = scale * (float32(crumb(b[32:], i)|bit(b, i)<<2) - 4)
		}
	}
}

// groupScale returns the scale and minimum of group g of a Q4_K or Q5_K block. Both have six bits.
// The first four groups' take a byte each, whose spare bits top the nibbles of the last four.
func groupScale(b []byte, g int) (scale, minimum float32) {
	p := b[4:16]
	s, m := p[g]&63, p[g+4]&63
	if g >= 4 {
		s, m = p[g+4]&15|p[g-4]>>6<<4, p[g+4]>>4|p[g]>>6<<4
	}
	return half(b) * float32(s), half(b[2:]) * float32(m)
}

// scale 2, minimum 2, group scales and minimums 12, nibbles 128.
func decodeQ4K(dst []float32, b []byte) {
	for g := range 8 {
		scale, minimum := groupScale(b, g)
		out, shift := dst[32*g:][:32], g%2*4
		for i, q := range b[16+g/2*32:][:32] {
			out[i] = scale*float32(q>>shift&15) - minimum
		}
	}
}

// scale 2, minimum 2, group scales and minimums 12, top bits 32, nibbles 128.
func decodeQ5K(dst []float32, b []byte) {
	for g := range 8 {
		scale, minimum := groupScale(b, g)
		for i := 32 * g; i < 32*g+32; i++ {
			dst[i] = scale*float32(nibble(b[48:], i, 32)|bit(b[16:], i)<<4) - minimum
		}
	}
}

// nibbles 128, top crumbs 64, signed group scales 16, scale 2.
func decodeQ6K(dst []float32, b []byte) {
	d := half(b[208:])
	for g, packed := range b[192:208] {
		scale := d * float32(int8(packed))
		for i := 16 * g; i < 16*g+16; i++ {
			dst[i] = scale * (float32(nibble(b, i, 64)|crumb(b[128:], i)<<4) - 32)
		}
	}
}

// scale 2, the group scales' top crumbs 2 and nibbles 4, nibbles 128.
func decodeIQ4XS(dst []float32, b []byte) {
	d, top := half(b), binary.LittleEndian.Uint16(b[2:])
	for g := range 8 {
		scale := d * (float32(nibble(b[4:], g, 1)|byte(top>>(2*g))&3<<4) - 32)
		lookUp(dst[32*g:], b[8+16*g:], &nonlinear, scale)
	}
}
