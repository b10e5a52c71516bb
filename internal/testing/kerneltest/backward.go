package kerneltest

import (
	"fmt"
	"math"

	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/kernel"
)

func matMulBack(s suite) {
	check := func(rank rank, t quant.Type, tokens, rows, cols int, exact bool) {
		s.check(rank, fmt.Sprint(t, "/", shape(tokens, rows, cols), flag(exact, "exact")), func(r *Rig) {
			const tiny = 1e-12 // as gradients can be, and halves cannot
			tol := productTolerance(exact, t)
			tol.rms = min(tol.rms, halved.rms) // nothing is rounded to 8 bits
			set := kernel.MatMulBack{
				W: r.Matrix(t, rows, cols), Grad: r.Normal(tokens*rows, tiny*unitInput(rows)),
				Out: r.output(tokens, cols, tol.above(tiny)), Tokens: tokens, Exact: exact,
			}
			add := set
			add.Out, add.Accumulate = r.update(r.normals(tokens*cols, tiny), cols, tol.above(tiny)), true
			r.Run(&set, &add)
		})
	}
	for _, t := range everyType {
		for i, c := range [][2]int{{33, height(t)}, {1, 130}, {2, 1}, {7, 64}, {200, 37}} {
			check(i == 0, t, c[0], c[1], widths(t)[i%len(widths(t))], true)
			if i < 2 || swept(t) {
				check(i == 0, t, c[0], c[1], widths(t)[i%len(widths(t))], false)
			}
		}
	}
	check(essential, quant.Q8_0, 3, 25_001, 32, false) // a head
	check(thorough, quant.Q6_K, 70, 16_384, 256, false)
}

func outer(s suite) {
	for i, c := range [][3]int{{33, 37, 67}, {7, 130, 0}, {1, 1, 1}, {2, 1, 2880}, {200, 260, 132}, {7, 640, 3}, {3000, 37, 0}, {64, 768, 2048}, {1000, 16, 300}} {
		tokens, rows, cols, bias := c[0], c[1], max(c[2], 1), c[2] == 0
		s.check(i < 2, shape(tokens, rows, cols)+flag(bias, "bias"), func(r *Rig) {
			r.Run(&kernel.Outer{
				Grad: r.Normal(tokens*rows, 1), X: r.optional(!bias, tokens*cols, 1),
				Out: r.output(rows, cols, summed.above(math.Sqrt(float64(tokens)))), Tokens: tokens, Rows: rows, Cols: cols,
			})
		})
	}
}

func activateBack(s suite) {
	eachActivation(s, func(r *Rig, a kernel.Activation, gate []float32, gated bool) {
		n, tol := len(gate), single.times(2).above(1)
		op := &kernel.ActivateBack{Activation: a, Gate: r.Floats(gate), Grad: r.Normal(n, 1), GateGrad: r.output(n, 1, tol), N: n}
		if gated {
			op.Up, op.UpGrad = r.Normal(n, 2), r.output(n, 1, tol)
		}
		r.Run(op)
	})
}

func rmsNormBack(s suite) {
	eachRowShape(s, func(r *Rig, rows, width int) {
		r.Run(&kernel.RMSNormBack{
			X: r.Normal(rows*width, 1), Grad: r.Normal(rows*width, 1), Weight: r.Normal(width, 1),
			Out: r.output(rows, width, single.above(1)), Rows: rows, Width: width, Eps: 0.01,
		})
	})
}

func gather(s suite) {
	eachRowShape(s, func(r *Rig, rows, width int) {
		const divisor = 3
		x, index, factors := r.Normal(rows*width, 1), r.Ints(r.picks(rows, divisor*rows)), r.Normal(divisor*rows, 1)
		for _, op := range []kernel.Gather{
			{Index: index, Factors: factors, Divisor: divisor}, {Index: index, Divisor: divisor},
			{Factors: factors, Divisor: divisor}, {Divisor: 1},
		} {
			op.X, op.Out, op.Rows, op.Width = x, r.output(rows, width, exactly), rows, width
			r.Run(&op)
		}
	})
}

func scatter(s suite) {
	eachRowShape(s, func(r *Rig, rows, width int) {
		r.Run(&kernel.Scatter{X: r.Normal(rows*width, 1), Index: r.Ints(r.shuffled(rows + 5)[:rows]), Out: r.output(rows+5, width, exactly), Rows: rows, Width: width})
	})
}

func rowDot(s suite) {
	eachRowShape(s, func(r *Rig, rows, width int) {
		out := r.output(rows, 1, summed.above(math.Sqrt(float64(width))))
		r.Run(&kernel.RowDot{A: r.Normal(rows*width, 1), B: r.Normal(rows*width, 1), Out: out, Rows: rows, Width: width})
	})
}
