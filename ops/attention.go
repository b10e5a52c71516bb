package ops

import (
	"cmp"
	"math"

	"github.com/pkg/errors"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/ops/internal/exec"
	"github.com/sluice/sluice/ops/internal/kv"
)

// AttentionConfig describes causal attention.
type AttentionConfig struct {
	HeadDim int     // a multiple of 8, up to 512
	Window  int     // if positive, a token sees only this many positions, its own included
	Scale   float32 // of the logits; zero means 1/√HeadDim
	SoftCap float32 // if positive, a scaled logit x becomes SoftCap·tanh(x/SoftCap). A GPU then takes slower kernels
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
	o.backward = o.attendBack(attention)
	return applyToFloats(o, q, k, v)
}

// kernel returns the kernel with all that is the same at each run.
func (cfg AttentionConfig) kernel(q, k *gorgonia.Node, rt *Runtime) (a kernel.Attention, err error) {
	a = kernel.Attention{
		Heads: q.Shape()[1] / cfg.HeadDim, KVHeads: k.Shape()[1] / cfg.HeadDim, HeadDim: cfg.HeadDim,
		Window: max(cfg.Window, 0), Scale: cmp.Or(cfg.Scale, float32(1/math.Sqrt(float64(cfg.HeadDim)))), Cap: cfg.SoftCap,
	}
	if !(cfg.SoftCap >= 0 && cfg.SoftCap <= 1e30) {
		return a, errors.Errorf("the soft cap is %v, but must be from 0 to 1e30", cfg.SoftCap)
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
	if _, packed := o.sequences.(*Packing); packed && o.rt.core.Exact() && prompts.Selection.Best == 0 {
		l.Push(&kernel.ExactAttention{Attention: prompts})
		return
	}
	for _, a := range []*kernel.Attention{&decoded, &prompts} {
		if a.Batch.Count > 0 {
			l.Push(a)
		}
	}
}

// attendBack returns the backward pass of attend.
func (o *op) attendBack(a kernel.Attention) func(*exec.Queue, []value, value, []value) {
	return func(q *exec.Queue, in []value, grad value, out []value) {
		back := &kernel.AttentionBack{Attention: a, Grad: q.Ptr(grad.buf), Exact: o.rt.core.Exact()}
		back.Batch, back.Tokens = o.whole(q, kv.Store{}), in[0].tokens()
		back.Q, back.K, back.V = q.Ptr(in[0].buf), q.Ptr(in[1].buf), q.Ptr(in[2].buf)
		back.QGrad, back.KGrad, back.VGrad = q.Ptr(out[0].buf), q.Ptr(out[1].buf), q.Ptr(out[2].buf)
		if a.Latent > 0 {
			back.QV, back.QVGrad = q.Ptr(in[3].buf), q.Ptr(out[3].buf)
		}
		q.Push(back)
	}
}
