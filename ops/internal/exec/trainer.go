package exec

import (
	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/moe"
)

// factorTokens is the most tokens for which a matrix's gradient leaves the device as its two
// factors. Up to about there, the host multiplies them in less time than it would take to move
// their product.
const factorTokens = 128

// A trainer hands the gradients of one backward pass to the layer's source.
type trainer struct {
	*readback
	source  moe.TrainableSource
	ffn     *kernel.FFN
	product device.Ptr // room for one matrix's gradient
}

// newTrainer returns a trainer for a pass whose pairs are sorted.
func newTrainer(r *Queue, s *pass) *trainer {
	ffn := &s.layer.ffn
	rows, cols := ffn.Up.Rows, ffn.Up.Cols
	var total, whole int // values: in all, and in the largest delivery that cannot be cut
	for _, e := range s.experts {
		if _, n := s.pairsOf(e); factored(n, rows, cols) {
			total, whole = total+n*(rows+cols), max(whole, n*(rows+cols))
		} else {
			total += rows * cols
		}
	}
	return &trainer{readback: r.readback(3*total, whole), source: s.layer.trained, ffn: ffn, product: r.floats(rows * cols)}
}

// factored depends on shapes and routing alone, since the two ways round differently.
func factored(tokens, rows, cols int) bool {
	return tokens <= factorTokens && tokens*(rows+cols) <= rows*cols
}

// expert sends off the gradients of an expert, which has these rows of the batch that b has just passed.
func (t *trainer) expert(b *backward, expert int, rows Range) {
	n := rows.Count
	projection := func(p kernel.Projection, matrix, bias moe.Part, grad, x device.Ptr) {
		op := kernel.Outer{Grad: rows.start(grad, p.Rows), X: rows.start(x, p.Cols), Tokens: n, Rows: p.Rows, Cols: p.Cols}
		if factored(n, p.Rows, p.Cols) {
			t.sendFactors(expert, matrix, op)
		} else {
			t.sendProduct(expert, matrix, op)
		}
		if p.BiasOffset >= 0 {
			t.sendProduct(expert, bias, kernel.Outer{Grad: op.Grad, Tokens: n, Rows: p.Rows, Cols: 1})
		}
	}
	if t.ffn.Gated {
		projection(t.ffn.Gate, moe.Gate, moe.GateBias, b.dGate, b.in)
	}
	projection(t.ffn.Up, moe.Up, moe.UpBias, b.dUp, b.in)
	projection(t.ffn.Down, moe.Down, moe.DownBias, b.dy, b.hidden)
}

func (t *trainer) sendFactors(expert int, part moe.Part, op kernel.Outer) {
	t.makeRoom(op.Tokens * (op.Rows + op.Cols))
	grad, x := t.fetch(op.Grad, op.Tokens*op.Rows), t.fetch(op.X, op.Tokens*op.Cols)
	t.onArrival(func() error {
		return errors.Wrapf(t.source.AddProduct(expert, part, grad, x), "the gradient of expert %d", expert)
	})
}

func (t *trainer) sendProduct(expert int, part moe.Part, op kernel.Outer) {
	op.Out = t.product
	t.run.Push(&op)
	for at, end := 0, op.Rows*op.Cols; at < end && t.run.err == nil; at += t.capacity {
		n := min(end-at, t.capacity)
		t.makeRoom(n)
		start, grad := at, t.fetch(op.Out.Add(4*at), n)
		t.onArrival(func() error {
			return errors.Wrapf(t.source.AddGradient(expert, part, start, grad), "the gradient of expert %d", expert)
		})
	}
}
