package quant

import (
	"encoding/binary"
	"math"
)

// The types here have blocks of one group.

// The levels that a nibble stands for.
var (
	centred   = [16]int8{-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7}
	nonlinear = [16]int8{-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}
	// fp4 holds the E2M1 floats doubled, which makes them integers.
	fp4 = [16]int8{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}
)

// lookUp unpacks the low nibbles of 16 bytes, and then the high ones.
func (g *Group) lookUp(nibbles []byte, levels *[16]int8, scale float32) {
	g.setScale(scale, 0)
	for i, b := range nibbles[:RunValues] {
		g[0].Levels[i], g[1].Levels[i] = levels[b&15], levels[b>>4]
	}
}

// fiveBits unpacks nibbles that lie as for lookUp, with bit i of top above the i-th.
func (g *Group) fiveBits(nibbles []byte, top uint32, zero int8, scale, offset float32) {
	g.setScale(scale, offset)
	for i, b := range nibbles[:RunValues] {
		g[0].Levels[i] = int8(b&15|byte(top>>i)&1<<4) - zero
		g[1].Levels[i] = int8(b>>4|byte(top>>(i+16))&1<<4) - zero
	}
}

// scale 2, nibbles 16.
func (g *Group) unpackQ40(b []byte, _ int) { g.lookUp(b[2:], &centred, half(b)) }

// scale 2, offset 2, nibbles 16.
func (g *Group) unpackQ41(b []byte, _ int) { g.fiveBits(b[4:], 0, 0, half(b), half(b[2:])) }

// scale 2, top bits 4, nibbles 16.
func (g *Group) unpackQ50(b []byte, _ int) {
	g.fiveBits(b[6:], binary.LittleEndian.Uint32(b[2:]), 16, half(b), 0)
}

// scale 2, offset 2, top bits 4, nibbles 16.
func (g *Group) unpackQ51(b []byte, _ int) {
	g.fiveBits(b[8:], binary.LittleEndian.Uint32(b[4:]), 0, half(b), half(b[2:]))
}

// scale 2, signed bytes 32.
func (g *Group) unpackQ80(b []byte, _ int) {
	g.setScale(half(b), 0)
	levels := b[2:][:GroupValues]
	for i := range RunValues {
		g[0].Levels[i], g[1].Levels[i] = int8(levels[i]), int8(levels[RunValues+i])
	}
}

// scale 2, nibbles 16.
func (g *Group) unpackIQ4NL(b []byte, _ int) { g.lookUp(b[2:], &nonlinear, half(b)) }

// exponent 1, nibbles 16. The scale is 2^(exponent−127), halved here to make up for fp4.
func (g *Group) unpackMXFP4(b []byte, _ int) {
	bits := uint32(b[0]-1) << 23
	if b[0] < 2 {
		bits = 1 << (21 + b[0]) // subnormal
	}
	g.lookUp(b[1:], &fp4, math.Float32frombits(bits))
}
