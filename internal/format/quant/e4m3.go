package quant

import "encoding/binary"

// The types here keep their values, or their scales, as E4M3: floats of a sign, four bits of
// exponent and three of fraction. Each is a whole multiple of e4m3Unit.
const e4m3Unit = 0x1p-9

var wideLevels = func() (levels [256]int32) {
	for code := range 128 {
		levels[code] = int32(code)
		if exponent := code >> 3; exponent > 0 {
			levels[code] = int32(8+code&7) << (exponent - 1)
		}
		levels[128+code] = -levels[code]
	}
	return levels
}()

// WideLevel returns the level that a code of a [Wide] type stands for: its value as E4M3, times 512.
// The two codes for NaN, which no weight has, continue the series as ±480.
func WideLevel(code int8) int32 { return wideLevels[uint8(code)] }

// FromE4M3 returns the value of the 8-bit float with the given bits.
func FromE4M3(code byte) float32 { return float32(wideLevels[code]) * e4m3Unit }

func (g *Group) setCodes(codes []byte, scale float32) {
	g.setScale(scale*e4m3Unit, 0)
	for j := range GroupValues / 8 {
		g.setEight(j, binary.LittleEndian.Uint64(codes[8*j:]))
	}
}

// codes 32.
func (g *Group) unpackF8(b []byte, _ int) { g.setCodes(b, 1) }

// scale 4, codes 128.
func (g *Group) unpackF8Block(b []byte, i int) { g.setCodes(b[4+GroupValues*i:], single(b)) }

// run scales 4, nibbles 32. A scale has no sign, is zero in place of NaN, and is halved here to make
// up for fp4. A run is the low nibbles of eight bytes, and then the high ones.
func (g *Group) unpackNVFP4(b []byte, i int) {
	for h, code := range b[2*i:][:2] {
		if code &= 127; code == 127 {
			code = 0
		}
		g[h].Scale, g[h].Offset = FromE4M3(code)/2, 0
		for k, two := range b[4+16*i+8*h:][:8] {
			g[h].Levels[k], g[h].Levels[8+k] = fp4[two&15], fp4[two>>4]
		}
	}
}

// factor 4, and a block of NVFP4.
func (g *Group) unpackNVFP4Scaled(b []byte, i int) {
	g.unpackNVFP4(b[4:], i)
	g.scaleBy(single(b))
}

func (g *Group) scaleBy(factor float32) {
	g[0].Scale, g[1].Scale = factor*g[0].Scale, factor*g[1].Scale
}
