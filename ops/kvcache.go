package ops

import (
	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/ops/internal/kv"
)

// A KVCache is what one sequence remembers between runs: its length, the keys and values of each
// attention, and the state of each [DeltaNet], [CausalConv] and [Pool]. It serves one model, on any graphs of it.
//
// A run of a [Machine] that succeeds advances it by the run's tokens. One that fails leaves it as it was.
//
// Keys and values lie in pages of 64 tokens. An attention with a window holds only the pages that it can
// still see, and one more.
type KVCache struct {
	rt    *Runtime
	cache *kv.Cache
}

// NewKVCache returns an empty cache. It takes memory as it grows, until it is closed.
func (rt *Runtime) NewKVCache() *KVCache { return &KVCache{rt, new(kv.Cache)} }

// KVBytes returns the device memory that one [Attention] takes for a sequence of that many tokens,
// with keys of the given width: float16 on a GPU, and float32 on the CPU. For a [LatentAttention],
// give half the width of its latent vector and its key together.
func (rt *Runtime) KVBytes(tokens, width int) int {
	return kv.Pages(tokens) * 2 * kernel.PageTokens * width * kernel.CacheBytes(rt.Info().Kind)
}

// Len returns the number of tokens in the cache.
func (c *KVCache) Len() int { return c.cache.Len() }

// Snapshot keeps the present length within reach of [KVCache.Rewind], in place of the last snapshot's.
// It costs nothing unless there is such state or a window.
func (c *KVCache) Snapshot() error { return c.cache.Snapshot() }

// Rewind forgets all but the first n tokens, and returns how many it kept. Recurrent state cannot be
// unwound, and a window is sure to go back only 64 tokens from the furthest that it has read. Beyond that
// it keeps fewer than n: as many as at the snapshot, or none. The caller then reads the others again.
func (c *KVCache) Rewind(n int) (kept int, err error) { return c.cache.Rewind(n) }

// Fork returns a second cache with the same tokens. The two share that memory, and go their own ways.
func (c *KVCache) Fork() (*KVCache, error) {
	fork, err := c.cache.Fork()
	if err != nil {
		return nil, err
	}
	return &KVCache{c.rt, fork}, nil
}

// Close releases the cache's memory.
func (c *KVCache) Close() error { return c.cache.Close() }

func (c *KVCache) runtime() *Runtime {
	if c == nil {
		return nil
	}
	return c.rt
}
