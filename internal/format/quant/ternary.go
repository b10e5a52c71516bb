package quant

// The types here have one scale in a block, and levels of −1, 0 and 1, or nearly.

// scale 2, signs 16.
func (g *Group) unpackQ10(b []byte, i int) {
	g.setScale(half(b), 0)
	for j, positive := range b[2+4*i:][:4] {
		g.setEight(j, signed(ones, ^positive))
	}
}

// scale 2, crumbs 16, in order.
func (g *Group) unpackQ20(b []byte, i int) {
	g.setScale(half(b), 0)
	for k := range GroupValues {
		g[k/RunValues].Levels[k%RunValues] = int8(b[2+8*i+k/4]>>(k%4*2)&3) - 1
	}
}

// digits 32, 16 and 4, scale 2. A byte is a fraction of 256 with five ternary digits, or in the last
// field four. Each field gives the first digit of all its bytes, then the second, and so on.
func (g *Group) unpackTQ10(b []byte, i int) {
	powers := [...]byte{1, 3, 9, 27, 81}
	g.setScale(half(b[52:]), 0)
	for k := range GroupValues {
		var fraction byte
		switch v := i*GroupValues + k; {
		case v < 160:
			fraction = b[k] * powers[i]
		case v < 240:
			fraction = b[32+v%16] * powers[(v-160)/16]
		default:
			fraction = b[48+v%4] * powers[(v-240)/4]
		}
		g[k/RunValues].Levels[k%RunValues] = int8(3*int(fraction)>>8) - 1
	}
}

// crumbs 64, scale 2.
func (g *Group) unpackTQ20(b []byte, i int) {
	g.setScale(half(b[64:]), 0)
	g.setLevels(fieldOf(b, i, 2), field{}, 0, 1)
}
