package kerneltest

import (
	"fmt"
	"slices"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/kernel"
)

type groupedCase struct {
	t             quant.Type
	counts        []int // of each group's rows
	rows, cols    int
	exact, decode bool
}

func grouped(s suite) {
	many := generate(140, func(i int) int { return 1 + i%3 }) // more than one launch takes
	for i, c := range []groupedCase{
		{t: quant.Q4_K, counts: []int{3, 70, 1}, rows: 37, cols: 256},
		{t: quant.F32, counts: []int{2, 1, 65}, rows: 67, cols: 16},
		{t: quant.Q8_0, counts: []int{1, 5, 2}, rows: 37, cols: 96, decode: true},
		{t: quant.F8_APART, counts: []int{3, 9, 1}, rows: 133, cols: 256},
		{t: quant.MXFP4_APART, counts: []int{1, 5, 2}, rows: 133, cols: 96, decode: true},
		{t: quant.NVFP4_APART, counts: []int{2, 1, 4}, rows: 37, cols: 192, exact: true},
		{t: quant.F32, counts: many, rows: 5, cols: 3, decode: true},
		{t: quant.BF16, counts: many, rows: 130, cols: 100},
		{t: quant.Q6_K, counts: []int{130, 9}, rows: 200, cols: 512, exact: true},
	} {
		name := fmt.Sprint(mode(c.decode), "/", c.t, "/", shape(len(c.counts), c.rows, c.cols), flag(c.exact, "exact"))
		s.check(i < 4, name, func(r *Rig) { c.play(r, len(c.counts)) })
		s.run(i < 4, name+"/in twos", func(s suite) {
			inBatches := func(size int) []result { return s.results(0, func(r *Rig) { c.play(r, size) }) }
			s.compare("against all at once", identical, inBatches(2), inBatches(len(c.counts)))
		})
	}
}

// play runs each product on so many groups at a time. A row is left out after each group.
func (c groupedCase) play(r *Rig, size int) {
	ffn, slots := r.Experts(ExpertShape{Up: c.t, Down: quant.F32, Hidden: c.cols, Width: c.rows, Plain: true, Biased: c.t != quant.F32}, len(c.counts))
	var groups, sums []kernel.Group
	tokens := 0
	for i, n := range c.counts {
		groups = append(groups, kernel.Group{Slot: slots[len(slots)-1-i], First: tokens, Count: n})
		sums = append(sums, kernel.Group{Slot: r.output(c.rows, c.cols, summed.above(1)), First: tokens, Count: n})
		tokens += n + 1
	}
	tol := productTolerance(c.exact, c.t).above(1)
	x, grad := r.Normal(tokens*c.cols, unitInput(c.cols)), r.Normal(tokens*c.rows, unitInput(c.rows))
	out, sum := r.output(tokens, c.rows, tol.withGaps()), r.update(r.normals(tokens*c.rows, 1), c.rows, tol)
	xGrad := r.update(r.normals(tokens*c.cols, 1), c.cols, tol)
	ones, terms := r.Normal(tokens*c.cols, 1), r.Normal(tokens*c.rows, 1)

	for some := range slices.Chunk(groups, size) {
		product := kernel.MatMul{X: x, Out: out, Tokens: tokens, Exact: c.exact, Decode: c.decode}
		product.W, product.Bias = ffn.Up.At(some[0].Slot)
		back := &kernel.MatMulBack{W: product.W, Grad: grad, Out: xGrad, Tokens: tokens, Accumulate: true, Exact: c.exact}
		r.Run(&kernel.Grouped{Op: &product, Groups: some}, &kernel.Grouped{Op: back, Groups: some})
		if product.Out = sum; c.t == quant.F32 {
			r.Run(&kernel.Grouped{Op: &kernel.AddProduct{MatMul: product}, Groups: some})
		}
	}
	for some := range slices.Chunk(sums, size) {
		r.Run(&kernel.Grouped{Op: &kernel.Outer{Grad: terms, X: ones, Out: some[0].Slot, Tokens: tokens, Rows: c.rows, Cols: c.cols}, Groups: some})
	}
}

func addProduct(s suite) {
	for i, c := range [][3]int{{1, 130, 16}, {5, 37, 3}, {70, 64, 8}, {2, 1, 1}, {3, 4096, 512}} {
		for _, decode := range []bool{true, false} {
			tokens, rows, cols := c[0], c[1], c[2]
			s.check(i < 2, mode(decode)+"/"+shape(tokens, rows, cols), func(r *Rig) {
				r.Run(&kernel.AddProduct{MatMul: kernel.MatMul{
					W: r.Matrix(quant.F32, rows, cols), X: r.Normal(tokens*cols, unitInput(cols)),
					Out: r.update(r.normals(tokens*rows, 1), rows, summed.above(1)), Tokens: tokens, Decode: decode,
				}})
			})
		}
	}
	for _, n := range []load{{1, true}, {6, true}, {33, false}} {
		s.run(essential, fmt.Sprint(mode(n.decode), "/adapted/", n.tokens), func(s suite) {
			together := s.results(0, func(r *Rig) { r.Run(adaptedProducts(r, n)...) })
			s.compare("as one list", identical, together, s.results(0, func(r *Rig) {
				for _, op := range adaptedProducts(r, n) {
					r.Run(op)
				}
			}))
		})
	}
}

// adaptedProducts returns five products of one input that each have an adapter. The last has two.
func adaptedProducts(r *Rig, n load) (ops []kernel.Op) {
	const cols, rank = 512, 16
	x := r.Output(n.tokens * cols)
	ops = append(ops, &kernel.RMSNorm{X: r.Normal(n.tokens*cols, 1), Weight: r.Normal(cols, 1), Out: x, Rows: n.tokens, Width: cols})
	product := func(w kernel.Matrix, x, out device.Ptr) kernel.MatMul {
		return kernel.MatMul{W: w, X: x, Out: out, Tokens: n.tokens, Decode: n.decode}
	}
	for i, rows := range []int{300, 64, 37, 8, 70} {
		out, low := r.Output(n.tokens*rows), r.Output(n.tokens*rank)
		ops = append(ops, new(product(r.Matrix(quant.Q4_K, rows, cols), x, out)), new(product(r.Matrix(quant.Q8_0, rank, cols), x, low)))
		for range 1 + i/4 {
			ops = append(ops, &kernel.AddProduct{MatMul: product(r.Matrix(quant.F32, rows, rank), low, out)})
		}
	}
	return ops
}
