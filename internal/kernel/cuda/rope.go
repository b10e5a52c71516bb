package cuda

import (
	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
)

// A head's RMSNorm waits for the Rope that reads it, and when decoding both wait for the
// Attention that reads that. Whichever comes last launches them all.

// rotation is the twin of Rotation in rope.cuh.
type rotation struct {
	x, normWeight, normed, frequencies, positions, rotated device.Ptr
	eps, magnitude                                         float32
	dims, interleaved                                      int32
}

type ropeParams struct {
	rotation         rotation
	rows, heads, dim int32
}

// delayHeadNorm delays RMSNorm i if a Rope can take it along, and reports whether it did.
func (l *lowering) delayHeadNorm(i int, op *kernel.RMSNorm) bool {
	if op.Width > narrowRow {
		return false
	}
	rope, j := next(l, i, func(r *kernel.Rope) bool { return r.X == op.Out })
	if rope == nil || rope.HeadDim != op.Width || rope.Tokens*rope.Heads != op.Rows ||
		l.accesses[j].clobbers(&l.accesses[i]) || !l.canDelay(i, j) {
		return false
	}
	l.accesses[i].state = delayed
	return true
}

func (l *lowering) rope(i int, op *kernel.Rope) {
	if l.attentionCanTake(i, op) {
		l.accesses[i].state = delayed
		return
	}
	name, rows := "rope_128", op.Tokens*op.Heads
	if op.HeadDim > 256 {
		name = "rope_512"
	} else if op.HeadDim > 128 {
		name = "rope_256"
	}
	launch(l, l.modules.named("rope"), name, warpEach(rows),
		&ropeParams{l.takeRotation(i, op), int32(rows), int32(op.Heads), int32(op.HeadDim)})
}

// attentionCanTake reports whether Rope i, and its delayed RMSNorm if it has one, can run within a
// later Attention. The blocks of that launch read and write in no order, so they must share no
// memory with it but the one input. Only attention touches the pages of a KV cache.
func (l *lowering) attentionCanTake(i int, op *kernel.Rope) bool {
	a, j := next(l, i, func(*kernel.Attention) bool { return true })
	if a == nil || !a.Decode || isWide(a) || a.Batch.Count != op.Tokens || a.Tokens != op.Tokens || a.HeadDim != op.HeadDim {
		return false
	}
	queries, keys := a.Tokens*a.Heads*a.HeadDim, a.Tokens*a.KVHeads*a.HeadDim
	var other extent
	switch {
	case a.Q == op.Out && a.Heads == op.Heads:
		other = floats(a.K, keys)
	case a.K == op.Out && a.KVHeads == op.Heads:
		other = floats(a.Q, queries)
	default:
		return false
	}
	inputs := access{reads: [4]extent{other, floats(a.V, keys), floats(a.Sinks, a.Heads)}}
	independent := func(k int) bool {
		s := &l.accesses[k]
		return l.canDelay(k, j, i) && !s.clobbers(&inputs) && !s.touches(floats(a.Out, queries))
	}
	norm, n := delayedSource[*kernel.RMSNorm](l, i, op.X)
	return independent(i) && (norm == nil || independent(n))
}

// takeRotation takes Rope i, and the RMSNorm that waits for it if there is one.
func (l *lowering) takeRotation(i int, op *kernel.Rope) rotation {
	r := rotation{
		x: op.X, frequencies: op.Frequencies, positions: op.Positions, rotated: op.Out, magnitude: op.Magnitude,
		dims: int32(op.Dims), interleaved: flag(op.Interleaved),
	}
	if norm, n := delayedSource[*kernel.RMSNorm](l, i, op.X); norm != nil {
		r.x, r.normWeight, r.normed, r.eps = norm.X, norm.Weight, norm.Out, norm.Eps
		l.take(n)
	}
	l.take(i)
	return r
}

// takeInput returns how Attention j comes by the array at p: as it is, or from what waits for j.
func (l *lowering) takeInput(j int, p device.Ptr) rotation {
	if rope, i := delayedSource[*kernel.Rope](l, j, p); rope != nil {
		return l.takeRotation(i, rope)
	}
	return rotation{x: p}
}
