package kernel

import "github.com/sluice/sluice/device"

// The operations here are the backward passes of those in sequence.go. Their spans have no past, and
// together hold every row. They read neither pages nor states, and compute in float32 unless a field
// says otherwise. A span's bits do not depend on the other spans.

// AttentionBack computes the gradients of the inputs of an attention that is not sparse.
type AttentionBack struct {
	Attention                // whose Out is not read
	Grad          device.Ptr // shaped as Out
	QGrad, KGrad  device.Ptr
	VGrad, QVGrad device.Ptr // the second only if the attention is latent
	Exact         bool       // or else a GPU may round the factors of products to float16's precision
}

// CausalConvBack computes the gradient of the input of a convolution that is Linear. X is the gradient of its
// result, and Out that of its input.
type CausalConvBack struct{ CausalConv }

// DeltaRuleBack computes the gradients of a rule's inputs.
type DeltaRuleBack struct {
	DeltaRule                               // whose Out is not read
	Grad                         device.Ptr // shaped as Out
	QKVGrad, DecayGrad, BetaGrad device.Ptr
	Tokens                       int
}
