package cuda

import (
	"testing"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
)

func TestTheScratchOfABackwardPassGrowsWithItsTokensAlone(t *testing.T) {
	b := New(described{info: device.Info{Processors: 132, Capability: 90, MaxShared: 227 << 10}})
	attention := func(exact bool) func(kernel.Batch, int) kernel.Op {
		return func(batch kernel.Batch, tokens int) kernel.Op {
			return &kernel.AttentionBack{Attention: kernel.Attention{Batch: batch, Tokens: tokens, Heads: 32, KVHeads: 4, HeadDim: 128}, Exact: exact}
		}
	}
	rule := func(batch kernel.Batch, tokens int) kernel.Op {
		return &kernel.DeltaRuleBack{DeltaRule: kernel.DeltaRule{Batch: batch, KeyHeads: 16, ValueHeads: 32, KeyDim: 128, ValueDim: 128}, Tokens: tokens}
	}
	for _, c := range []struct {
		op       func(kernel.Batch, int) kernel.Op
		perToken int
	}{{attention(false), 35 << 10}, {attention(true), 17 << 10}, {rule, 98 << 10}} {
		for _, tokens := range []int{4096, 1 << 17} {
			for _, batch := range []kernel.Batch{{Count: 1, Rows: tokens}, {Count: tokens/2 + 1, Rows: tokens / 2}} {
				op := c.op(batch, tokens)
				if n := b.Scratch([]kernel.Op{op}); n == 0 || n > tokens*c.perToken {
					t.Errorf("%T of %d tokens in %d spans takes %d bytes a token, want at most %d", op, tokens, batch.Count, n/tokens, c.perToken)
				}
			}
		}
	}
}
