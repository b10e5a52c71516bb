package cuda_test

import (
	"slices"
	"testing"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/internal/kernel/cuda"
)

// paperGPU can be lowered for, and nothing else.
type paperGPU struct{ device.Device }

func (paperGPU) Info() device.Info {
	return device.Info{Kind: device.CUDA, Capability: 90, Processors: 132, MaxShared: 227 << 10}
}

// attentionBlock is the five operations between a layer's projections, on made-up addresses.
type attentionBlock struct {
	qNorm, kNorm kernel.RMSNorm
	qRope, kRope kernel.Rope
	attention    kernel.Attention
}

// newAttentionBlock returns a block for tokens that are being decoded, or for one prompt.
func newAttentionBlock(tokens int, decode bool) *attentionBlock {
	const heads, kvHeads, dim = 8, 2, 128
	var last device.Ptr
	array := func() device.Ptr { last += 1 << 20; return last }
	chain := func(heads int) (kernel.RMSNorm, kernel.Rope) {
		norm := kernel.RMSNorm{X: array(), Weight: array(), Out: array(), Rows: tokens * heads, Width: dim}
		return norm, kernel.Rope{X: norm.Out, Positions: array(), Frequencies: array(), Out: array(), Tokens: tokens, Heads: heads, HeadDim: dim, Dims: dim}
	}
	b := new(attentionBlock)
	b.qNorm, b.qRope = chain(heads)
	b.kNorm, b.kRope = chain(kvHeads)
	b.attention = kernel.Attention{
		Q: b.qRope.Out, K: b.kRope.Out, V: array(), Out: array(), Decode: decode,
		Batch:  kernel.Batch{Spans: array(), Count: 1, Rows: tokens, Length: tokens},
		Tokens: tokens, Heads: heads, KVHeads: kvHeads, HeadDim: dim,
	}
	if decode {
		b.attention.Batch.Count, b.attention.Batch.Rows = tokens, 1
	}
	return b
}

func wantLaunches(t *testing.T, want []string, ops ...kernel.Op) {
	t.Helper()
	launches, err := cuda.New(paperGPU{}).Lower(nil, ops, kernel.Workspace{})
	if err != nil {
		t.Fatal(err)
	}
	var got []string
	for _, k := range launches {
		got = append(got, k.Name)
	}
	if !slices.Equal(got, want) {
		t.Errorf("the launches are %v, want %v", got, want)
	}
}

func TestDecodedNormsRopesAndAttentionAreOneLaunchInAnyOrder(t *testing.T) {
	for _, tokens := range []int{1, 16} {
		b, one := newAttentionBlock(tokens, true), []string{"attend_token"}
		wantLaunches(t, one, &b.qNorm, &b.qRope, &b.kNorm, &b.kRope, &b.attention)
		wantLaunches(t, one, &b.kNorm, &b.qNorm, &b.qRope, &b.kRope, &b.attention)
		wantLaunches(t, one, &b.qNorm, &b.kNorm, &b.qRope, &b.kRope, &b.attention)
		wantLaunches(t, one, &b.kRope, &b.qRope, &b.attention)
	}
}

func TestRopesRunAloneIfSomeOfTheirRowsHaveNoSpan(t *testing.T) {
	b := newAttentionBlock(3, true)
	b.attention.Batch.Count = 2
	wantLaunches(t, []string{"rope_128", "rope_128", "attend_token"}, &b.qNorm, &b.qRope, &b.kNorm, &b.kRope, &b.attention)
}

func TestAPromptsNormsJoinTheirRopes(t *testing.T) {
	b := newAttentionBlock(30, false)
	wantLaunches(t, []string{"rope_128", "rope_128", "append_cache", "attend_prompt"}, &b.qNorm, &b.kNorm, &b.qRope, &b.kRope, &b.attention)
}

func TestARopeRunsAloneIfAttentionOverwritesItsInput(t *testing.T) {
	b := newAttentionBlock(1, true)
	b.attention.Out = b.qNorm.X
	wantLaunches(t, []string{"rope_128", "attend_token"}, &b.qNorm, &b.qRope, &b.kNorm, &b.kRope, &b.attention)
}

func TestARopeRunsInItsPlaceIfSomethingElseReadsIt(t *testing.T) {
	b := newAttentionBlock(1, true)
	reader := &kernel.Scale{X: b.qRope.Out, Out: 1 << 40, N: 1}
	wantLaunches(t, []string{"rope_128", "scale", "attend_token"}, &b.qNorm, &b.qRope, reader, &b.kNorm, &b.kRope, &b.attention)
}
