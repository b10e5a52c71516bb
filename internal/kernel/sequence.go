package kernel

import "github.com/sluice/sluice/device"

// Rope rotates the first Dims values of every head, and copies the rest. Token t is at position
// Past+t, where its i-th couple turns by the float32 product position·Frequencies[i] and is
// multiplied by Magnitude. That couple is values i and i+Dims/2, or if Interleaved, 2i and 2i+1.
type Rope struct {
	X, Out                       device.Ptr // (Tokens, Heads, HeadDim)
	Frequencies                  device.Ptr // (Dims/2)
	Tokens, Heads, HeadDim, Dims int
	Past                         int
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

// Attention appends K and V to the cache at position Past, and then lets each token attend to the
// positions up to its own, with softmax(Scale·q·k). Head h reads key head h/(Heads/KVHeads).
// Whatever the cache holds past Past+Tokens is garbage, NaN included.
type Attention struct {
	Q, Out       device.Ptr // (Tokens, Heads, HeadDim)
	K, V         device.Ptr // (Tokens, KVHeads, HeadDim)
	Keys, Values device.Ptr // (Past+Tokens, KVHeads, HeadDim) of CacheBytes, aligned to 16
	// Sinks gives each head one more logit, which takes its share of the softmax and has no value.
	Sinks                   device.Ptr // (Heads), optional
	Tokens, Past            int
	Heads, KVHeads, HeadDim int
	Window                  int // if positive, a token sees only this many positions, its own included
	Scale                   float32
}

// CausalConv convolves each channel over time and applies SiLU:
// Out[t,c] = SiLU(Σⱼ Weight[c,j] · x[t+j−(Taps−1), c]), where x before X's first row is Before.
type CausalConv struct {
	X, Out                 device.Ptr // (Tokens, Channels)
	Weight                 device.Ptr // (Channels, Taps)
	Before                 device.Ptr // (Taps−1, Channels), oldest first; optional: zeros
	After                  device.Ptr // (Taps−1, Channels): receives the next call's Before
	Tokens, Channels, Taps int
}

// DeltaRule is the recurrence of a gated delta net. For each token in turn and each value head h,
// with q and k its key head's, each divided by √(Σx² + 1e-6), and q also by √KeyDim:
//
//	S ← S · exp(Rate[h] · softplus(Decay[t,h] + DecayBias[h]))
//	S ← S + k · (σ(Beta[t,h]) · (v − Sᵀk))ᵀ
//	Out[t,h] = Sᵀq
//
// Value head h has key head h/(ValueHeads/KeyHeads), or if Tiled, h mod KeyHeads.
type DeltaRule struct {
	QKV             device.Ptr // (Tokens, 2·KeyHeads·KeyDim + ValueHeads·ValueDim): all q, all k, all v
	Decay, Beta     device.Ptr // (Tokens, ValueHeads)
	Rate, DecayBias device.Ptr // (ValueHeads); Rate is negative
	Before          device.Ptr // ValueHeads·KeyDim·ValueDim values in the backend's order; optional: zeros
	After           device.Ptr // receives the next call's Before
	Out             device.Ptr // (Tokens, ValueHeads, ValueDim)

	Tokens, KeyHeads, ValueHeads int
	KeyDim, ValueDim             int // as for a head: see MaxHeadDim
	Tiled                        bool
}

func (*Rope) op()       {}
func (*Attention) op()  {}
func (*CausalConv) op() {}
func (*DeltaRule) op()  {}
