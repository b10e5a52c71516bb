package kerneltest

import (
	"fmt"
	"math"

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

func headMatMulBack(s suite) {
	check := func(rank rank, c headsCase) {
		s.check(rank, c.String(), func(r *Rig) {
			tol, results := summed.above(1), c.tokens*c.heads
			set := kernel.HeadMatMulBack{
				W: r.Matrix(c.t, c.heads*c.rows, c.cols), Grad: r.Normal(results*c.rows, unitInput(c.rows)), Out: r.output(results, c.cols, tol),
				Tokens: c.tokens, Heads: c.heads,
			}
			add := set
			add.Out, add.Accumulate = r.update(r.normals(results*c.cols, 1), c.cols, tol), true
			r.Run(&set, &add)
		})
	}
	for _, t := range quant.Types() {
		check(rank(t == quant.Q4_K), headsCase{t, 3, 2, 37, kernel.MaxHeadDim})
	}
	check(essential, headsCase{quant.F16, 67, 3, 70, 43})
	for _, c := range []headsCase{{quant.Q8_0, 1, 16, 512, 128}, {quant.Q5_0, 70, 2, 300, 192}, {quant.BF16, 3, 5, 8, 8}, {quant.F32, 2, 7, 1, 1}} {
		check(thorough, c)
	}
}

func headOuter(s suite) {
	for i, c := range [][4]int{{33, 3, 37, 67}, {1, 1, 1, 1}, {70, 2, 16, 512}, {7, 16, 130, 16}, {3000, 2, 4, 24}} {
		tokens, heads, rows, cols := c[0], c[1], c[1]*c[2], c[3]
		s.check(i == 0, shape(c[0], c[1:]...), func(r *Rig) {
			r.Run(&kernel.HeadOuter{
				Grad: r.Normal(tokens*rows, 1), X: r.Normal(tokens*heads*cols, 1), Out: r.output(rows, cols, summed.above(math.Sqrt(float64(tokens)))),
				Tokens: tokens, Heads: heads, Rows: rows, Cols: cols,
			})
		})
	}
}
