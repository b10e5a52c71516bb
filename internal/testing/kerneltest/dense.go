package kerneltest

import (
	"fmt"
	"math"
	"slices"

	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/kernel"
)

// everyType is those that products take.
var everyType = slices.Concat(quant.Types(), quant.ApartTypes())

// height returns an awkward number of rows for a type. One that keeps its scales apart gets more than a tile.
func height(t quant.Type) int {
	if quant.Apart(t) {
		return 128 + 37
	}
	return 37
}

// widths returns row lengths for a type, from one block to a real model's, most of them awkward.
func widths(t quant.Type) []int {
	switch quant.BlockValues(t) {
	case 1:
		return []int{67, 1, 3, 100, 640, 2880}
	case 32:
		return []int{96, 32, 640, 2880}
	case 64:
		return []int{192, 64, 2880}
	case 128:
		return []int{384, 128, 2944}
	default:
		return []int{768, 256, 2816}
	}
}

// swept reports whether a type is taken through every size of batch. The others differ from one that
// is only in how they are unpacked, or are held to their joined type's bits at every size.
func swept(t quant.Type) bool {
	return !quant.Apart(t) && !slices.Contains([]quant.Type{
		quant.IQ1_S, quant.IQ1_M, quant.IQ2_XXS, quant.IQ2_S, quant.IQ3_XXS, quant.IQ3_S,
		quant.Q1_0, quant.Q2_0, quant.TQ1_0, quant.TQ2_0, quant.NVFP4, quant.NVFP4_SCALED, quant.F8_E4M3,
	}, t)
}

// productTolerance returns how far a product with weights of these types may be rounded.
func productTolerance(exact bool, types ...quant.Type) tolerance {
	worst := summed
	for _, t := range types {
		tol := eightBit
		switch {
		case exact || t == quant.F32:
			tol = summed
		case t == quant.F16:
			tol = halved
		case t == quant.BF16:
			tol = brained
		}
		worst.rms = max(worst.rms, tol.rms)
	}
	return worst
}

// unitInput returns the size of the inputs that random weights turn into outputs of about one.
func unitInput(cols int) float32 { return float32(1 / (quant.RandomSize * math.Sqrt(float64(cols)))) }

func embed(s suite) {
	for _, t := range quant.Types() {
		for i, cols := range widths(t) {
			s.check(i == 0, fmt.Sprint(t, "/", cols), func(r *Rig) {
				ids := append(r.picks(5*i, 37), 36, 0)
				r.Run(&kernel.Embed{Table: r.Matrix(t, 37, cols), IDs: r.Ints(ids), Out: r.output(len(ids), cols, single), Tokens: len(ids)})
			})
		}
	}
}

type productCase struct {
	t                   quant.Type
	tokens, rows, cols  int
	bias, exact, decode bool
	large               bool // the activations are past the range of float16
}

func (c productCase) String() string {
	return fmt.Sprint(mode(c.decode), "/", c.t, "/", shape(c.tokens, c.rows, c.cols), flag(c.bias, "bias"), flag(c.exact, "exact"), flag(c.large, "large"))
}

func (c productCase) op(r *Rig) *kernel.MatMul {
	x := r.normals(c.tokens*c.cols, unitInput(c.cols))
	if c.large {
		magnify(x, c.cols)
	}
	return &kernel.MatMul{
		W: r.Matrix(c.t, c.rows, c.cols), Bias: r.optional(c.bias, c.rows, 1), X: r.Floats(x),
		Out:    r.output(c.tokens, c.rows, productTolerance(c.exact, c.t).above(1)),
		Tokens: c.tokens, Exact: c.exact, Decode: c.decode,
	}
}

func (c productCase) check(s suite, rank rank) {
	s.check(rank, c.String(), func(r *Rig) { r.Run(c.op(r)) })
}

// magnify makes every third row huge and the row after it zero, so that neither one scale for all
// rows nor a division by a row's largest value will do.
func magnify(x []float32, cols int) {
	for i := range x {
		x[i] *= [3]float32{1e6, 0, 1}[i/cols%3]
	}
}

func matMul(s suite) {
	for _, t := range everyType {
		if !swept(t) {
			matMulOf(s, t, true, []int{1, 7})
			matMulOf(s, t, false, []int{1, 33})
			continue
		}
		matMulOf(s, t, true, []int{1, 7, 2, 3, 4, 5, 8, 9, 16, 33})
		matMulOf(s, t, false, []int{1, 33, 2, 9, 130, 200})
		productCase{t: t, tokens: 1, rows: 1030, cols: 256, decode: true}.check(s, thorough)
		productCase{t: t, tokens: 6, rows: 1030, cols: 256, decode: true}.check(s, thorough)
		productCase{t: t, tokens: 150, rows: 260, cols: 256}.check(s, thorough)
	}
	productCase{t: quant.Q4_K, tokens: 1, rows: 4096, cols: 2048, decode: true}.check(s, thorough)
	productCase{t: quant.Q8_0, tokens: 5, rows: 20_001, cols: 64, decode: true, bias: true}.check(s, thorough)
	// A GPU's shared memory holds four of these rows, or one, or none.
	for _, cols := range []int{7936, 28672, 65536} {
		productCase{t: quant.Q6_K, tokens: 5, rows: 9, cols: cols, decode: true}.check(s, thorough)
		productCase{t: quant.F16, tokens: 2, rows: 9, cols: cols, decode: true}.check(s, thorough)
	}
}

// matMulOf checks one type with the given numbers of tokens, of which the first two are essential.
func matMulOf(s suite, t quant.Type, decode bool, counts []int) {
	cols := widths(t)
	for i, tokens := range counts {
		c := productCase{t: t, tokens: tokens, rows: height(t), cols: cols[0], bias: i%2 == 0, decode: decode}
		c.check(s, i < 2)
		if c.exact = true; i < 2 || i == len(counts)-1 {
			c.check(s, i < 2)
		}
	}
	for j, tokens := range counts[:2] {
		for i, c := range cols[1:] {
			productCase{t: t, tokens: tokens, rows: [3]int{130, 1, 64}[(i+j)%3], cols: c, bias: j == 1, decode: decode}.check(s, thorough)
			if i%2 == j {
				productCase{t: t, tokens: tokens, rows: 5, cols: c, exact: true, decode: decode}.check(s, thorough)
			}
		}
		productCase{t: t, tokens: tokens, rows: 37, cols: cols[0], large: true, decode: decode}.check(s, thorough)
	}
}

// rowShapes are the sizes for operations that work row by row. The first three are essential.
var rowShapes = [][2]int{{37, 128}, {2, 2880}, {7, 67}, {1, 1}, {1, 3}, {33, 16}, {200, 256}, {3, 257}, {1, 2048}, {2, 20000}, {70000, 8}}

func eachRowShape(s suite, play func(r *Rig, rows, width int)) {
	for i, c := range rowShapes {
		s.check(i < 3, shape(c[0], c[1]), func(r *Rig) { play(r, c[0], c[1]) })
	}
}

func rmsNorm(s suite) {
	eachRowShape(s, func(r *Rig, rows, width int) {
		x := r.normals(rows*width, 0.003) // small enough for Eps to matter
		magnify(x[width:], width)
		r.Run(&kernel.RMSNorm{X: r.Floats(x), Weight: r.Normal(width, 1), Out: r.output(rows, width, single), Rows: rows, Width: width, Eps: 1e-5})
	})
}

// lengths are the sizes for operations that work element by element. The first is essential.
var lengths = []int{1031, 1, 300_001}

func binary(s suite) {
	for kind, name := range []string{kernel.Add: "Add", kernel.Sub: "Sub", kernel.Mul: "Mul"} {
		for i, n := range lengths {
			s.check(i == 0, fmt.Sprint(name, "/", n), func(r *Rig) {
				a, b, both := r.Normal(n, 1), r.Normal(n, 1), r.update(r.normals(n, 1), n, exactly)
				kind := kernel.Arithmetic(kind)
				r.Run(&kernel.Binary{Kind: kind, A: a, B: b, Out: r.Output(n), N: n},
					&kernel.Binary{Kind: kind, A: both, B: b, Out: both, N: n},
					&kernel.Binary{Kind: kind, A: a, B: both, Out: both, N: n})
			})
		}
	}
}

func scale(s suite) {
	for i, n := range lengths {
		s.check(i == 0, shape(n), func(r *Rig) {
			r.Run(&kernel.Scale{X: r.Normal(n, 3), Out: r.Output(n), N: n, Factor: -0.7},
				&kernel.Scale{X: r.Normal(n, 3), Out: r.Output(n), N: n, Factor: 1.5, Limit: 2},
				&kernel.Scale{X: r.Normal(n, 3), Out: r.output(1, n, single), N: n, Factor: 1.5, Limit: 2, Soft: true})
		})
	}
	s.check(thorough, "NaN", func(r *Rig) {
		r.Run(&kernel.Scale{X: r.Floats([]float32{nan, inf, -inf}), Out: r.output(1, 3, single.withGaps()), N: 3, Factor: 1, Limit: 2})
	})
}

var nan, inf = float32(math.NaN()), float32(math.Inf(1))

var activations = []struct {
	name string
	kernel.Activation
}{
	{"SiLU", kernel.Activation{Function: kernel.SiLU}},
	{"GELU", kernel.Activation{Function: kernel.GELU}},
	{"GELUTanh", kernel.Activation{Function: kernel.GELUTanh}},
	{"ReLU", kernel.Activation{Function: kernel.ReLU}},
	{"ClampedSwiGLU", kernel.Activation{Function: kernel.ClampedSwiGLU, Alpha: 1.702, Limit: 1.5}},
	{"Sigmoid", kernel.Activation{Function: kernel.Sigmoid}},
	{"ClampedSiLU", kernel.Activation{Function: kernel.ClampedSiLU, Limit: 0.75}},
}

// eachActivation plays every activation with and without up values, on gates that include some
// whose exponentials overflow.
func eachActivation(s suite, play func(r *Rig, a kernel.Activation, gate []float32, gated bool)) {
	for _, a := range activations {
		for i, n := range lengths {
			s.check(i == 0, fmt.Sprint(a.name, "/", n), func(r *Rig) {
				gate := r.normals(n, 2)
				copy(gate[1:], []float32{0, 100, -100, 1e6, -1e6})
				play(r, a.Activation, gate, true)
				play(r, a.Activation, gate, false)
			})
		}
	}
}

func activate(s suite) {
	eachActivation(s, func(r *Rig, a kernel.Activation, gate []float32, gated bool) {
		n := len(gate)
		r.Run(&kernel.Activate{Activation: a, Gate: r.Floats(gate), Up: r.optional(gated, n, 2), Out: r.output(n, 1, single.above(1)), N: n})
	})
}
