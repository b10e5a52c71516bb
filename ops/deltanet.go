package ops

import (
	"cmp"

	"github.com/pkg/errors"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/ops/internal/exec"
	"github.com/sluice/sluice/ops/internal/kv"
)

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
func DeltaNet(qkv, decay, beta *gorgonia.Node, seq Sequences, cfg DeltaNetConfig) (*gorgonia.Node, error) {
	if err := checkSequence(seq, qkv, decay, beta); err != nil {
		return nil, errors.Wrap(err, "DeltaNet")
	}
	conv, rule, err := cfg.kernels(seq.runtime())
	if err != nil {
		return nil, errors.Wrap(err, "DeltaNet")
	}
	ruleBytes := 4 * cfg.ValueHeads * cfg.KeyDim * cfg.ValueDim
	o := &op{
		name: "DeltaNet", rt: seq.runtime(), sequences: seq, settings: digest(cfg),
		store: kv.Store{StateBytes: ruleBytes + 4*(conv.Taps-1)*conv.Channels},
	}
	o.shape = func(in []tensor.Shape) (tensor.Shape, error) {
		return withWidth(in[0], cfg.ValueHeads*cfg.ValueDim), cmp.Or(checkWidth("qkv", in[0], conv.Channels),
			checkBeside("decay", in[1], in[0], cfg.ValueHeads), checkBeside("beta", in[2], in[0], cfg.ValueHeads))
	}
	o.forward = func(l exec.List, in []value, out value) {
		step, place := o.join(l, out)
		mixed := newValue(l, in[0].shape)
		defer mixed.release()
		conv, rule := conv, rule
		conv.Batch, conv.Offset, conv.X, conv.Out = step.Recurrent(), place.Offset+ruleBytes, l.Ptr(in[0].buf), l.Ptr(mixed.buf)
		rule.Batch, rule.Offset, rule.QKV, rule.Out = step.Recurrent(), place.Offset, conv.Out, l.Ptr(out.buf)
		rule.Decay, rule.Beta = l.Ptr(in[1].buf), l.Ptr(in[2].buf)
		l.Push(&conv)
		l.Push(&rule)
	}
	o.backward = func(q *exec.Queue, in []value, grad value, out []value) {
		o.convolveBack(q, conv, in[0], out[0], func(mixed, mixedGrad value) {
			back := &kernel.DeltaRuleBack{DeltaRule: rule, Grad: q.Ptr(grad.buf), Tokens: grad.tokens()}
			back.Batch, back.QKV, back.Decay, back.Beta = o.whole(q, kv.Store{}), q.Ptr(mixed.buf), q.Ptr(in[1].buf), q.Ptr(in[2].buf)
			back.QKVGrad, back.DecayGrad, back.BetaGrad = q.Ptr(mixedGrad.buf), q.Ptr(out[1].buf), q.Ptr(out[2].buf)
			q.Push(back)
		})
	}
	return applyToFloats(o, qkv, decay, beta)
}

// convolveBack sets out to the gradient of x. It calls then with x after the convolution and SiLU, to have
// the gradient of that.
func (o *op) convolveBack(q *exec.Queue, conv kernel.CausalConv, x, out value, then func(mixed, grad value)) {
	values := []value{newValue(q, x.shape), newValue(q, x.shape), newValue(q, x.shape)}
	defer dropAll(values)
	linear, mixed, grad := values[0], values[1], values[2]
	conv.Batch, conv.Linear = o.whole(q, kv.Store{StateBytes: 4 * conv.Past() * conv.Channels}), true
	back := &kernel.CausalConvBack{CausalConv: conv}
	conv.X, conv.Out = q.Ptr(x.buf), q.Ptr(linear.buf)
	q.Push(&conv)
	q.Push(&kernel.Activate{Activation: silu, Gate: conv.Out, Out: q.Ptr(mixed.buf), N: elements(x.shape)})
	then(mixed, grad)
	siluBack(q, linear, grad, mixed) // which has served its turn
	back.X, back.Out = q.Ptr(mixed.buf), q.Ptr(out.buf)
	q.Push(back)
}

// kernels checks cfg, and returns its two kernels with all that is the same at each run.
func (cfg DeltaNetConfig) kernels(rt *Runtime) (conv kernel.CausalConv, rule kernel.DeltaRule, err error) {
	if cfg.KeyHeads < 1 || cfg.ValueHeads < 1 || cfg.ValueHeads%cfg.KeyHeads != 0 {
		return conv, rule, errors.Errorf("%d value heads cannot share %d key heads", cfg.ValueHeads, cfg.KeyHeads)
	}
	weight, weights, err := cfg.Conv.vector("Conv", rt)
	rate, rateErr := cfg.Rate.sized("Rate", rt, cfg.ValueHeads)
	bias, biasErr := cfg.DecayBias.sized("DecayBias", rt, cfg.ValueHeads)
	if err = cmp.Or(checkHead(cfg.KeyDim, kernel.MaxDeltaDim), checkHead(cfg.ValueDim, kernel.MaxDeltaDim), err, rateErr, biasErr); err != nil {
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
