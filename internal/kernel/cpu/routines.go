package cpu

import (
	"math"
	"unsafe"

	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/kernel/arithmetic"
)

// Routines are the inner loops, for one instruction set. The bits of each value that they compute
// depend on that value's operands alone, and not on where in a call it lies.
type routines interface {
	// decode is quant.DecodeWith.
	decode(t quant.Type, dst []float32, src, scales []byte)
	// dots sets out[i][j] to the dot product of x's row i and w's row j.
	dots(out, x, w grid)
	// dotsInPlace is dots for as many of w's first rows as it can take without their being decoded,
	// and returns that number.
	dotsInPlace(out, x grid, w matrix) int
	// dot returns the dot product of a and b.
	dot(a, b []float32) float32
	// mix sets out's row i to keep times itself plus the sum of a[i][j] times b's row j, in order.
	// If keep is zero, out is not read.
	mix(out grid, keep float32, a factors, b grid)
	// recur takes a state through one step.
	recur(state grid, s deltaStep)
	// scaleBy multiplies x by factor.
	scaleBy(x []float32, factor float32)
	// times sets out = a·factor·b. In this and the next two, out may be any of the inputs.
	times(out, a, b []float32, factor float32)
	// addProduct adds a·b to out.
	addProduct(out, a, b []float32)
	// gate sets out = a·σ(factor·x), as package arithmetic defines it.
	gate(out, a, x []float32, factor float32)
	// largest returns the largest value of x. It may or may not overlook a NaN.
	largest(x []float32) float32
	// exps replaces each value v of x by exp(v−shift), and returns their sum.
	exps(x []float32, shift float32) float32
	// rounder returns the routines for 8-bit activations, or nil if none are to be rounded.
	rounder() rounder
}

// plain is the routines in Go. Each is the twin that its assembly is tested against.
type plain struct{}

func (plain) String() string { return "Go" }

func (plain) decode(t quant.Type, dst []float32, src, scales []byte) {
	quant.DecodeWith(t, dst, src, scales)
}

func (p plain) dots(out, x, w grid) {
	for j := range w.rows {
		for i := range x.rows {
			out.row(i)[j] = p.dot(x.row(i), w.row(j))
		}
	}
}

func (plain) dotsInPlace(_, _ grid, _ matrix) int { return 0 }

func (plain) dot(a, b []float32) float32 {
	var s0, s1, s2, s3 float32
	for ; len(a) >= 4 && len(b) >= 4; a, b = a[4:], b[4:] {
		s0 += a[0] * b[0]
		s1 += a[1] * b[1]
		s2 += a[2] * b[2]
		s3 += a[3] * b[3]
	}
	for i, v := range a {
		s0 += v * b[i]
	}
	return (s0 + s1) + (s2 + s3)
}

func (p plain) mix(out grid, keep float32, a factors, b grid) {
	for i := range out.rows {
		sums := out.row(i)
		if keep == 0 {
			clear(sums)
		} else if keep != 1 {
			p.scaleBy(sums, keep)
		}
		for j := range b.rows {
			factor := a.data[i*a.down+j*a.across]
			for k, v := range b.row(j)[:len(sums)] {
				sums[k] += factor * v
			}
		}
	}
}

func (p plain) recur(state grid, s deltaStep) {
	p.mix(state, s.keep, single(s.key).transposed(), single(s.delta))
	p.mix(single(s.out), 0, single(s.query).factors(), state)
	p.mix(single(s.recalled), 0, single(s.next).factors(), state)
}

func (plain) scaleBy(x []float32, factor float32) {
	for i := range x {
		x[i] *= factor
	}
}

func (plain) times(out, a, b []float32, factor float32) {
	for i := range out {
		out[i] = a[i] * factor * b[i]
	}
}

func (plain) addProduct(out, a, b []float32) {
	for i := range out {
		out[i] += a[i] * b[i]
	}
}

func (plain) gate(out, a, x []float32, factor float32) {
	for i := range out {
		out[i] = arithmetic.TimesSigmoid(a[i], factor*x[i])
	}
}

func (plain) largest(x []float32) float32 {
	most := x[0]
	for _, v := range x {
		most = max(most, v)
	}
	return most
}

func (plain) exps(x []float32, shift float32) float32 {
	var sum float32
	for i, v := range x {
		x[i] = exp(v - shift)
		sum += x[i]
	}
	return sum
}

func (p plain) rounder() rounder { return p }

func (plain) round(dst batch, token, col int, x []float32) {
	for i := 0; i < len(x); i += groupValues {
		*dst.group(token, (col+i)/groupValues) = arithmetic.Round(x[i:])
	}
}

func (plain) multiply(out grid, x batch, w matrix, p *panel) {
	multiplyGroups(out, x, w, p, func(x batch, token, g int, _ *arithmetic.Rounded) *arithmetic.Rounded { return x.group(token, g) })
}

// multiplyGroups is a rounder's multiply for any type. Input returns a token's group g, in room if need be.
func multiplyGroups(out grid, x batch, w matrix, p *panel, input func(x batch, token, g int, room *arithmetic.Rounded) *arithmetic.Rounded) {
	var room [batchTokens]arithmetic.Sum
	sums := room[:x.tokens]
	for j := range w.rows {
		clear(sums)
		row, scales := w.row(j), w.scalesFrom(j, 0)
		for g := range w.cols / groupValues {
			p.weights.UnpackWith(w.kind, row, scales, g)
			for t := range sums {
				sums[t].Add(w.kind, g, &p.weights, input(x, t, g, &p.input))
			}
		}
		for t := range sums {
			out.row(t)[j] = sums[t].Total()
		}
	}
}

// group returns where plain Go keeps a token's group g. It uses a span only as room for eight.
func (b batch) group(token, g int) *arithmetic.Rounded {
	return &(*[8]arithmetic.Rounded)(unsafe.Pointer(&b.spans[g/8*b.tokens+token]))[g%8]
}

const _ = unsafe.Sizeof(span{}) - unsafe.Sizeof([8]arithmetic.Rounded{}) // they fit

// unrounded is plain, but for computing every product as if it were Exact.
type unrounded struct{ plain }

func (unrounded) rounder() rounder { return nil }

func exp(x float32) float32 { return float32(math.Exp(float64(x))) }

func sigmoid(x float32) float32 { return float32(1 / (1 + math.Exp(-float64(x)))) }

func inverseRoot(x float32) float32 { return float32(1 / math.Sqrt(float64(x))) }

func clamp(x, limit float32) float32 { return min(max(x, -limit), limit) }
