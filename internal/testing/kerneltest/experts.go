package kerneltest

import (
	"fmt"
	"slices"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/kernel"
)

// An ExpertShape describes the experts of a layer.
type ExpertShape struct {
	Gate, Up, Down quant.Type
	Hidden, Width  int
	Plain, Biased  bool
	Activation     kernel.Activation
}

// String names a case by the shape.
func (e ExpertShape) String() string {
	return fmt.Sprint(e.Gate, "+", e.Up, "+", e.Down, "/", shape(e.Hidden, e.Width), ",", activations[e.Activation.Function].name,
		flag(e.Plain, "plain"), flag(e.Biased, "bias"))
}

// Experts uploads n random experts, and returns their form and their slots.
func (r *Rig) Experts(e ExpertShape, n int) (*kernel.FFN, []device.Ptr) {
	ffn, experts := r.expertBytes(e, n)
	return ffn, generate(n, func(i int) device.Ptr { return r.Bytes(experts[i]) })
}

func (r *Rig) expertBytes(e ExpertShape, n int) (*kernel.FFN, [][]byte) {
	ffn := &kernel.FFN{Gated: !e.Plain, Activation: e.Activation}
	size := 0 // of the expert before
	return ffn, generate(n, func(int) []byte {
		slot := make([]byte, 0, size)
		defer func() { size = len(slot) }()
		place := func(data []byte) int {
			for len(slot)%16 != 0 {
				slot = append(slot, garbage)
			}
			slot = append(slot, data...)
			return len(slot) - len(data)
		}
		project := func(t quant.Type, rows, cols int) kernel.Projection {
			t, blocks, scales := r.weights(t, rows, cols)
			p := kernel.Projection{Type: t, Rows: rows, Cols: cols, Offset: place(blocks), BiasOffset: -1}
			if quant.Apart(t) {
				p.ScalesOffset = place(scales)
			}
			if e.Biased {
				p.BiasOffset = place(cast[byte](r.normals(rows, 0.3)))
			}
			return p
		}
		if ffn.Gated {
			ffn.Gate = project(e.Gate, e.Width, e.Hidden)
		}
		ffn.Up, ffn.Down = project(e.Up, e.Width, e.Hidden), project(e.Down, e.Hidden, e.Width)
		return slot
	})
}

// Groups lets each token choose topK experts, and returns the groups of those that were chosen, with
// their pairs.
func (r *Rig) Groups(slots []device.Ptr, tokens, topK int) ([]kernel.Group, device.Ptr) {
	return r.groupsOf(slots, r.choices(tokens, len(slots), topK))
}

// choices returns topK distinct experts for each token, the first ones far more often than the last.
func (r *Rig) choices(tokens, experts, topK int) []int32 {
	var ids []int32
	for len(ids) < tokens*topK {
		if e := r.rng.Int32N(1 + r.rng.Int32N(int32(experts))); !slices.Contains(ids[len(ids)/topK*topK:], e) {
			ids = append(ids, e)
		}
	}
	return ids
}

func (r *Rig) groupsOf(slots []device.Ptr, ids []int32) ([]kernel.Group, device.Ptr) {
	byExpert := make([][]int32, len(slots))
	for pair, e := range ids {
		byExpert[e] = append(byExpert[e], int32(pair))
	}
	var groups []kernel.Group
	var pairs []int32
	for e, own := range byExpert {
		if len(own) > 0 {
			groups = append(groups, kernel.Group{Slot: slots[e], First: len(pairs), Count: len(own)})
			pairs = append(pairs, own...)
		}
	}
	return groups, r.Ints(pairs)
}

type expertsCase struct {
	ExpertShape
	tokens, experts, topK int // one expert is a shared one, which has no Pairs
	exact, large, decode  bool
}

func (c expertsCase) String() string {
	return fmt.Sprint(mode(c.decode), "/", c.ExpertShape, ",", shape(c.tokens, c.topK), "of", c.experts, flag(c.exact, "exact"), flag(c.large, "large"))
}

func (c expertsCase) op(r *Rig) *kernel.Experts {
	ffn, slots := r.Experts(c.ExpertShape, c.experts)
	x := r.normals(c.tokens*c.Hidden, unitInput(c.Hidden))
	if c.large {
		magnify(x, c.Hidden)
	}
	// Three products round, and the activation sharpens the errors of the first two.
	tol := productTolerance(c.exact, c.Gate, c.Up, c.Down).times(2.5).above(0.5 / float64(unitInput(c.Width)))
	op := &kernel.Experts{
		FFN: ffn, Groups: []kernel.Group{{Slot: slots[0], Count: c.tokens}}, X: r.Floats(x),
		Out: r.output(c.tokens*c.topK, c.Hidden, tol.withGaps()), Tokens: c.tokens, TopK: c.topK, Exact: c.exact, Decode: c.decode,
	}
	if c.experts > 1 {
		op.Groups, op.Pairs = r.Groups(slots, c.tokens, c.topK)
	}
	return op
}

// check leaves one group out, whose rows must stay unwritten.
func (c expertsCase) check(s suite, rank rank) {
	s.check(rank, c.String(), func(r *Rig) {
		op := c.op(r)
		if len(op.Groups) > 2 {
			op.Groups = slices.Delete(op.Groups, 1, 2)
		}
		r.Run(op)
	})
}

// alike returns experts of one type, as narrow and awkward as that allows.
func alike(t quant.Type) ExpertShape {
	block, width := quant.BlockValues(t), 35
	if quant.Apart(t) {
		width = 160 + block - 1 // more than a tile
	}
	return ExpertShape{Gate: t, Up: t, Down: t, Hidden: widths(t)[0], Width: max(width/block, 1) * block}
}

// mixed are experts as real files have them, and one with nothing in common.
var mixed = []ExpertShape{
	{Gate: quant.Q4_K, Up: quant.Q4_K, Down: quant.Q6_K, Hidden: 512, Width: 256},
	{Gate: quant.Q4_K, Up: quant.Q5_K, Down: quant.Q5_0, Hidden: 256, Width: 640},
	{Gate: quant.F16, Up: quant.Q8_0, Down: quant.F32, Hidden: 96, Width: 37, Biased: true},
	{Gate: quant.MXFP4, Up: quant.MXFP4, Down: quant.MXFP4, Hidden: 2880, Width: 96, Biased: true, Activation: activations[kernel.ClampedSwiGLU].Activation},
}

// A load is a number of tokens, and whether they are being decoded.
type load struct {
	tokens int
	decode bool
}

func experts(s suite) {
	for _, n := range []load{{1, true}, {7, true}, {33, true}, {33, false}} {
		c := expertsCase{tokens: n.tokens, decode: n.decode, experts: 3, topK: 2}
		rank := rank(n != load{33, true})
		for _, t := range everyType {
			c.ExpertShape, c.exact = alike(t), false
			c.check(s, rank)
			if c.exact = true; rank == essential {
				c.check(s, n.tokens != 7)
			}
		}
		c.experts, c.exact = 4, false
		for _, a := range activations {
			for _, plain := range []bool{false, true} {
				c.ExpertShape = ExpertShape{Hidden: 67, Width: 37, Plain: plain, Biased: true, Activation: a.Activation}
				c.check(s, rank && a.Function == kernel.GELU)
			}
		}
		c.large = true
		for _, c.ExpertShape = range []ExpertShape{mixed[0], alike(quant.F16), alike(quant.BF16)} {
			c.check(s, thorough)
		}
	}
	for i, e := range mixed {
		for _, n := range []load{{1, true}, {2, true}, {3, true}, {9, true}, {33, true}, {1, false}, {9, false}, {200, false}} {
			expertsCase{ExpertShape: e, tokens: n.tokens, decode: n.decode, experts: 6, topK: 2}.check(s, i == 2 && n.tokens%8 == 1)
		}
		for _, n := range []load{{1, true}, {7, true}, {130, false}} {
			expertsCase{ExpertShape: e, tokens: n.tokens, decode: n.decode, experts: 1, topK: 1}.check(s, thorough)
		}
	}
	for _, n := range []load{{1, true}, {33, true}, {200, false}} {
		expertsCase{ExpertShape: alike(quant.Q8_0), tokens: n.tokens, decode: n.decode, experts: 512, topK: 10}.check(s, thorough)
	}
	for _, decode := range []bool{false, true} {
		expertsCase{ExpertShape: alike(quant.Q4_0), tokens: 2, decode: decode, experts: 100, topK: kernel.MaxTopK}.check(s, thorough)
		expertsCase{ExpertShape: ExpertShape{Hidden: 3, Width: 1}, tokens: 7, decode: decode, experts: 2, topK: 1}.check(s, thorough)
	}
}

// waves requires the same bits however the groups are split and ordered.
func waves(s suite) {
	for i, e := range mixed[:3] {
		for _, n := range []load{{1, true}, {2, true}, {7, true}, {33, true}, {7, false}, {33, false}, {200, false}} {
			c := expertsCase{ExpertShape: e, tokens: n.tokens, decode: n.decode, experts: 12, topK: 4, exact: i == 1 && n.tokens < 200}
			s.run(i == 2 && n.tokens == 7, c.String(), func(s suite) {
				whole := s.results(0, func(r *Rig) { r.Run(c.op(r)) })
				for _, size := range []int{1, 3, 12} {
					split := s.results(0, func(r *Rig) { r.Run(inWaves(r, c.op(r), size)...) })
					s.compare(fmt.Sprint("in waves of ", size), identical, split, whole)
				}
			})
		}
	}
}

func inWaves(r *Rig, op *kernel.Experts, size int) []kernel.Op {
	order := r.rng.Perm(len(op.Groups))
	var ops []kernel.Op
	for groups := range slices.Chunk(generate(len(order), func(i int) kernel.Group { return op.Groups[order[i]] }), size) {
		wave := *op
		wave.Groups = groups
		ops = append(ops, &wave)
	}
	return ops
}

func combine(s suite) {
	for i, c := range []struct {
		tokens, topK, width     int
		weighted, shared, gated bool
	}{
		{7, 3, 67, true, true, true}, {1, 8, 2048, true, false, false}, {2, 0, 640, false, true, false},
		{33, 10, 2880, true, true, false}, {200, 2, 3, false, false, false}, {1, 0, 1, false, true, true},
		{2, kernel.MaxTopK, 32, true, false, false}, {70000, 1, 2, true, false, false},
	} {
		name := shape(c.tokens, c.topK, c.width) + flag(c.weighted, "weighted") + flag(c.shared, "shared") + flag(c.gated, "gated")
		s.check(i < 3, name, func(r *Rig) {
			r.Run(&kernel.Combine{
				Results: r.optional(c.topK > 0, c.tokens*c.topK*c.width, 1), Weights: r.optional(c.weighted, c.tokens*c.topK, 1),
				Shared: r.optional(c.shared, c.tokens*c.width, 1), SharedGate: r.optional(c.gated, c.tokens, 2),
				Out: r.output(c.tokens, c.width, single.above(1)), Tokens: c.tokens, TopK: c.topK, Width: c.width,
			})
		})
	}
}
