package kerneltest

import (
	"fmt"

	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/kernel"
)

type headsCase struct {
	t                         quant.Type
	tokens, heads, rows, cols int
}

func (c headsCase) String() string {
	return fmt.Sprint(c.t, "/", shape(c.tokens, c.heads, c.rows, c.cols))
}

func (c headsCase) op(r *Rig) *kernel.HeadMatMul {
	return &kernel.HeadMatMul{
		W: r.Matrix(c.t, c.heads*c.rows, c.cols), X: r.Floats(r.normals(c.tokens*c.heads*c.cols, unitInput(c.cols))),
		Out: r.output(c.tokens, c.heads*c.rows, productTolerance(true, c.t).above(1)), Tokens: c.tokens, Heads: c.heads,
	}
}

func headMatMul(s suite) {
	check := func(rank rank, c headsCase) { s.check(rank, c.String(), func(r *Rig) { r.Run(c.op(r)) }) }
	for _, t := range quant.Types() {
		check(essential, headsCase{t, 9, 3, 37, kernel.MaxHeadDim})
	}
	for _, c := range []headsCase{
		{quant.Q8_0, 1, 16, 512, 128}, {quant.Q5_0, 70, 2, 300, 192}, {quant.BF16, 3, 5, 8, 8}, {quant.F16, 17, 1, 1, 43}, {quant.F32, 2, 7, 24, 136},
	} {
		check(thorough, c)
	}
}
