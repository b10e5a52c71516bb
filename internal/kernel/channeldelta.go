package kernel

import "github.com/sluice/sluice/device"

// ChannelDelta is the recurrence of Kimi's delta attention: a [DeltaRule] whose heads share nothing, and in
// which each row of a head's state, one for each channel of the key, decays at its own pace. With
// x = Decay[t,h,i] + DecayBias[h,i], row i is multiplied by
//
//	exp(Floor · σ(−Rate[h]·x))    if Floor is negative
//	exp(Rate[h] · softplus(x))    if it is zero
//
// A span's state has, from Offset on, Heads·Dim·Dim values in the backend's order.
type ChannelDelta struct {
	Batch               Batch
	Q, K, V, Decay, Out device.Ptr // (any, Heads, Dim)
	Beta                device.Ptr // (any, Heads)
	Rate                device.Ptr // (Heads), negative
	DecayBias           device.Ptr // (Heads, Dim)
	Offset, Heads, Dim  int        // see MaxDeltaDim
	Floor               float32
}

func (*ChannelDelta) op() {}
