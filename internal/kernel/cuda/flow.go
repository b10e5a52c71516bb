package cuda

import (
	"slices"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/kernel"
)

// Fusion moves operations, so it has to know which of them depend on each other. That is decided
// from the memory they touch, whatever order the list has them in.

type state uint8

const (
	waiting state = iota
	delayed       // passed over, for a later operation to take along
	taken         // its launches have been appended
)

// An extent is the addresses in [start, end).
type extent struct{ start, end device.Ptr }

func floats(p device.Ptr, n int) extent {
	if p == 0 {
		return extent{}
	}
	return extent{p, p.Add(4 * n)}
}

func (s extent) overlaps(t extent) bool { return s.start < t.end && t.start < s.end }

// An access is what fusion knows of an operation: the memory that it touches.
type access struct {
	state   state
	barrier bool // its memory is not described, so nothing moves past it
	reads   [4]extent
	writes  [2]extent // the first is the main result
}

func (s *access) describe(op kernel.Op) {
	switch o := op.(type) {
	case *kernel.MatMul:
		weights := extent{o.W.Data, o.W.Data.Add(o.W.Rows * quant.Size(o.W.Type, o.W.Cols))}
		scales := extent{o.W.Scales, o.W.Scales.Add(quant.ScalesSize(o.W.Type, o.W.Rows, o.W.Cols))}
		s.reads = [4]extent{floats(o.X, o.Tokens*o.W.Cols), weights, scales, floats(o.Bias, o.W.Rows)}
		s.writes[0] = floats(o.Out, o.Tokens*o.W.Rows)
	case *kernel.AddProduct:
		s.describe(&o.MatMul)
	case *kernel.RMSNorm:
		s.reads = [4]extent{floats(o.X, o.Rows*o.Width), floats(o.Weight, o.Width)}
		s.writes[0] = floats(o.Out, o.Rows*o.Width)
	case *kernel.Binary:
		s.reads = [4]extent{floats(o.A, o.N), floats(o.B, o.N)}
		s.writes[0] = floats(o.Out, o.N)
	case *kernel.Scale:
		s.reads[0], s.writes[0] = floats(o.X, o.N), floats(o.Out, o.N)
	case *kernel.Activate:
		s.reads = [4]extent{floats(o.Gate, o.N), floats(o.Up, o.N)}
		s.writes[0] = floats(o.Out, o.N)
	case *kernel.Rope:
		n := o.Tokens * o.Heads * o.HeadDim
		s.reads = [4]extent{floats(o.X, n), floats(o.Frequencies, o.Dims/2), floats(o.Positions, o.Tokens)}
		s.writes[0] = floats(o.Out, n)
	case *kernel.Route:
		experts, pairs := o.Routing.Experts, o.Tokens*o.Routing.TopK
		s.reads = [4]extent{floats(o.Logits, o.Tokens*experts), floats(o.SelectionBias, experts), floats(o.ExpertScales, experts)}
		s.writes = [2]extent{floats(o.Weights, pairs), floats(o.IDs, pairs)}
	case *kernel.Combine:
		n, pairs := o.Tokens*o.Width, o.Tokens*o.TopK
		s.reads = [4]extent{
			floats(o.Results, pairs*o.Width), floats(o.Weights, pairs),
			floats(o.Shared, n), floats(o.SharedGate, o.Tokens),
		}
		s.writes[0] = floats(o.Out, n)
	default:
		s.barrier = true
	}
}

// clobbers reports whether s writes memory that t touches.
func (s *access) clobbers(t *access) bool {
	return t.touches(s.writes[0]) || s.writes[1].start != 0 && t.touches(s.writes[1])
}

func (s *access) touches(w extent) bool {
	return w.overlaps(s.reads[0]) || w.overlaps(s.reads[1]) || w.overlaps(s.reads[2]) || w.overlaps(s.reads[3]) ||
		w.overlaps(s.writes[0]) || w.overlaps(s.writes[1])
}

// ordered reports whether operations i and j have to keep their order.
func (l *lowering) ordered(i, j int) bool {
	s, t := &l.accesses[i], &l.accesses[j]
	return s.barrier || t.barrier || s.clobbers(t) || t.clobbers(s)
}

// canAdvance reports whether operation j can be launched now, along with the operations with.
func (l *lowering) canAdvance(j int, with ...int) bool {
	for i := range j {
		if l.accesses[i].state != taken && !slices.Contains(with, i) && l.ordered(i, j) {
			return false
		}
	}
	return l.accesses[j].state == waiting
}

// canDelay reports whether operation i can wait for operation j, along with the operations with.
func (l *lowering) canDelay(i, j int, with ...int) bool {
	for k := i + 1; k < j; k++ {
		if l.accesses[k].state != taken && !slices.Contains(with, k) && l.ordered(i, k) {
			return false
		}
	}
	return true
}

// take records that the launches of these operations have been appended.
func (l *lowering) take(ops ...int) {
	for _, i := range ops {
		l.accesses[i].state = taken
	}
}

// lookahead bounds the search for an operation to fuse, so that long lists lower in linear time.
const lookahead = 24

// next returns the first waiting operation after i that is a T and that match accepts, with its
// index, or nil and -1.
func next[T kernel.Op](l *lowering, i int, match func(T) bool) (T, int) {
	for j := i + 1; j < min(len(l.ops), i+1+lookahead); j++ {
		if op, ok := l.ops[j].(T); ok && l.accesses[j].state == waiting && match(op) {
			return op, j
		}
	}
	var none T
	return none, -1
}

// delayedSource returns the delayed operation before j that is a T and whose result is at p, with
// its index, or nil and -1.
func delayedSource[T kernel.Op](l *lowering, j int, p device.Ptr) (T, int) {
	for i := j - 1; i >= 0; i-- {
		if op, ok := l.ops[i].(T); ok && l.accesses[i].state == delayed && l.accesses[i].writes[0].start == p {
			return op, i
		}
	}
	var none T
	return none, -1
}
