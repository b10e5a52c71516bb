package exec

import (
	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
)

// logitBytes bounds the logits that an [Entropy] holds at a time.
const logitBytes = 64 << 20

// An Entropy is the cross-entropy of a head's logits for X, summed over some of its rows.
type Entropy struct {
	Head          Weight
	Cap           float32
	X             device.Ptr
	Rows, Targets []int32
}

// Sum returns the loss.
func (e Entropy) Sum(q *Queue) (sum float64) {
	e.eachChunk(q, func(op *kernel.CrossEntropy, _, _ device.Ptr) {
		losses := make([]float32, op.Rows)
		q.Push(op)
		q.Download(Bytes(losses), op.Losses)
		for _, loss := range losses {
			sum += float64(loss)
		}
	})
	return sum
}

// Back writes the gradient of factor times the loss to the same rows of out.
func (e Entropy) Back(q *Queue, factor float32, out device.Ptr) {
	e.eachChunk(q, func(op *kernel.CrossEntropy, x, index device.Ptr) {
		op.Back, op.Factor = true, factor
		grad := q.floats(op.Rows * e.Head.Cols)
		q.Push(op)
		LinearBack(q, e.Head, x, op.Logits, grad, op.Rows, false)
		q.Push(&kernel.Scatter{X: grad, Index: index, Out: out, Rows: op.Rows, Width: e.Head.Cols})
	})
}

// eachChunk lists the logits of some rows at a time. It calls f with them, those rows of X, and their numbers.
func (e Entropy) eachChunk(q *Queue, f func(op *kernel.CrossEntropy, x, index device.Ptr)) {
	chunk := max(logitBytes/(4*e.Head.Rows), 1)
	for first := 0; first < len(e.Rows) && q.ok(q.ctx.Err()); first += chunk {
		n := min(chunk, len(e.Rows)-first)
		q.briefly(func() {
			x, index := q.floats(n*e.Head.Cols), q.ints(e.Rows[first:][:n])
			op := &kernel.CrossEntropy{
				Logits: q.floats(n * e.Head.Rows), Targets: q.ints(e.Targets[first:][:n]), Losses: q.floats(n), Rows: n, Width: e.Head.Rows, Cap: e.Cap,
			}
			q.Push(&kernel.Gather{X: e.X, Index: index, Out: x, Rows: n, Width: e.Head.Cols, Divisor: 1})
			Linear(q, e.Head, x, op.Logits, Uniform(n, false))
			f(op, x, index)
		})
	}
}
