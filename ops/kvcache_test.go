package ops_test

import (
	"testing"

	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/ops"
)

// newDecoder returns attention over its input, and then a delta net if recurrent is set.
func newDecoder(rt *ops.Runtime, cache ops.Sequences, width int, recurrent bool, opts ...gorgonia.VMOpt) stack {
	g := gorgonia.NewGraph()
	feed := must(ops.NewFeed(g, tensor.Float32, 1, width))
	x := must(ops.Upload(feed.Node(), rt))
	vector := func(n int) *ops.Weight { return must(rt.NewVector(floats(random(uint64(n), n)))) }
	q := must(ops.Rope(x, cache, ops.RopeConfig{HeadDim: 16, Frequencies: vector(8)}))
	x = must(ops.Attention(q, q, x, cache, ops.AttentionConfig{HeadDim: 16, Window: 8}))
	if recurrent {
		m, _ := randomMatrix(0, 2, width)
		logits := must(ops.Linear(x, must(rt.NewWeight(m, nil))))
		x = must(ops.DeltaNet(x, logits, logits, cache, ops.DeltaNetConfig{
			KeyHeads: 1, ValueHeads: 2, KeyDim: width / 4, ValueDim: width / 4,
			Conv: vector(4 * width), Rate: must(rt.NewVector([]float32{-0.1, -1})), DecayBias: vector(2),
		}))
	}
	y := must(ops.Download(x))
	return stack{feed, y, must(ops.NewMachine(g, opts...))}
}

func TestRewindingRepeatsTheSameBits(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		rt := newRuntime(t, dev)
		for _, recurrent := range []bool{false, true} {
			cache := rt.NewKVCache()
			s := newDecoder(rt, cache, hidden, recurrent)
			prompt, rest := random(1, 250, hidden), random(2, 10, hidden) // together they start a new page
			first := s.run(t, prompt)
			check(t, cache.Snapshot())
			second := s.run(t, rest)

			if kept := must(cache.Rewind(255)); kept != cache.Len() || recurrent != (kept == 250) || kept < 250 {
				t.Errorf("recurrent=%v: rewinding to 255 kept %d", recurrent, kept)
			}
			must(cache.Rewind(250))
			wantBits(t, "from the snapshot", s.run(t, rest), second)
			if kept := must(cache.Rewind(100)); kept != 0 { // the window has long passed it
				t.Errorf("recurrent=%v: rewinding to 100 kept %d", recurrent, kept)
			}
			must(cache.Rewind(0))
			wantBits(t, "from the start", s.run(t, prompt), first)

			_, err := ops.Attention(must(ops.Upload(s.feed.Node(), rt)), nil, nil, cache, ops.AttentionConfig{})
			wantError(t, err, "must be a matrix on the device")
			check(t, cache.Close())
		}
	})
}

func TestAWindowHoldsItsOwnMemoryAndAForkSharesIt(t *testing.T) {
	rt := guarded(t)
	cache, batch := rt.NewKVCache(), rt.NewBatch()
	s := newDecoder(rt, batch, hidden, false)
	live, page := func() int { return rt.Stats().Heap.LiveBytes }, rt.KVBytes(1, hidden)
	read := func(c *ops.KVCache, seed uint64) []float32 {
		batch.Set(ops.Span{Cache: c, Rows: 100})
		return s.run(t, random(seed, 100, hidden))
	}
	read(cache, 0)
	start := live()
	for seed := range uint64(30) {
		read(cache, seed)
	}
	if grown := live() - start; grown > page {
		t.Errorf("3,000 tokens took %d more pages under a window of 8", grown/page)
	}
	start = live()
	fork := must(cache.Fork())
	if live() != start {
		t.Errorf("a fork took %d bytes", live()-start)
	}
	want := read(cache, 1)
	read(must(fork.Fork()), 2)
	wantBits(t, "in the fork", read(fork, 1), want)
	if n := cache.Len() - 64; must(cache.Rewind(n)) != n {
		t.Error("the window lost tokens in a rewind of 64")
	}
}

func TestACacheServesOneModel(t *testing.T) {
	rt := guarded(t)
	cache := rt.NewKVCache()
	a, b := newDecoder(rt, cache, hidden, false), newDecoder(rt, cache, hidden, false)
	a.run(t, random(1, 3, hidden))
	b.feed.Set(random(1, 1, hidden))
	wantError(t, b.machine.RunAll(), "holds 3 tokens", "a cache serves one model")
	if cache.Len() != 3 {
		t.Errorf("a failed run left %d tokens", cache.Len())
	}
	check(t, cache.Close())
	wantError(t, a.machine.Run(t.Context()), "closed")
}

func TestACacheServesGraphsThatTakeTheirInputsDifferently(t *testing.T) {
	rt := guarded(t)
	matrix, _ := randomMatrix(0, 8, hidden)
	table := must(rt.NewWeight(matrix, nil))
	attend := func(x *gorgonia.Node, cache *ops.KVCache) []float32 {
		return runMachine(t, must(ops.Download(must(ops.Attention(x, x, x, cache, ops.AttentionConfig{HeadDim: 16})))))
	}
	bound := func(ids ...int) *gorgonia.Node {
		return must(ops.Upload(must(ops.Embed(input(gorgonia.NewGraph(), "ids", dense(ids, len(ids))), table)), rt))
	}
	cache, feed := rt.NewKVCache(), must(ops.NewFeed(gorgonia.NewGraph(), tensor.Int, 1))
	attend(bound(1, 2, 3), cache)
	feed.Set(dense([]int{4}, 1))
	got := attend(must(ops.Embed(must(ops.Upload(feed.Node(), rt)), table)), cache)
	wantBits(t, "on the second graph", got, attend(bound(1, 2, 3, 4), rt.NewKVCache())[3*hidden:])
}

func TestCleanupAfterALongPromptReturnsMemoryAndChangesNothing(t *testing.T) {
	const width = 512
	devicetest.Each(t, func(t *testing.T, dev device.Device) {
		run := func(opts ...ops.Option) (out []float32, moved int, stats ops.Stats) {
			rt := newRuntime(t, dev, opts...)
			chat, batch := newDecoder(rt, rt.NewKVCache(), width, false), newDecoder(rt, rt.NewKVCache(), width, false)
			for i := range 6 {
				chat.run(t, random(uint64(i), 100, width))
			}
			batch.run(t, random(7, 100, width))
			batch.run(t, random(8, 5000, width))
			moved, stats = must(rt.Cleanup()), rt.Stats()
			return append(chat.run(t, random(9, 1, width)), batch.run(t, random(9, 1, width))...), moved, stats
		}
		want, _, fixed := run(ops.NoRelocation())
		got, moved, stats := run()
		wantBits(t, "after relocation", got, want)
		if shape := stats.Heap.Shape; moved == 0 || shape.OutdatedPages != shape.OutdatedGuarded || stats.DeviceBytes >= fixed.DeviceBytes {
			t.Errorf("cleanup moved %d bytes and left %+v, against %+v without relocation", moved, stats.Heap, fixed.Heap)
		}
	})
}

func TestACacheRefusesAGraphWithOtherSettings(t *testing.T) {
	rt := guarded(t)
	cache := rt.NewKVCache()
	run := func(factor float32, headDim int) error {
		x := must(ops.Scale(must(ops.Upload(input(gorgonia.NewGraph(), "x", random(1, 2, hidden)), rt)), factor))
		y := must(ops.Attention(x, x, x, cache, ops.AttentionConfig{HeadDim: headDim}))
		return must(ops.NewMachine(y.Graph())).RunAll()
	}
	check(t, run(1, 16))
	check(t, run(1, 16))
	wantError(t, run(2, 16), "a cache serves one model")
	wantError(t, run(1, 8), "a cache serves one model")
}
