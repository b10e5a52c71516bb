package ops_test

import (
	"fmt"
	"math"
	"slices"
	"testing"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/ops"
)

func TestABatchIsItsCachesOneByOneWithATapeOrWithout(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		for _, opts := range [][]gorgonia.VMOpt{nil, {gorgonia.WithWatchlist()}} {
			rt := newRuntime(t, dev)
			batch, a, b := rt.NewBatch(), rt.NewKVCache(), rt.NewKVCache()
			together := newDecoder(rt, batch, hidden, true, opts...)
			alone := []stack{newDecoder(rt, rt.NewKVCache(), hidden, true), newDecoder(rt, rt.NewKVCache(), hidden, true)}
			for seed, rows := range [][2]int{{70, 3}, {1, 1}, {1, 200}, {1, 1}, {60, 1}, {1, 1}} {
				x, y := random(uint64(seed), rows[0], hidden), random(uint64(100+seed), rows[1], hidden)
				batch.Set(ops.Span{Cache: a, Rows: rows[0]}, ops.Span{Cache: b, Rows: rows[1]})
				wantBits(t, "in a batch", together.run(t, must(x.Vstack(y))), slices.Concat(alone[0].run(t, x), alone[1].run(t, y)))
			}
		}
	})
}

func TestABadBatchIsNamedAndAdvancesNoCache(t *testing.T) {
	rt := guarded(t)
	batch, good, closed := rt.NewBatch(), rt.NewKVCache(), rt.NewKVCache()
	check(t, closed.Close())
	s := newDecoder(rt, batch, hidden, true)
	s.feed.Set(random(1, 2, hidden))
	for want, bad := range map[string]ops.Span{
		"span 1: the KV cache is nil":            {Rows: 1},
		"another runtime's":                      {Cache: guarded(t).NewKVCache(), Rows: 1},
		"span 1: there are 0 rows":               {Cache: rt.NewKVCache()},
		"span 1: output 7":                       {Cache: rt.NewKVCache(), Rows: 1, Output: 7},
		"span 1: the KV cache is closed":         {Cache: closed, Rows: 1},
		"span 1: the KV cache is in use":         {Cache: good, Rows: 1},
		"2 rows, but the run's sequences have 3": {Cache: rt.NewKVCache(), Rows: 2},
	} {
		batch.Set(ops.Span{Cache: good, Rows: 1}, bad)
		if wantError(t, s.machine.Run(t.Context()), want); good.Len() > 0 {
			t.Fatalf("%s: the other cache has advanced", want)
		}
	}
	batch.Set(ops.Span{Cache: good, Rows: 1})
	s.feed.Set(tensor.New(tensor.Of(tensor.Float32), tensor.WithShape(0, hidden)))
	wantError(t, s.machine.Run(t.Context()), "0 rows, but the run's sequences have 1")
	batch.Set()
	check(t, s.machine.Run(t.Context()))
}

// A prompt's rows show themselves here by prefetching the next layer. On a GPU they round differently too.
func TestAPromptBesideAnotherBatchOfItsSizeIsStillAPrompt(t *testing.T) {
	const rows = 64
	for _, promptFirst := range []bool{false, true} {
		rt, g := guarded(t, ops.ExpertShare(0.5)), gorgonia.NewGraph()
		layers := loadLayers(rt, 4)
		branch := func(decode bool) {
			batch, spans := rt.NewBatch(), []ops.Span{{Cache: rt.NewKVCache(), Rows: rows}}
			x := must(ops.Upload(input(g, fmt.Sprint(decode), random(1, rows, hidden)), rt))
			if decode {
				spans = slices.Repeat([]ops.Span{{Cache: rt.NewKVCache(), Rows: 1}}, rows)
			} else {
				x = must(ops.MoE(x, layers[0]))
			}
			must(ops.Download(must(ops.Outputs(x, batch))))
			batch.Set(spans...)
		}
		branch(!promptFirst)
		branch(promptFirst)
		machine := must(ops.NewMachine(g))
		check(t, machine.Run(t.Context()))
		check(t, machine.Close())
		if rt.Stats().Cache.Prefetched == 0 {
			t.Errorf("promptFirst=%v: the prompt's rows were taken to be decoded", promptFirst)
		}
	}
}

func TestTopKFindsTheBestOfTheRowsThatSpansAskFor(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		rt, g := newRuntime(t, dev), gorgonia.NewGraph()
		batch, feed := rt.NewBatch(), must(ops.NewFeed(g, tensor.Float32, 1, 3))
		best := must(ops.NewTopK(must(ops.Outputs(must(ops.Upload(feed.Node(), rt)), batch))))
		machine := must(ops.NewMachine(g))
		defer machine.Close()
		inf := float32(math.Inf(1))
		feed.Set(tensor.New(tensor.WithShape(5, 3), tensor.WithBacking([]float32{9, 9, 9, 1, 2, 2, 9, 9, 9, -inf, 0, inf, 3, 2, 1})))
		batch.Set(ops.Span{Cache: rt.NewKVCache(), Rows: 2}, ops.Span{Cache: rt.NewKVCache(), Rows: 1, Output: ops.NoRow},
			ops.Span{Cache: rt.NewKVCache(), Rows: 2, Output: ops.EveryRow})
		for _, k := range []int{1, 2, 1000} {
			best.Set(k)
			check(t, machine.Run(t.Context()))
			for row, want := range [][]int32{{1, 2, 0}, {2, 1, 0}, {0, 1, 2}} {
				if !slices.EqualFunc(best.Row(row), want[:min(k, 3)], func(c ops.Candidate, i int32) bool { return c.Index == i }) {
					t.Errorf("the best %d of row %d are %v", k, row, best.Row(row))
				}
			}
		}
		best.Set(-1)
		wantError(t, machine.Run(t.Context()), "cannot find -1 values")
	})
}
