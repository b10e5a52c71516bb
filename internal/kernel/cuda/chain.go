package cuda

import (
	"slices"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
)

// A chain is operations that feed each other, in this order, and of which any may be missing:
//
//	Combine → Add → RMSNorm → several MatMuls → Route
//
// When decoding it is one launch, or two if [routerKernel] cannot make its input. For a prompt, it is one
// for the first three and then tiled products.
type chain struct {
	input       input
	end         device.Ptr // the result so far
	rows, width int        // its shape; after a lone Add, one row of unknown division
	shaped      bool

	members [4 + maxMatrices]int // indices of operations
	n       int
}

func (c *chain) join(i int) {
	c.members[c.n] = i
	c.n++
}

// leadsTo reports whether the chain ends in the array at x of that shape.
func (c *chain) leadsTo(x device.Ptr, rows, width int) bool {
	return x == c.end && rows*width == c.rows*c.width && (!c.shaped || width == c.width)
}

func (c *chain) endIn(x device.Ptr, rows, width int) {
	c.end, c.rows, c.width, c.shaped = x, rows, width, true
	c.input.width = int32(width)
}

// admit makes operation j a member if it can run in the chain's launch. Every block of that launch
// reads the chain's inputs, at any time, so j must not write them.
func (l *lowering) admit(c *chain, j int) bool {
	if j < 0 || !l.canAdvance(j, c.members[:c.n]...) || l.accesses[j].inPlace() {
		return false
	}
	for _, i := range c.members[:c.n] {
		if l.accesses[j].clobbers(&l.accesses[i]) || l.accesses[j].sideReads(&l.accesses[i], c.end) {
			return false
		}
	}
	c.join(j)
	return true
}

func (s *access) inPlace() bool { return slices.ContainsFunc(s.reads[:], s.writes[0].overlaps) }

// sideReads reports whether s reads t's result other than once and from `main` on. Only that one
// value passes from one member to the next without going through memory.
func (s *access) sideReads(t *access, main device.Ptr) bool {
	for _, r := range s.reads {
		if r.overlaps(t.writes[0]) {
			if r.start != main {
				return true
			}
			main = 0
		}
	}
	return false
}

// lowerChain lowers the longest chain that starts at operation i.
func (l *lowering) lowerChain(i int) {
	var c chain
	c.join(i)
	switch op := l.ops[i].(type) {
	case *kernel.Combine:
		c.combine(op)
		l.findAdd(&c)
		l.findNorm(&c)
	case *kernel.Binary:
		if op.Kind != kernel.Add || l.accesses[i].inPlace() {
			l.binary(op)
			return
		}
		c.input = input{x: op.A, addend: op.B, sum: op.Out, stages: added}
		c.end, c.rows, c.width = op.Out, 1, op.N
		l.findNorm(&c)
	case *kernel.RMSNorm:
		if op.Width <= narrowRow {
			l.narrowNorm(op)
			return
		}
		c.input.x = op.X
		c.norm(op)
	case *kernel.MatMul:
		c.input.x = op.X
		l.products(&c, op)
		return
	}

	op, j := next(l, i, func(m *kernel.MatMul) bool { return c.leadsTo(m.X, m.Tokens, m.W.Cols) })
	switch {
	case op != nil && l.takesChain(op) && l.admit(&c, j):
		l.products(&c, op)
	case c.shaped:
		l.chainRows(c.input, c.rows)
		l.take(c.members[:c.n]...)
	default:
		l.binary(l.ops[i].(*kernel.Binary))
	}
}

func (c *chain) combine(op *kernel.Combine) {
	c.input = input{
		x: op.Results, weights: op.Weights, shared: op.Shared, sharedGate: op.SharedGate,
		combined: op.Out, topK: int32(op.TopK), stages: combined,
	}
	c.endIn(op.Out, op.Tokens, op.Width)
}

func (c *chain) norm(op *kernel.RMSNorm) {
	c.input.norm, c.input.normed, c.input.eps = op.Weight, op.Out, op.Eps
	c.input.stages |= normed
	c.endIn(op.Out, op.Rows, op.Width)
}

func (l *lowering) findAdd(c *chain) {
	op, j := next(l, c.members[0], func(b *kernel.Binary) bool {
		return b.Kind == kernel.Add && (b.A == c.end || b.B == c.end) && b.N == c.rows*c.width
	})
	if !l.admit(c, j) {
		return
	}
	c.input.addend, c.input.sum = op.A, op.Out
	c.input.stages |= added
	if op.A == c.end {
		c.input.addend = op.B
	}
	c.end = op.Out
}

func (l *lowering) findNorm(c *chain) {
	op, j := next(l, c.members[0], func(n *kernel.RMSNorm) bool {
		return n.Width > narrowRow && c.leadsTo(n.X, n.Rows, n.Width)
	})
	if l.admit(c, j) {
		c.norm(op)
	}
}

// vectorised reports whether op is computed as vector products.
func (b *backend) vectorised(op *kernel.MatMul) bool {
	return op.Decode && b.fitsVector(vectorEngine(op.W.Type, op.Exact), op.W.Cols, 1)
}

// takesChain reports whether every block of op should compute its input for itself. One that has several
// tokens would do so for each in turn, which takes longer than a launch that does them side by side.
func (b *backend) takesChain(op *kernel.MatMul) bool {
	return b.vectorised(op) && b.jobSize(op.Tokens, b.engineOf(op), op.W.Cols) == 1
}

func (b *backend) engineOf(op *kernel.MatMul) engine {
	if b.vectorised(op) {
		return vectorEngine(op.W.Type, op.Exact)
	}
	return tileEngine(op.W.Type, op.Exact)
}

// products launches a chain whose last member is first, with the MatMuls that can go beside it.
func (l *lowering) products(c *chain, first *kernel.MatMul) {
	c.endIn(first.X, first.Tokens, first.W.Cols)
	e, at := l.engineOf(first), c.members[c.n-1]
	p := vectorParams{input: c.input, work: denseWork(first.Tokens)}
	p.add(denseMatrix(first.W, first.Bias, first.Out))
	for j := at; j >= 0 && len(p.used()) < maxMatrices; {
		var op *kernel.MatMul
		op, j = next(l, j, func(m *kernel.MatMul) bool { return c.leadsTo(m.X, m.Tokens, m.W.Cols) && l.engineOf(m) == e })
		if l.admit(c, j) {
			p.add(denseMatrix(op.W, op.Bias, op.Out))
		}
	}
	switch e {
	case tilesHalves, tilesFloats:
		l.tiles(e, l.operand(e, first.X, first.Tokens, first.W.Cols), p.used(), sameRows, batch{tokens: first.Tokens})
	case vectorFloats:
		l.findRoute(c, &p, at)
		fallthrough
	default:
		p.jobSize = int32(l.jobSize(first.Tokens, e, first.W.Cols))
		l.vector(e, &p, ceilDiv(first.Tokens, int(p.jobSize)))
	}
	l.take(c.members[:c.n]...)
}

// findRoute adds a Route whose logits are one of p's results, if [routerKernel] can compute p's input.
func (l *lowering) findRoute(c *chain, p *vectorParams, after int) {
	if p.input.noteAlignment(); p.input.aligned == 0 || p.input.stages&combined != 0 {
		return
	}
	op, j := next(l, after, func(r *kernel.Route) bool {
		return r.Tokens == c.rows && r.Tokens <= counters && slices.ContainsFunc(p.used(), func(m matrix) bool {
			return m.out == r.Logits && int(m.rows) == r.Routing.Experts
		})
	})
	if op == nil {
		return
	}
	c.end = op.Logits
	if l.admit(c, j) {
		p.router = routerOf(op)
	}
}
