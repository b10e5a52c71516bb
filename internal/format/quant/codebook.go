package quant

import (
	"encoding/binary"
	"math/bits"
)

// The types here have blocks of eight groups, and take their levels eight or four at a time from a
// codebook. Each group or run has a small factor f, and its scale is 2f+1 times the block's.

// A codebook is its entries' levels, one after another, as signed bytes.
type codebook []byte

var (
	iq1    = newCodebook(iq1Entries, 8, -8, 0, 8) // −1, 0 and 1 in eighths, as are the nudges that join them
	iq2XXS = newCodebook(iq2XXSEntries, 8, 8, 25, 43)
	iq2XS  = newCodebook(iq2XSEntries, 8, 8, 25, 43)
	iq2S   = newCodebook(iq2SEntries, 8, 8, 25, 43)
	iq3XXS = newCodebook(iq3XXSEntries, 4, 4, 12, 20, 28, 36, 44, 52, 62)
	iq3S   = newCodebook(iq3SEntries, 4, 1, 3, 5, 7, 9, 11, 13, 15)
)

func newCodebook(entries []uint16, values int, levels ...int8) codebook {
	c, width := make(codebook, 0, len(entries)*values), 16/values
	for _, entry := range entries {
		for i := range values {
			c = append(c, byte(levels[entry>>(width*i)&(1<<width-1)]))
		}
	}
	return c
}

// Codebook returns the levels of a type's codebook as signed bytes, entry after entry, or nil if it
// has none. They are not to be changed.
func Codebook(t Type) []byte {
	return map[Type]codebook{IQ1_S: iq1, IQ1_M: iq1, IQ2_XXS: iq2XXS, IQ2_XS: iq2XS, IQ2_S: iq2S, IQ3_XXS: iq3XXS, IQ3_S: iq3S}[t]
}

func (c codebook) eight(entry int) uint64 { return binary.LittleEndian.Uint64(c[8*entry:]) }

func (c codebook) fours(first, second int) uint64 {
	return uint64(binary.LittleEndian.Uint32(c[4*first:])) | uint64(binary.LittleEndian.Uint32(c[4*second:]))<<32
}

// bitsToBytes returns a one in byte i if bit i is set.
func bitsToBytes(b byte) uint64 { return (uint64(b)*ones&0x8040201008040201 + 127*ones) >> 7 & ones }

// signed negates each of eight positive levels whose bit is set.
func signed(levels uint64, signs byte) uint64 {
	negative := bitsToBytes(signs)
	return levels ^ 255*negative + negative
}

// evenSigns completes seven signs with an eighth, so that an even number are set.
func evenSigns(seven uint32) byte { return byte(seven&127) | byte(bits.OnesCount32(seven&127))<<7 }

// nudged adds one to eight levels of IQ1, or with down, subtracts it.
func nudged(levels uint64, down bool) uint64 {
	if down {
		return (levels ^ 128*ones - ones) ^ 128*ones
	}
	return levels + ones
}

func odd(factor byte) float32 { return float32(2*factor + 1) }

// setRunScales scales each run by a nibble of factors.
func (g *Group) setRunScales(scale float32, factors byte) {
	g[0].Scale, g[0].Offset, g[1].Scale, g[1].Offset = scale*odd(factors&15), 0, scale*odd(factors>>4), 0
}

// scale 2, entries 32, and for each group 2: three more bits of each entry, the factor and the nudge.
func (g *Group) unpackIQ1S(b []byte, i int) {
	rest := int(binary.LittleEndian.Uint16(b[34+2*i:]))
	g.setScale(half(b)/8*odd(byte(rest>>12&7)), 0)
	for j, low := range b[2+4*i:][:4] {
		g.setEight(j, nudged(iq1.eight(int(low)|rest>>(3*j)&7<<8), rest>>15 != 0))
	}
}

// entries 32, a nibble for each with three more bits and its nudge 16, and for each two groups 2: the
// factors of four runs, and a nibble of the scale.
func (g *Group) unpackIQ1M(b []byte, i int) {
	tail := binary.LittleEndian.Uint64(b[48:])
	scale := FromHalf(uint16(tail>>12&0xf | tail>>24&0xf0 | tail>>36&0xf00 | tail>>48&0xf000))
	factors := byte(tail >> (i/2*16 + i%2*6))
	g.setRunScales(scale/8, factors&7|factors>>3&7<<4)
	for j, low := range b[4*i:][:4] {
		rest := int(b[32+2*i+j/2] >> (j % 2 * 4))
		g.setEight(j, nudged(iq1.eight(int(low)|rest&7<<8), rest&8 != 0))
	}
}

// scale 2, and for each group: entries 4, their seven signs each and the factor 4.
func (g *Group) unpackIQ2XXS(b []byte, i int) {
	rest := binary.LittleEndian.Uint32(b[6+8*i:])
	g.setScale(half(b)/8*odd(byte(rest>>28)), 0)
	for j, entry := range b[2+8*i:][:4] {
		g.setEight(j, signed(iq2XXS.eight(int(entry)), evenSigns(rest>>(7*j))))
	}
}

// scale 2, entries of nine bits under seven signs 64, run factors 8.
func (g *Group) unpackIQ2XS(b []byte, i int) {
	g.setRunScales(half(b)/8, b[66+i])
	for j := range 4 {
		both := binary.LittleEndian.Uint16(b[2+8*i+2*j:])
		g.setEight(j, signed(iq2XS.eight(int(both&511)), evenSigns(uint32(both>>9))))
	}
}

// scale 2, entries 32, signs 32, the entries' top crumbs 8, run factors 8.
func (g *Group) unpackIQ2S(b []byte, i int) {
	g.setRunScales(half(b)/8, b[74+i])
	for j, low := range b[2+4*i:][:4] {
		g.setEight(j, signed(iq2S.eight(int(low)|int(b[66+i])>>(2*j)&3<<8), b[34+4*i+j]))
	}
}

// scale 2, entries 64, and for each group 4: seven signs for each two entries, and the factor.
func (g *Group) unpackIQ3XXS(b []byte, i int) {
	entries, rest := b[2+8*i:], binary.LittleEndian.Uint32(b[66+4*i:])
	g.setScale(half(b)/4*odd(byte(rest>>28)), 0)
	for j := range 4 {
		g.setEight(j, signed(iq3XXS.fours(int(entries[2*j]), int(entries[2*j+1])), evenSigns(rest>>(7*j))))
	}
}

// scale 2, entries 64, their top bits 8, signs 32, group factors 4.
func (g *Group) unpackIQ3S(b []byte, i int) {
	entry := func(k int) int { return int(b[2+8*i+k]) | int(b[66+i])>>k&1<<8 }
	g.setScale(half(b)*odd(b[106+i/2]>>(i%2*4)&15), 0)
	for j, signs := range b[74+4*i:][:4] {
		g.setEight(j, signed(iq3S.fours(entry(2*j), entry(2*j+1)), signs))
	}
}
