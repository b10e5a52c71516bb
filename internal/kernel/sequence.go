package kernel

import (
	"cmp"

	"github.com/sluice/sluice/device"
)

// PageTokens is how many positions a page of a KV cache holds.
const PageTokens = 64

// A Span is the rows that one sequence adds in a step. It lies in device memory, so that the same
// launches serve step after step, and no kernel writes it.
type Span struct {
	First, Rows int32 // where they are in the operation's arrays
	Past        int32 // the position of the first
	_           int32
	// Pages is the page table of an [Attention]: the address of each page in turn. Those that lie
	// wholly before the first row's window are never read.
	Pages device.Ptr
	// Before and After are the state of a [CausalConv] or a [DeltaRule], on either side of the rows.
	// Before is optional: zeros.
	Before, After device.Ptr
}

// A Batch is the sequences of one operation, with bounds on what their spans say.
type Batch struct {
	Spans  device.Ptr // (Count) Span
	Count  int
	Rows   int // no span has more
	Length int // no span ends past this position
}

// Rope rotates the first Dims values of every head, and copies the rest. A token's i-th couple turns
// by the float32 product position·Frequencies[i] and is multiplied by Magnitude. That couple is
// values i and i+Dims/2, or if Interleaved, 2i and 2i+1.
type Rope struct {
	X, Out                       device.Ptr // (Tokens, Heads, HeadDim)
	Positions                    device.Ptr // (Tokens) int32
	Frequencies                  device.Ptr // (Dims/2)
	Tokens, Heads, HeadDim, Dims int
	Magnitude                    float32
	Interleaved                  bool
}

// CacheBytes returns the size of one cached key or value element: float16 on a GPU, float32 on
// the CPU.
func CacheBytes(kind device.Kind) int {
	if kind == device.CPU {
		return 4
	}
	return 2
}

// Attention appends each span's K and V to its pages, and then lets each of its tokens attend to the
// positions up to its own, with softmax(Scale·q·k). Head h reads key head h/(Heads/KVHeads). Rows
// outside the spans are left alone.
//
// In latent attention there is one key head, and the values take part in the logits, which are
// Scale·(q·k + qv·v). If it is sparse too, HeadDim may be zero.
//
// From Offset on, a page holds keys, (PageTokens, KVHeads, HeadDim), and then values, (PageTokens,
// KVHeads, ValueDim), of CacheBytes. Whatever lies past a span's end is garbage, NaN included.
type Attention struct {
	Batch Batch
	Q     device.Ptr // (Tokens, Heads, HeadDim)
	K     device.Ptr // (Tokens, KVHeads, HeadDim)
	V     device.Ptr // (Tokens, KVHeads, ValueDim)
	QV    device.Ptr // (Tokens, Heads, Latent)
	Out   device.Ptr // (Tokens, Heads, ValueDim)
	// Sinks gives each head one more logit, which takes its share of the softmax and has no value.
	Sinks                   device.Ptr // (Heads), optional
	Selection               Selection  // if not zero, the attention is sparse, and so not windowed
	Tokens                  int
	Offset                  int // a multiple of 16, as the address of every page is
	Heads, KVHeads, HeadDim int
	Latent                  int // if positive, the attention is latent, with values of this width
	Window                  int // if positive, a token sees only this many positions, its own included
	Scale                   float32
	Cap                     float32 // if positive, a logit x other than the sink's becomes Cap·tanh(x/Cap)
	Decode                  bool    // and so each span has one row
}

// ValueDim returns the width of one head's value.
func (a *Attention) ValueDim() int { return cmp.Or(a.Latent, a.HeadDim) }

// ExactAttention is an [Attention] in float32 throughout. It is not sparse, its spans have no past, and it may
// leave their pages unwritten.
type ExactAttention struct{ Attention }

// CausalConv convolves each channel of each span over time and, unless Linear, applies SiLU:
// Out[t,c] = SiLU(Σⱼ Weight[c,j] · x[t − Past + j·(Gap+1), c]). A span's state has, from Offset on, the
// (Past, Channels) values of x before its first row, oldest first.
type CausalConv struct {
	Batch                  Batch
	X, Out                 device.Ptr // (any, Channels)
	Weight                 device.Ptr // (Channels, Taps)
	Offset, Channels, Taps int
	Gap                    int // the rows that are skipped between taps
	Linear                 bool
}

// Past returns how many earlier rows a row depends on.
func (c *CausalConv) Past() int { return (c.Taps - 1) * (c.Gap + 1) }

// DeltaRule is the recurrence of a gated delta net. For each token of a span in turn and each value
// head h, with q and k its key head's, each divided by √(Σx² + 1e-6), and q also by √KeyDim:
//
//	S ← S · exp(Rate[h] · softplus(Decay[t,h] + DecayBias[h]))
//	S ← S + k · (σ(Beta[t,h]) · (v − Sᵀk))ᵀ
//	Out[t,h] = Sᵀq
//
// Value head h has key head h/(ValueHeads/KeyHeads), or if Tiled, h mod KeyHeads. A span's state has,
// from Offset on, ValueHeads·KeyDim·ValueDim values in the backend's order.
type DeltaRule struct {
	Batch           Batch
	QKV             device.Ptr // (any, 2·KeyHeads·KeyDim + ValueHeads·ValueDim): all q, all k, all v
	Decay, Beta     device.Ptr // (any, ValueHeads)
	Rate, DecayBias device.Ptr // (ValueHeads); Rate is negative
	Out             device.Ptr // (any, ValueHeads, ValueDim)

	Offset, KeyHeads, ValueHeads int
	KeyDim, ValueDim             int // see MaxDeltaDim
	Tiled                        bool
}

func (*Rope) op()       {}
func (*Attention) op()  {}
func (*CausalConv) op() {}
func (*DeltaRule) op()  {}
