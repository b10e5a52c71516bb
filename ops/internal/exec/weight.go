package exec

import (
	"io"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/device"
	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/moe"
)

// A Weight is a dense matrix that stays on the device, with an optional bias.
type Weight struct {
	kernel.Matrix
	Bias device.Ptr
}

// NewWeight reads a valid matrix onto the device. The bias is empty, or has a value for each row.
func (r *Run) NewWeight(m moe.Matrix, bias []float32) Weight {
	data := r.keep(m.Size())
	r.Write(data, m.Size(), func(at int, piece []byte) error {
		_, err := io.ReadFull(io.NewSectionReader(m.Data, int64(at), int64(len(piece))), piece)
		return errors.Wrapf(err, "reading a %d×%d %v matrix at byte %d of %d", m.Rows, m.Cols, m.Type, at, m.Size())
	})
	r.core.experts.expect(m.Type)
	return Weight{Matrix: kernel.Matrix{Type: m.Type, Rows: m.Rows, Cols: m.Cols, Data: data}, Bias: r.keepFloats(bias)}
}

// keep returns n bytes that last as long as the Core, unless this run fails.
func (r *Run) keep(n int) device.Ptr {
	if r.err != nil || n == 0 {
		return 0
	}
	block := r.allocDedicated((n + 15) &^ 15) // kernels read whole vectors
	r.AtEnd(func(ok bool) {
		if !ok {
			_ = block.Free() // the run's error is the one to report
		}
	})
	return block.Ptr
}

func (r *Run) keepFloats(values []float32) device.Ptr {
	p := r.keep(4 * len(values))
	r.Upload(p, Bytes(values))
	return p
}

// Linear lists out = x·wᵀ + bias.
func (r *Run) Linear(w Weight, x, out device.Ptr, tokens int) {
	r.Push(&kernel.MatMul{W: w.Matrix, Bias: w.Bias, X: x, Out: out, Tokens: tokens, Exact: r.core.cfg.Exact})
}

// project returns x·wᵀ + bias in scratch memory, computed without rounding.
func (r *Run) project(w Weight, x device.Ptr, tokens int) device.Ptr {
	out := r.floats(tokens * w.Rows)
	r.Push(&kernel.MatMul{W: w.Matrix, Bias: w.Bias, X: x, Out: out, Tokens: tokens, Exact: true})
	return out
}
