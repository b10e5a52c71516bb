package ops

import (
	"cmp"
	"math"

	"github.com/pkg/errors"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/ops/internal/exec"
)

// The ops in this file take device matrices with a row for each token, in the order of the
// sequence that a KVCache stands for. They have no gradients.

// RopeConfig describes a rotary position embedding.
type RopeConfig struct {
	HeadDim int
	// Frequencies is a vector with the angle per position of each couple of values. The first twice
	// as many values of each head are rotated.
	Frequencies *Weight
	Magnitude   float32 // scales the rotated values, as in YaRN; zero means one
	Interleaved bool    // couples are neighbours, instead of half the rotated values apart
}

// Rope rotates each head of x, of shape (tokens, heads·HeadDim), by its token's position in the
// cache's sequence.
func Rope(x *gorgonia.Node, cache *KVCache, cfg RopeConfig) (*gorgonia.Node, error) {
	if err := cmp.Or(checkSequence(cache, x), checkHead(cfg.HeadDim)); err != nil {
		return nil, errors.Wrap(err, "Rope")
	}
	frequencies, couples, err := cfg.Frequencies.vector("Frequencies", cache.rt)
	if err == nil && 2*couples > cfg.HeadDim {
		err = errors.Errorf("%d frequencies are too many for heads of %d", couples, cfg.HeadDim)
	}
	if err != nil {
		return nil, errors.Wrap(err, "Rope")
	}
	return applyToFloats(&op{
		name: "Rope", rt: cache.rt,
		shape: func(in []tensor.Shape) (tensor.Shape, error) {
			return in[0], checkRuns("the input", in[0], cfg.HeadDim)
		},
		forward: func(r *exec.Run, in []value, out value) {
			r.Push(&kernel.Rope{
				X: r.Ptr(in[0].buf), Out: r.Ptr(out.buf), Frequencies: frequencies,
				Tokens: out.tokens(), Heads: out.width() / cfg.HeadDim, HeadDim: cfg.HeadDim, Dims: 2 * couples,
				Past: cache.join(r, out.tokens()), Magnitude: cmp.Or(cfg.Magnitude, 1), Interleaved: cfg.Interleaved,
			})
		},
	}, x)
}

// AttentionConfig describes causal attention.
type AttentionConfig struct {
	HeadDim int     // a multiple of 8, up to 256
	Window  int     // if positive, a token sees only this many positions, its own included
	Scale   float32 // of the logits; zero means 1/√HeadDim
	Sinks   *Weight // optional: for each head a logit that has a share of the softmax but no value
}

// Attention appends k and v to the cache, and lets each row of q attend to the positions up to its
// own. The heads of q are a multiple of those of k and v, which they share in consecutive groups.
func Attention(q, k, v *gorgonia.Node, cache *KVCache, cfg AttentionConfig) (*gorgonia.Node, error) {
	if err := cmp.Or(checkSequence(cache, q, k, v), checkHead(cfg.HeadDim)); err != nil {
		return nil, errors.Wrap(err, "Attention")
	}
	width, kvWidth := q.Shape()[1], k.Shape()[1]
	var sinks device.Ptr
	var err error
	if cfg.Sinks != nil {
		sinks, err = cfg.Sinks.sized("Sinks", cache.rt, width/cfg.HeadDim)
	}
	store := &kvStore{}
	if err = cmp.Or(err, cache.extend(func() { cache.stores = append(cache.stores, store) })); err != nil {
		return nil, errors.Wrap(err, "Attention")
	}
	rowBytes := kvWidth * kernel.CacheBytes(cache.rt.Info().Kind)
	scale := cmp.Or(cfg.Scale, float32(1/math.Sqrt(float64(cfg.HeadDim))))
	return applyToFloats(&op{
		name: "Attention", rt: cache.rt,
		shape: func(in []tensor.Shape) (tensor.Shape, error) {
			if err := checkRuns("k", in[1], cfg.HeadDim); err != nil {
				return nil, err
			}
			return in[0], cmp.Or(checkRuns("q", in[0], kvWidth), checkBeside("k", in[1], in[0], kvWidth), checkBeside("v", in[2], in[0], kvWidth))
		},
		forward: func(r *exec.Run, in []value, out value) {
			tokens := out.tokens()
			past := cache.join(r, tokens)
			if r.Err() != nil {
				return
			}
			store.append(r, past, tokens, rowBytes)
			r.Push(&kernel.Attention{
				Q: r.Ptr(in[0].buf), K: r.Ptr(in[1].buf), V: r.Ptr(in[2].buf), Out: r.Ptr(out.buf),
				Keys: r.Ptr(store.keys), Values: r.Ptr(store.values), Sinks: sinks, Tokens: tokens, Past: past,
				Heads: width / cfg.HeadDim, KVHeads: kvWidth / cfg.HeadDim, HeadDim: cfg.HeadDim, Window: cfg.Window, Scale: scale,
			})
		},
	}, q, k, v)
}

// DeltaNetConfig describes a gated delta net, the linear attention of Qwen3.5.
type DeltaNetConfig struct {
	KeyHeads, ValueHeads int // the second is a multiple of the first
	KeyDim, ValueDim     int // multiples of 8, up to 256
	// Tiled gives value head h the key head h mod KeyHeads, as GGUF files have it, where otherwise
	// consecutive value heads share one.
	Tiled bool
	// Conv is a vector with 2 to 8 taps for each channel in turn, the oldest first.
	Conv *Weight
	// At each token, a value head's state decays by exp(Rate · softplus(decay + DecayBias)).
	Rate, DecayBias *Weight
}

// DeltaNet runs a causal convolution and SiLU over qkv, which holds all queries, all keys and all
// values of each token, and then the gated delta rule. The logits decay and beta have a column for
// each value head. The result has shape (tokens, ValueHeads·ValueDim).
func DeltaNet(qkv, decay, beta *gorgonia.Node, cache *KVCache, cfg DeltaNetConfig) (*gorgonia.Node, error) {
	if err := checkSequence(cache, qkv, decay, beta); err != nil {
		return nil, errors.Wrap(err, "DeltaNet")
	}
	conv, rule, err := cfg.kernels(cache.rt)
	state := &recurrentState{}
	if err = cmp.Or(err, cache.extend(func() { cache.states = append(cache.states, state) })); err != nil {
		return nil, errors.Wrap(err, "DeltaNet")
	}
	ruleBytes := 4 * cfg.ValueHeads * cfg.KeyDim * cfg.ValueDim
	return applyToFloats(&op{
		name: "DeltaNet", rt: cache.rt,
		shape: func(in []tensor.Shape) (tensor.Shape, error) {
			return withWidth(in[0], cfg.ValueHeads*cfg.ValueDim), cmp.Or(checkWidth("qkv", in[0], conv.Channels),
				checkBeside("decay", in[1], in[0], cfg.ValueHeads), checkBeside("beta", in[2], in[0], cfg.ValueHeads))
		},
		forward: func(r *exec.Run, in []value, out value) {
			conv, rule := conv, rule
			if past := cache.join(r, out.tokens()); r.Err() != nil {
				return
			} else if past > 0 && state.current == nil {
				r.Fail(errors.Errorf("the KV cache holds %d tokens that this op has not seen: a cache serves one graph", past))
			}
			mixed := newValue(r, in[0].shape)
			defer mixed.release()
			state.next = r.Alloc(ruleBytes + 4*(conv.Taps-1)*conv.Channels)
			rule.After, conv.After = r.Ptr(state.next), r.Ptr(state.next).Add(ruleBytes)
			if state.current != nil {
				rule.Before, conv.Before = r.Ptr(state.current), r.Ptr(state.current).Add(ruleBytes)
			}
			conv.X, conv.Out, conv.Tokens = r.Ptr(in[0].buf), r.Ptr(mixed.buf), out.tokens()
			rule.QKV, rule.Decay, rule.Beta, rule.Out, rule.Tokens = conv.Out, r.Ptr(in[1].buf), r.Ptr(in[2].buf), r.Ptr(out.buf), out.tokens()
			r.Push(&conv)
			r.Push(&rule)
		},
	}, qkv, decay, beta)
}

// kernels checks cfg, and returns its two kernels with all that is the same at each run.
func (cfg DeltaNetConfig) kernels(rt *Runtime) (conv kernel.CausalConv, rule kernel.DeltaRule, err error) {
	if cfg.KeyHeads < 1 || cfg.ValueHeads < 1 || cfg.ValueHeads%cfg.KeyHeads != 0 {
		return conv, rule, errors.Errorf("%d value heads cannot share %d key heads", cfg.ValueHeads, cfg.KeyHeads)
	}
	weight, weights, err := cfg.Conv.vector("Conv", rt)
	rate, rateErr := cfg.Rate.sized("Rate", rt, cfg.ValueHeads)
	bias, biasErr := cfg.DecayBias.sized("DecayBias", rt, cfg.ValueHeads)
	if err = cmp.Or(checkHead(cfg.KeyDim), checkHead(cfg.ValueDim), err, rateErr, biasErr); err != nil {
		return conv, rule, err
	}
	channels := 2*cfg.KeyHeads*cfg.KeyDim + cfg.ValueHeads*cfg.ValueDim
	conv = kernel.CausalConv{Weight: weight, Channels: channels, Taps: weights / channels}
	if weights%channels != 0 || conv.Taps < 2 || conv.Taps > kernel.MaxConv {
		return conv, rule, errors.Errorf("the %d values of Conv are not 2 to %d taps for each of %d channels", weights, kernel.MaxConv, channels)
	}
	return conv, kernel.DeltaRule{
		Rate: rate, DecayBias: bias, Tiled: cfg.Tiled,
		KeyHeads: cfg.KeyHeads, ValueHeads: cfg.ValueHeads, KeyDim: cfg.KeyDim, ValueDim: cfg.ValueDim,
	}, nil
}

func checkSequence(cache *KVCache, inputs ...*gorgonia.Node) error {
	if cache == nil {
		return errors.New("the KV cache is nil")
	}
	for _, n := range inputs {
		if n == nil || n.Dims() != 2 || deviceOf(n) == nil {
			return errors.Errorf("input %v must be a matrix on the device, with a row for each token: see ops.Upload", n)
		}
	}
	return nil
}

func checkHead(dim int) error {
	if dim < 8 || dim > kernel.MaxHeadDim || dim%8 != 0 {
		return errors.Errorf("a head has %d values, but must have a multiple of 8 up to %d", dim, kernel.MaxHeadDim)
	}
	return nil
}
