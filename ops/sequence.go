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
	"github.com/sluice/sluice/ops/internal/kv"
)

// The ops in this file take device matrices with a row for each token, in the order of their
// Sequences. They have no gradients.

// RopeConfig describes a rotary position embedding.
type RopeConfig struct {
	HeadDim int
	// Frequencies is a vector with the angle per position of each couple of values. The first twice
	// as many values of each head are rotated.
	Frequencies *Weight
	Magnitude   float32 // scales the rotated values, as in YaRN; zero means one
	Shift       int     // is added to each position
	Interleaved bool    // couples are neighbours, instead of half the rotated values apart
}

// Rope rotates each head of x, of shape (tokens, heads·HeadDim), by its token's position in its
// sequence.
func Rope(x *gorgonia.Node, seq Sequences, cfg RopeConfig) (*gorgonia.Node, error) {
	if err := cmp.Or(checkSequence(seq, x), checkHead(cfg.HeadDim, kernel.MaxHeadDim)); err != nil {
		return nil, errors.Wrap(err, "Rope")
	}
	frequencies, couples, err := cfg.Frequencies.vector("Frequencies", seq.runtime())
	if err == nil && 2*couples > cfg.HeadDim {
		err = errors.Errorf("%d frequencies are too many for heads of %d", couples, cfg.HeadDim)
	}
	if err != nil {
		return nil, errors.Wrap(err, "Rope")
	}
	o := &op{name: "Rope", rt: seq.runtime(), sequences: seq, settings: digest(cfg)}
	o.shape = func(in []tensor.Shape) (tensor.Shape, error) {
		return in[0], checkRuns("the input", in[0], cfg.HeadDim)
	}
	var shifted []int32
	o.forward = func(l exec.List, in []value, out value) {
		step, _ := o.join(l, out)
		if cfg.Shift != 0 {
			s := o.machine.schedule.steppers.find(seq)
			positions := l.Input(4*out.tokens(), func(*exec.Run, device.Ptr) []byte {
				shifted = s.appendPositions(shifted[:0], cfg.Shift)
				return exec.Bytes(shifted)
			})
			defer positions.Release()
			step.Positions = l.Ptr(positions)
		}
		l.Push(&kernel.Rope{
			X: l.Ptr(in[0].buf), Out: l.Ptr(out.buf), Positions: step.Positions, Frequencies: frequencies,
			Tokens: out.tokens(), Heads: out.width() / cfg.HeadDim, HeadDim: cfg.HeadDim, Dims: 2 * couples,
			Magnitude: cmp.Or(cfg.Magnitude, 1), Interleaved: cfg.Interleaved,
		})
	}
	return applyToFloats(o, x)
}

// appendPositions appends that of each row of the run, plus a shift.
func (s *stepper) appendPositions(dst []int32, shift int) []int32 {
	for _, span := range s.Spans {
		for row, first := 0, span.Cache.Len()+shift; row < span.Rows; row++ {
			dst = append(dst, int32(first+row))
		}
	}
	return dst
}

// join returns the description of the run's sequences, and the place of the op's store in their caches.
func (o *op) join(l exec.List, out value) (kv.Inputs, kv.Place) {
	s := o.machine.schedule.steppers.find(o.sequences)
	return s.join(l, out), s.places[o]
}

// AttentionConfig describes causal attention.
type AttentionConfig struct {
	HeadDim int     // a multiple of 8, up to 512
	Window  int     // if positive, a token sees only this many positions, its own included
	Scale   float32 // of the logits; zero means 1/√HeadDim
	Sinks   *Weight // optional: for each head a logit that has a share of the softmax but no value
}

// Attention appends k and v to each sequence's cache, and lets each row of q attend to the positions up to its
// own. The heads of q are a multiple of those of k and v, which they share in consecutive groups.
func Attention(q, k, v *gorgonia.Node, seq Sequences, cfg AttentionConfig) (*gorgonia.Node, error) {
	if err := cmp.Or(checkSequence(seq, q, k, v), checkHead(cfg.HeadDim, kernel.MaxHeadDim)); err != nil {
		return nil, errors.Wrap(err, "Attention")
	}
	attention, err := cfg.kernel(q, k, seq.runtime())
	if err != nil {
		return nil, errors.Wrap(err, "Attention")
	}
	o := attentionOp("Attention", seq, attention)
	o.shape = func(in []tensor.Shape) (tensor.Shape, error) { return in[0], checkAttention(in, attention) }
	return applyToFloats(o, q, k, v)
}

// kernel returns the kernel with all that is the same at each run.
func (cfg AttentionConfig) kernel(q, k *gorgonia.Node, rt *Runtime) (a kernel.Attention, err error) {
	a = kernel.Attention{
		Heads: q.Shape()[1] / cfg.HeadDim, KVHeads: k.Shape()[1] / cfg.HeadDim, HeadDim: cfg.HeadDim,
		Window: max(cfg.Window, 0), Scale: cmp.Or(cfg.Scale, float32(1/math.Sqrt(float64(cfg.HeadDim)))),
	}
	if cfg.Sinks != nil {
		a.Sinks, err = cfg.Sinks.sized("Sinks", rt, a.Heads)
	}
	return a, err
}

// checkAttention checks the shapes of q, k and v, which come first.
func checkAttention(in []tensor.Shape, a kernel.Attention) error {
	if err := checkRuns("k", in[1], a.HeadDim); err != nil {
		return err
	}
	kvWidth := a.KVHeads * a.HeadDim
	return cmp.Or(checkRuns("q", in[0], kvWidth), checkBeside("k", in[1], in[0], kvWidth), checkBeside("v", in[2], in[0], kvWidth))
}

// attentionOp returns an op without its shape rule.
func attentionOp(name string, seq Sequences, attention kernel.Attention) *op {
	rt, width := seq.runtime(), attention.KVHeads*(attention.HeadDim+attention.ValueDim())/2
	o := &op{name: name, rt: rt, sequences: seq, settings: digest(attention)}
	o.store = kv.Store{PageBytes: rt.KVBytes(1, width), Window: attention.Window}
	o.forward = func(l exec.List, in []value, out value) { o.attend(l, attention, in, out) }
	return o
}

// attend lists an attention whose first inputs are the kernel's Q, K, V and any QV.
func (o *op) attend(l exec.List, prompts kernel.Attention, in []value, out value) {
	step, place := o.join(l, out)
	prompts.Q, prompts.K, prompts.V, prompts.Out = l.Ptr(in[0].buf), l.Ptr(in[1].buf), l.Ptr(in[2].buf), l.Ptr(out.buf)
	prompts.Tokens, prompts.Offset = out.tokens(), place.Offset
	if prompts.Latent > 0 {
		prompts.QV = l.Ptr(in[3].buf)
	}
	decoded := prompts
	decoded.Decode = true
	decoded.Batch, prompts.Batch = step.Paged(place)
	for _, a := range []*kernel.Attention{&decoded, &prompts} {
		if a.Batch.Count > 0 {
			l.Push(a)
		}
	}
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
	return applyToFloats(o, qkv, decay, beta)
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

func checkSequence(seq Sequences, inputs ...*gorgonia.Node) error {
	if seq == nil || seq.runtime() == nil {
		return errors.New("the KV cache or batch is nil")
	}
	for _, n := range inputs {
		if n == nil || n.Dims() != 2 || deviceOf(n) == nil {
			return errors.Errorf("input %v must be a matrix on the device, with a row for each token: see ops.Upload", n)
		}
	}
	return nil
}

func checkHead(dim, limit int) error {
	if dim < 8 || dim > limit || dim%8 != 0 {
		return errors.Errorf("a head has %d values, but must have a multiple of 8 up to %d", dim, limit)
	}
	return nil
}
