package kernel

import "github.com/sluice/sluice/device"

// With hyper-connections, a token's residual is several streams side by side, each of Width values.

// Streams is the shape of such a residual.
type Streams struct{ Tokens, Count, Width int }

// StreamNorm is an [RMSNorm] of each stream, with a weight of its own.
type StreamNorm struct {
	Streams
	X, Out device.Ptr // (Tokens, Count, Width)
	Weight device.Ptr // (Count, Width)
	Eps    float32
}

// MixStreams computes Out[t] = Σₛ σ(Gates[t,s]) · X[t,s], element by element and in order.
type MixStreams struct {
	Streams
	X, Gates device.Ptr // (Tokens, Count, Width)
	Out      device.Ptr // (Tokens, Width)
}

// Inject computes Out[t,s] = X[t,s] + Factor · σ(Gates[t,s]) · Y[t].
type Inject struct {
	Streams
	X      device.Ptr // (Tokens, Count, Width), optional: zeros
	Gates  device.Ptr // (Tokens, Count), optional: no gate
	Y      device.Ptr // (Tokens, Width)
	Out    device.Ptr // (Tokens, Count, Width)
	Factor float32
	Root   bool // a gate g first becomes sign(g) · √max(|g|, 1e-6)
}

func (*StreamNorm) op() {}
func (*MixStreams) op() {}
func (*Inject) op()     {}
