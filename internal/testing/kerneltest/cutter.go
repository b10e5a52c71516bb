package kerneltest

import (
	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
)

// A cutter cuts operations on the same tokens into parts that handle some of them each. The parts
// work on the same arrays, and have the effect of the whole if they run in order.
type cutter struct {
	r      *Rig
	tokens int
	slack  int                       // how far the bounds of a batch exceed its spans
	states map[device.Ptr]device.Ptr // where each span's state has got to, by its After
}

func newCutter(r *Rig, tokens int) *cutter {
	return &cutter{r: r, tokens: tokens, states: map[device.Ptr]device.Ptr{}}
}

// part returns the part of whole that handles n tokens from the given one on.
func (c *cutter) part(whole kernel.Op, first, n int) kernel.Op {
	skip := func(width int, arrays ...*device.Ptr) {
		for _, p := range arrays {
			if *p != 0 {
				*p = p.Add(4 * first * width)
			}
		}
	}
	switch op := whole.(type) {
	case *kernel.MatMul:
		op = new(*op)
		skip(op.W.Cols, &op.X)
		skip(op.W.Rows, &op.Out)
		op.Tokens = n
		return op
	case *kernel.HeadMatMul:
		op = new(*op)
		skip(op.Heads*op.W.Cols, &op.X)
		skip(op.W.Rows, &op.Out)
		op.Tokens = n
		return op
	case *kernel.RMSNorm:
		op = new(*op)
		skip(op.Rows/c.tokens*op.Width, &op.X, &op.Out)
		op.Rows = op.Rows / c.tokens * n
		return op
	case *kernel.Binary:
		op = new(*op)
		skip(op.N/c.tokens, &op.A, &op.B, &op.Out)
		op.N = op.N / c.tokens * n
		return op
	case *kernel.Activate:
		op = new(*op)
		skip(op.N/c.tokens, &op.Gate, &op.Up, &op.Out)
		op.N = op.N / c.tokens * n
		return op
	case *kernel.Route:
		op = new(*op)
		skip(op.Routing.Experts, &op.Logits)
		skip(op.Routing.TopK, &op.IDs, &op.Weights)
		op.Tokens = n
		return op
	case *kernel.Experts:
		op = new(*op)
		skip(op.FFN.Up.Cols, &op.X)
		skip(op.TopK*op.FFN.Down.Rows, &op.Out)
		op.Groups, op.Pairs = c.groups(op, first*op.TopK, n*op.TopK)
		op.Tokens = n
		return op
	case *kernel.CachedExperts:
		op = new(*op)
		skip(op.TopK, &op.IDs)
		skip(op.FFN.Up.Cols, &op.X)
		skip(op.TopK*op.FFN.Down.Rows, &op.Out)
		op.Tokens = n
		return op
	case *kernel.Combine:
		op = new(*op)
		skip(op.TopK*op.Width, &op.Results)
		skip(op.TopK, &op.Weights)
		skip(op.Width, &op.Shared, &op.Out)
		skip(1, &op.SharedGate)
		op.Tokens = n
		return op
	case *kernel.Rope:
		op = new(*op)
		skip(op.Heads*op.HeadDim, &op.X, &op.Out)
		skip(1, &op.Positions)
		op.Tokens = n
		return op
	case *kernel.Attention:
		op = new(*op)
		skip(op.Heads*op.HeadDim, &op.Q)
		skip(op.KVHeads*op.HeadDim, &op.K)
		skip(op.KVHeads*op.ValueDim(), &op.V)
		skip(op.Heads*op.ValueDim(), &op.QV, &op.Out)
		skip(op.Selection.Best, &op.Selection.Groups)
		op.Batch, op.Tokens = c.batch(op.Batch, first, n, 0), n
		return op
	case *kernel.CausalConv:
		op = new(*op)
		skip(op.Channels, &op.X, &op.Out)
		op.Batch = c.batch(op.Batch, first, n, op.Offset+4*op.Past()*op.Channels)
		return op
	case *kernel.DeltaRule:
		op = new(*op)
		skip(qkvWidth(op), &op.QKV)
		skip(op.ValueHeads, &op.Decay, &op.Beta)
		skip(op.ValueHeads*op.ValueDim, &op.Out)
		op.Batch = c.batch(op.Batch, first, n, op.Offset+4*op.ValueHeads*op.KeyDim*op.ValueDim)
		return op
	}
	c.r.tb.Fatalf("a %T cannot be cut", whole)
	return nil
}

// groups returns op's groups with only n of the pairs, numbered from the given one on.
func (c *cutter) groups(op *kernel.Experts, first, n int) ([]kernel.Group, device.Ptr) {
	if op.Pairs == 0 {
		return []kernel.Group{{Slot: op.Groups[0].Slot, Count: n}}, 0
	}
	all := download[int32](c.r, op.Pairs, op.Tokens*op.TopK)
	var groups []kernel.Group
	var pairs []int32
	for _, g := range op.Groups {
		start := len(pairs)
		for _, p := range all[g.First:][:g.Count] {
			if p -= int32(first); 0 <= p && int(p) < n {
				pairs = append(pairs, p)
			}
		}
		if len(pairs) > start {
			groups = append(groups, kernel.Group{Slot: g.Slot, First: start, Count: len(pairs) - start})
		}
	}
	return groups, c.r.Ints(pairs)
}

// batch returns the parts of b's spans that lie in n rows from the given one on.
func (c *cutter) batch(b kernel.Batch, first, n, stateBytes int) kernel.Batch {
	var spans []kernel.Span
	for _, whole := range c.r.spans(b) {
		lo, hi := max(whole.First, int32(first)), min(whole.First+whole.Rows, int32(first+n))
		if lo >= hi {
			continue
		}
		s := whole
		s.First, s.Rows, s.Past = lo-int32(first), hi-lo, whole.Past+lo-whole.First
		if lo > whole.First {
			s.Before = c.states[whole.After]
		}
		if hi < whole.First+whole.Rows && stateBytes > 0 {
			s.After = c.r.alloc(stateBytes, 0).ptr
			c.states[whole.After] = s.After
		}
		spans = append(spans, s)
	}
	b = c.r.batch(spans)
	b.Rows, b.Length = min(b.Rows+c.slack, n), b.Length+c.slack
	return b
}
