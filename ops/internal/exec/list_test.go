package exec

import (
	"cmp"
	"log/slog"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/device/devicetest"
	"github.com/sluice/sluice/device/host"
	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/moe/checkpoint"
	"github.com/sluice/sluice/streams"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// A rig is a Core with a small model's layers.
type rig struct {
	*Core
	layers []*Layer
}

func newRig(t *testing.T, dev device.Device, cfg Config) rig {
	ckpt := must(checkpoint.Open(reference.Path(t, "models", "qwen2_moe", "model.gguf")))
	pool := must(streams.WithSize(dev, 3))
	cfg.Streams, cfg.Logger = pool, slog.New(slog.DiscardHandler)
	g := rig{Core: New(cfg)}
	t.Cleanup(func() {
		if err := cmp.Or(g.Close(), pool.Close(), ckpt.Close()); err != nil {
			t.Error(err)
		}
	})
	err := g.Do(t.Context(), func(r *Run) {
		for i := range ckpt.Layers() {
			g.layers = append(g.layers, r.NewLayer(must(ckpt.Layer(i))))
		}
	})
	if err != nil {
		t.Fatal(err)
	}
	return g
}

// A strand is a value that layers are applied to.
type strand struct {
	*Buffer
	tokens int
}

// weave takes strands of a few lengths through layers in a random order, frees each value as soon as
// its last reader is listed, and returns what the strands come to.
func (g rig) weave(t *testing.T, seed uint64) (results []float32) {
	random, hidden := rand.New(rand.NewPCG(seed, 0)), g.layers[0].Hidden
	err := g.Do(t.Context(), func(r *Run) {
		strands := []strand{{tokens: 1}, {tokens: 1}, {tokens: 1}, {tokens: 3}, {tokens: bulkTokens}}[:3+seed%3]
		for i, s := range strands {
			values := make([]float32, s.tokens*hidden)
			for j := range values {
				values[j] = float32(random.NormFloat64())
			}
			strands[i].Buffer = r.Alloc(4 * len(values))
			r.Upload(r.Ptr(strands[i].Buffer), Bytes(values))
		}
		for range 4 * stepsAhead {
			s := &strands[random.IntN(len(strands))]
			s.Buffer = pass(r, g.layers[random.IntN(len(g.layers))], *s, random)
		}
		for _, s := range strands {
			values := make([]float32, s.tokens*hidden)
			r.Download(Bytes(values), r.Ptr(s.Buffer))
			results = append(results, values...)
			s.Release()
		}
	})
	if err != nil {
		t.Error(err)
	}
	return results
}

// pass returns the mean of x and a layer's output for it, in two operations. Some passes bring their own routing.
func pass(r *Run, l *Layer, x strand, random *rand.Rand) *Buffer {
	n := x.tokens * l.Hidden
	var c Choice
	if random.IntN(4) == 0 {
		c.Weights = r.floats(x.tokens * l.Routing.TopK)
		r.Push(&kernel.Scale{X: r.Ptr(x.Buffer), Out: c.Weights, N: x.tokens * l.Routing.TopK, Factor: 1, Limit: 0.5})
		for range x.tokens * l.Routing.TopK {
			c.IDs = append(c.IDs, int32(random.IntN(l.Routing.Experts)))
		}
	}
	y := r.Alloc(4 * n)
	r.MoE(l, r.Ptr(x.Buffer), r.Ptr(y), x.tokens, c)
	r.Settle()

	sum, out := r.floats(n), r.Alloc(4*n)
	r.Push(&kernel.Binary{Kind: kernel.Add, A: r.Ptr(x.Buffer), B: r.Ptr(y), Out: sum, N: n})
	r.Push(&kernel.Scale{X: sum, Out: r.Ptr(out), N: n, Factor: 0.5, Limit: 3}) // or it would overflow
	x.Release()
	y.Release()
	r.Settle()
	return out
}

// Only on a GPU does the host poll for a router's answer, and launch steps as they become ready. Here
// the CPU is treated as one, so that this is tested without.
func TestStepsThatAreListedAheadAndPolledForGiveTheSameResults(t *testing.T) {
	const seeds = 6
	var want [seeds][]float32
	alone := newRig(t, devicetest.Watch(t, host.New()), Config{})
	for seed := range want {
		want[seed] = alone.weave(t, uint64(seed))
	}
	for name, cfg := range map[string]Config{
		"resident": {},
		"ring":     {Experts: Budget{Set: true}, Host: Budget{Set: true}},
		"sharing":  {Experts: Budget{Set: true, Share: 0.25}, ShareMisses: true},
	} {
		t.Run(name, func(t *testing.T) {
			g := newRig(t, devicetest.Watch(t, devicetest.Delay(devicetest.Discrete(host.New()), 1)), cfg)
			g.info.Kind = device.CUDA
			var runs sync.WaitGroup
			for seed := range want {
				runs.Go(func() {
					if got := g.weave(t, uint64(seed)); !slices.Equal(got, want[seed]) {
						t.Errorf("seed %d: the results differ by %.3g", seed, reference.Error(got, want[seed]))
					}
				})
			}
			runs.Wait()
			s := g.Stats()
			if s.Workspace.LentBytes != 0 || s.Heap.LiveBytes != s.Heap.DedicatedBytes || cfg.ShareMisses != (s.Cache.Diverted > 0) {
				t.Errorf("%+v", s)
			}
		})
	}
}
