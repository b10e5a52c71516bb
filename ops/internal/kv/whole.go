package kv

import (
	"slices"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/ops/internal/exec"
)

// Whole describes sequences of some lengths that one run reads from start to end, and that have no caches.
// They get room for one store, at the zero Place, which like the description lasts until the next Settle.
func Whole(l exec.List, lengths []int, store Store) Inputs {
	in, pages := Inputs{all: kernel.Batch{Count: len(lengths)}}, 0
	for _, n := range lengths {
		in.Rows, in.all.Rows, pages = in.Rows+n, max(in.all.Rows, n), pages+Pages(n)
	}
	in.all.Length = in.all.Rows
	pageBytes, stateBytes := aligned(store.PageBytes), aligned(store.StateBytes)
	room := l.Alloc(pages*pageBytes + len(lengths)*stateBytes)
	defer room.Release()

	free, spanBytes := l.Ptr(room), len(lengths)*exec.SizeOf[kernel.Span]()
	positionsAt := spanBytes + pages*exec.SizeOf[device.Ptr]()
	description := l.Input(positionsAt+4*in.Rows, func(_ *exec.Run, at device.Ptr) []byte {
		spans, tables, positions := make([]kernel.Span, len(lengths)), make([]device.Ptr, 0, pages), make([]int32, 0, in.Rows)
		for i, n := range lengths {
			spans[i] = kernel.Span{First: int32(len(positions)), Rows: int32(n), Pages: at.Add(spanBytes + len(exec.Bytes(tables))), After: free}
			free = free.Add(stateBytes)
			for range Pages(n) {
				tables, free = append(tables, free), free.Add(pageBytes)
			}
			for position := range int32(n) {
				positions = append(positions, position)
			}
		}
		return slices.Concat(exec.Bytes(spans), exec.Bytes(tables), exec.Bytes(positions))
	})
	defer description.Release()
	in.all.Spans = l.Ptr(description)
	in.Positions = in.all.Spans.Add(positionsAt)
	return in
}

// aligned rounds up to the vectors that kernels read.
func aligned(bytes int) int { return (bytes + 15) &^ 15 }
