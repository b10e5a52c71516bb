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
	Bias  device.Ptr
	Heads int // if positive, it is so many matrices, and the input has a part for each
	exact bool

	adapter *adapter // optional

	// Only the weights of a [network] have these.
	groups []kernel.Group // if not nil, Matrix is the first's, and a product's rows are all of one kind
	change *change        // optional
}

// Adapt returns w with an adapter.
func Adapt(r *Run, w Weight, a moe.Adapter) Weight {
	if w.adapter != nil {
		r.Fail(errors.New("the weight has an adapter already"))
	}
	w.adapter = loadAdapter(r, "the weight", a, 1, w)
	return w
}

// Adapted reports whether w has an adapter.
func (w Weight) Adapted() bool { return w.adapter != nil }

// Fits reports whether w has no adapter, or one whose view has so many heads.
func (w Weight) Fits(heads int) bool { return w.adapter == nil || w.adapter.View.Heads == heads }

// Learns reports whether w has an adapter that is trainable.
func (w Weight) Learns() bool { return w.adapter.learns() }

// LoadWeight reads a valid matrix onto the device. The bias is empty, or has a value for each row.
func LoadWeight(r *Run, m moe.Matrix, bias []float32) Weight {
	data := keep(r, m.Size())
	r.Write(data, m.Size(), func(at int, piece []byte) error {
		_, err := io.ReadFull(io.NewSectionReader(m.Data, int64(at), int64(len(piece))), piece)
		return errors.Wrapf(err, "reading a %d×%d %v matrix at byte %d of %d", m.Rows, m.Cols, m.Type, at, m.Size())
	})
	r.core.experts.expect(m.Type)
	return Weight{Matrix: kernel.Matrix{Type: m.Type, Rows: m.Rows, Cols: m.Cols, Data: data}, Bias: keepFloats(r, bias), exact: r.core.cfg.Exact}
}

// loadExact is LoadWeight for a matrix whose products are never rounded, because choices hang on them.
func loadExact(r *Run, m moe.Matrix, bias []float32) Weight {
	w := LoadWeight(r, m, bias)
	w.exact = true
	return w
}

// keep returns n bytes that last as long as the Core, unless this run fails.
func keep(r *Run, n int) device.Ptr {
	if r.err != nil || n == 0 {
		return 0
	}
	block, err := dedicated(r.core.heap, (n+15)&^15) // kernels read whole vectors
	r.Fail(err)
	r.AtEnd(func(ok bool) {
		if !ok {
			_ = block.Free() // the run's error is the one to report
		}
	})
	return block.Ptr
}

func keepFloats(r *Run, values []float32) device.Ptr {
	p := keep(r, 4*len(values))
	r.Upload(p, Bytes(values))
	return p
}
