package kerneltest

import (
	"fmt"

	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/kernel"
)

// mixedApart has a matrix of each type that keeps its scales apart. Down's rows end within a tile.
var mixedApart = ExpertShape{Gate: quant.MXFP4_APART, Up: quant.NVFP4_APART, Down: quant.F8_APART, Hidden: 192, Width: 256, Biased: true}

// apartShapes are experts of each type that keeps its scales apart, and of all together.
func apartShapes() []ExpertShape {
	types := quant.ApartTypes()
	return append(generate(len(types), func(i int) ExpertShape { return alike(types[i]) }), mixedApart)
}

// apart requires of each type that keeps its scales apart the bits of its joined type.
func apart(s suite) {
	decoded, prompts := []int{1, 2, 3, 4, 5, 8, 9, 16, 33}, []int{33, 1, 9, 130}
	for _, t := range quant.ApartTypes() {
		for decode, counts := range map[bool][]int{true: decoded, false: prompts} {
			for i, tokens := range counts {
				c := productCase{t: t, tokens: tokens, rows: height(t) + i%2*128, cols: widths(t)[0], bias: i%2 == 0, decode: decode}
				s.asJoined(i == 0, fmt.Sprint("MatMul/", c), func(r *Rig) {
					op := c.op(r)
					exact := *op
					exact.Out, exact.Exact = r.output(c.tokens, c.rows, exactly), true
					r.Run(op, &exact)
				})
			}
		}
		for _, exact := range []bool{false, true} {
			const tokens, cols = 7, 1152
			rows := height(t)
			s.asJoined(essential, fmt.Sprint("MatMulBack/", t, flag(exact, "exact")), func(r *Rig) {
				r.Run(&kernel.MatMulBack{
					W: r.Matrix(t, rows, cols), Grad: r.Normal(tokens*rows, 1), Out: r.output(tokens, cols, exactly), Tokens: tokens, Exact: exact,
				})
			})
		}
	}
	for _, e := range apartShapes() {
		for i, n := range []load{{1, true}, {7, true}, {33, false}} {
			c := expertsCase{ExpertShape: e, tokens: n.tokens, experts: 3, topK: 2, decode: n.decode}
			s.asJoined(i == 0, fmt.Sprint("Experts/", c), func(r *Rig) { r.Run(c.op(r)) })
		}
	}
}

// asJoined plays a scenario again with its weights joined, which must not change a bit.
func (s suite) asJoined(rank rank, name string, play scenario) {
	s.run(rank, name, func(s suite) {
		s.compare("against the joined type", identical, s.results(0, play), s.results(0, func(r *Rig) {
			r.joins = true
			play(r)
		}))
	})
}

// join returns a matrix as its joined type has it.
func join(t quant.Type, rows, cols int, blocks, scales []byte) []byte {
	stride := quant.Size(quant.Joined(t), cols)
	joined := make([]byte, rows*stride)
	for i := range rows {
		quant.Join(t, joined[i*stride:][:stride], blocks[i*quant.Size(t, cols):], scales[quant.ScaleOffset(t, cols, i, 0):])
	}
	return joined
}

// An extent is bytes of a slot.
type extent struct{ start, end int }

// tablesOf returns where an expert's tables of scales lie.
func tablesOf(f *kernel.FFN) (tables []extent) {
	for _, p := range []kernel.Projection{f.Gate, f.Up, f.Down} {
		if quant.Apart(p.Type) {
			tables = append(tables, extent{p.ScalesOffset, p.ScalesOffset + quant.ScalesSize(p.Type, p.Rows, p.Cols)})
		}
	}
	return tables
}
