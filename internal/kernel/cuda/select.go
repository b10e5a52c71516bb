package cuda

import (
	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
)

// selectParams is Select in select.cu.
type selectParams struct {
	spans, q, k, weights, scores, chosen device.Ptr
	offset                               int64
	heads, dim, groupSize, best          int32
	firstRow, mostGroups                 int32
}

func (l *lowering) selectGroups(op *kernel.Select) {
	const scoreWarps, choosers, mostScores = 8, 1024, 8 << 20
	m, groups := l.modules.named("select"), max(op.Batch.Length/op.GroupSize, 1)
	room := min(max(mostScores/groups, 1), maxGridRows) // in rows
	slab := min(room, op.Batch.Rows)
	most := min(room/slab, op.Batch.Count)
	p := selectParams{
		q: op.Q, k: op.K, weights: op.Weights, scores: l.scratch(4 * most * slab * groups), chosen: op.Groups, offset: int64(op.Offset),
		heads: int32(op.Heads), dim: int32(op.Dim), groupSize: int32(op.GroupSize), best: int32(op.Best), mostGroups: int32(groups),
	}
	for b := range pieces(op.Batch, most) {
		p.spans = b.Spans
		launch(l, m, "append_groups", shape{grid: [3]int{b.Rows, b.Count}, threads: op.Dim}, &p)
		for first := 0; first < b.Rows; first += slab {
			rows := min(slab, b.Rows-first)
			if p.firstRow = int32(first); groups > op.Best {
				blocks := min(ceilDiv(groups, scoreWarps), ceilDiv(8*l.info.Processors, rows*b.Count))
				launch(l, m, "score_groups", shape{grid: [3]int{blocks, rows, b.Count}, threads: 32 * scoreWarps, shared: 4 * op.Heads * op.Dim}, &p)
			}
			launch(l, m, "choose_groups", shape{grid: [3]int{1, rows, b.Count}, threads: choosers}, &p)
		}
	}
}
