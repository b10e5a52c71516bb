package kernel

import "github.com/sluice/sluice/device"

// LayerNorm is the [RMSNorm] of each row less its mean, plus Bias.
type LayerNorm struct {
	X, Out       device.Ptr // (Rows, Width)
	Weight, Bias device.Ptr // (Width)
	Rows, Width  int
	Eps          float32
}

func (*LayerNorm) op() {}
