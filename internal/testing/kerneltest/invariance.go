package kerneltest

import (
	"fmt"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/kernel"
)

// A cut says how tokens are divided between lists.
type cut struct {
	sizes []int // in turn, and round again
	slack int   // as in a cutter
}

var (
	decodedCuts = []cut{{[]int{1}, 0}, {[]int{2, 4, 1, 5, 16}, 700}, {[]int{1 << 20}, 1 << 20}}
	promptCuts  = []cut{{[]int{1, 1, 2, 50, 12, 1, 7}, 0}, {[]int{64, 3}, 700}}
)

// run runs ops, which are all on the same tokens, a part at a time.
func (c cut) run(r *Rig, tokens int, ops []kernel.Op) {
	cutter := newCutter(r, tokens)
	cutter.slack = c.slack
	for i, first := 0, 0; first < tokens; i++ {
		n := min(c.sizes[i%len(c.sizes)], tokens-first)
		r.Run(generate(len(ops), func(j int) kernel.Op { return cutter.part(ops[j], first, n) })...)
		first += n
	}
}

// invariant requires the same bits of a list however its tokens are cut.
func (s suite) invariant(rank rank, name string, n load, list func(r *Rig) []kernel.Op) {
	cuts := promptCuts
	if n.decode {
		cuts = decodedCuts
	}
	s.run(rank, name, func(s suite) {
		whole := s.results(0, func(r *Rig) { r.Run(list(r)...) })
		for _, c := range cuts {
			parts := s.results(0, func(r *Rig) { c.run(r, n.tokens, list(r)) })
			s.compare(fmt.Sprintf("in parts of %v rows, with bounds %d too large", c.sizes, c.slack), identical, parts, whole)
		}
	})
}

// invariance checks that a row's bits depend neither on its companions nor on where its prompt was cut.
func invariance(s suite) {
	for _, n := range []load{{19, true}, {140, false}} {
		invariantProducts(s, n)
		invariantRows(s, n)
		for i, d := range decoders {
			n := load{n.tokens / 2, n.decode}
			s.invariant(i == 1, fmt.Sprint("Layer/", mode(n.decode), "/", d.name), n, func(r *Rig) []kernel.Op { return d.list(r, n).ops })
		}
	}
	invariantAttention(s)
	invariantRecurrences(s)
}

func invariantProducts(s suite, n load) {
	for _, t := range quant.Types() {
		if !swept(t) {
			continue
		}
		for _, exact := range []bool{false, true} {
			c := productCase{t: t, tokens: n.tokens, rows: 37, cols: widths(t)[0], bias: true, exact: exact, decode: n.decode}
			s.invariant(t == quant.Q4_K, fmt.Sprint("MatMul/", c), n, func(r *Rig) []kernel.Op { return []kernel.Op{c.op(r)} })
		}
		c := productCase{t: t, tokens: n.tokens, rows: 9, cols: 2816, decode: n.decode}
		s.invariant(thorough, fmt.Sprint("MatMul/", c), n, func(r *Rig) []kernel.Op { return []kernel.Op{c.op(r)} })
	}
	for _, t := range quant.ApartTypes() {
		c := productCase{t: t, tokens: n.tokens, rows: height(t), cols: widths(t)[0], bias: true, decode: n.decode}
		s.invariant(thorough, fmt.Sprint("MatMul/", c), n, func(r *Rig) []kernel.Op { return []kernel.Op{c.op(r)} })
	}
	for _, t := range []quant.Type{quant.Q8_0, quant.BF16, quant.F32} {
		c := headsCase{t, n.tokens, 3, 37, 192}
		s.invariant(t == quant.Q8_0, fmt.Sprint("HeadMatMul/", c), n, func(r *Rig) []kernel.Op { return []kernel.Op{c.op(r)} })
	}
	for i, e := range append([]ExpertShape{alike(quant.Q8_0), alike(quant.BF16), mixedApart}, mixed...) {
		c := expertsCase{ExpertShape: e, tokens: n.tokens, experts: 4, topK: 2, decode: n.decode}
		s.invariant(i == 0, fmt.Sprint("Experts/", c), n, func(r *Rig) []kernel.Op { return []kernel.Op{c.op(r)} })
	}
}

// invariantRows checks what the layers lack: awkward widths, and every way to route.
func invariantRows(s suite, n load) {
	for _, width := range []int{67, 2881} {
		s.invariant(thorough, fmt.Sprint("Rows/", mode(n.decode), "/", width), n, func(r *Rig) []kernel.Op {
			all := n.tokens * width
			out := func() device.Ptr { return r.output(n.tokens, width, exactly) }
			mix := &kernel.Combine{Results: r.Normal(3*all, 1), Weights: r.Normal(3*n.tokens, 1), Out: out(), Tokens: n.tokens, TopK: 3, Width: width}
			ops := []kernel.Op{mix, &kernel.RMSNorm{X: mix.Out, Weight: r.Normal(width, 1), Out: out(), Rows: n.tokens, Width: width, Eps: 1e-5}}
			for _, a := range activations {
				ops = append(ops, &kernel.Activate{Activation: a.Activation, Gate: mix.Out, Up: mix.Results, Out: out(), N: all})
			}
			return ops
		})
	}
	for _, g := range routings[:len(routings)-1] {
		s.invariant(thorough, fmt.Sprint("Route/", mode(n.decode), "/", routingName(g)), n, func(r *Rig) []kernel.Op {
			logits := productCase{t: quant.F32, tokens: n.tokens, rows: g.Experts, cols: 64, exact: true, decode: n.decode}.op(r)
			return []kernel.Op{logits, &kernel.Route{
				Routing: g, Logits: logits.Out, SelectionBias: r.Normal(g.Experts, 0.01), Tokens: n.tokens,
				IDs: r.output(n.tokens, g.TopK, exactly), Weights: r.output(n.tokens, g.TopK, exactly),
			}}
		})
	}
}

func invariantAttention(s suite) {
	pasts, prompts := Decoding(0, 1500, 63, 64, 319, 320, 700, 17), []Sequence{{Past: 400, Rows: 30}, {Past: 5, Rows: 1}, {Rows: 140}}
	for _, h := range []head{{40, 0}, {128, 0}, {256, 0}, {264, 0}, {40, 136}} {
		for _, c := range []attentionCase{
			{sequences: pasts, heads: 6, kvHeads: 2, decode: true},
			{sequences: pasts, heads: 1, kvHeads: 1, window: 500, sinks: true, decode: true},
			{sequences: prompts, heads: 6, kvHeads: 2},
			{sequences: prompts, heads: 1, kvHeads: 1, window: 37, sinks: true},
		} {
			c = c.sized(h)
			s.invariant(h.dim == 40, fmt.Sprint("Attention/", c), load{rowCount(c.sequences), c.decode}, func(r *Rig) []kernel.Op { return []kernel.Op{c.op(r)} })
		}
	}
}

// invariantRecurrences takes its first two sequences on from a state.
func invariantRecurrences(s suite) {
	starts := []Sequence{{Rows: 5}, {Rows: 2}}
	for _, decode := range []bool{true, false} {
		sequences := []Sequence{{Past: 5, Rows: 20}, {Past: 2, Rows: 1}, {Rows: 70}}
		if decode {
			sequences = Decoding(5, 2, 0, 0, 0, 0, 0)
		}
		n := load{rowCount(sequences), decode}
		for _, taps := range []int{4, kernel.MaxConv} {
			s.invariant(taps == 4, fmt.Sprint("CausalConv/", mode(decode), "/", taps), n, func(r *Rig) []kernel.Op {
				start := r.CausalConv(kernel.CausalConv{Channels: 131, Taps: taps}, starts...)
				r.Run(start)
				return []kernel.Op{r.CausalConv(*start, sequences...)}
			})
		}
		for _, dim := range []int{24, 128, 136} {
			s.invariant(dim == 24, fmt.Sprint("DeltaRule/", mode(decode), "/", dim), n, func(r *Rig) []kernel.Op {
				start := r.DeltaRule(kernel.DeltaRule{KeyHeads: 2, ValueHeads: 4, KeyDim: dim, ValueDim: min(dim+16, 128)}, starts...)
				r.Run(start)
				return []kernel.Op{r.DeltaRule(*start, sequences...)}
			})
		}
	}
}
