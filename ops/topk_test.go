package ops_test

import (
	"testing"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/ops"
)

func TestTopKGivesTheRowsOfItsLastRunAndNoOthers(t *testing.T) {
	rt, g := guarded(t), gorgonia.NewGraph()
	batch, feed := rt.NewBatch(), must(ops.NewFeed(g, tensor.Float32, 1, hidden))
	best := must(ops.NewTopK(must(ops.Outputs(must(ops.Upload(feed.Node(), rt)), batch))))
	machine := must(ops.NewMachine(g))
	defer machine.Close()
	feed.Set(random(1, 2, hidden))
	for _, prompt := range []bool{false, true} {
		for _, rows := range []int{2, 1, 0} {
			spans := make([]ops.Span, 2)
			for i := range spans {
				if spans[i] = (ops.Span{Cache: rt.NewKVCache(), Rows: 1, Prompt: prompt}); i >= rows {
					spans[i].Output = ops.NoRow
				}
			}
			batch.Set(spans...)
			best.Set(3)
			check(t, machine.Run(t.Context()))
			best.Set(1) // for the next run
			for i := -1; i <= 2; i++ {
				if got, found := best.Row(i), i >= 0 && i < rows; found && len(got) != 3 || !found && got != nil {
					t.Errorf("prompt=%v: row %d of %d is %v", prompt, i, rows, got)
				}
			}
		}
	}
}
