package kernel

import "github.com/sluice/sluice/device"

// MaxBalancedStreams bounds the Count of a [Balance].
const MaxBalancedStreams = 16

// Balance turns logits into the weights of a [Blend]. A row has Count that read the streams and, unless
// ReadOnly, Count that write to them and a (Count, Count) matrix that carries each to each. A logit x of these
// three parts first becomes z = x·Scales[part] + Base, and then:
//
//	read = σ(z) + Eps
//	write = 2σ(z)
//	carry = softmax(z) + Eps, by rows
//
// Sinkhorn's iteration then divides the columns of the matrix by their sums plus Eps, and Iterations−1 times
// more the rows and then the columns.
type Balance struct {
	Logits, Out               device.Ptr // (Tokens, Width)
	Base                      device.Ptr // (Width)
	Scales                    device.Ptr // one for each part
	Tokens, Count, Iterations int
	Eps                       float32
	ReadOnly                  bool
}

// Width returns how many weights a token has.
func (b *Balance) Width() int {
	if b.ReadOnly {
		return b.Count
	}
	return (2 + b.Count) * b.Count
}

// Blend applies the result of a [Balance]. Without Y it computes Out[t] = Σₛ read[s]·X[t,s], and with Y,
// Out[t,o] = write[o]·Y[t] + Σₛ carry[s,o]·X[t,s].
type Blend struct {
	Streams
	X       device.Ptr // (Tokens, Count, Width)
	Y       device.Ptr // (Tokens, Width), optional
	Weights device.Ptr // (Tokens, Stride)
	Out     device.Ptr // as X, or without Y, (Tokens, Width)
	Stride  int
}

func (*Balance) op() {}
func (*Blend) op()   {}
