package ops

import (
	"math/bits"
	"slices"

	"github.com/pkg/errors"
	"gorgonia.org/gorgonia"
	"gorgonia.org/tensor"

	"github.com/sluice/sluice/internal/kernel"
	"github.com/sluice/sluice/ops/internal/exec"
)

// MaxTopK is the most values that a [TopK] finds in a row.
const MaxTopK = kernel.MaxCandidates

// A Candidate is one of a row's values, with its column.
type Candidate struct {
	Index int32
	Value float32
}

// A TopK finds the largest values in each row of a device matrix, and brings only those to the host. For
// a language model, that spares each token the whole vocabulary's logits.
type TopK struct {
	k, width int

	// These are the last run's.
	found        []Candidate
	kept, stride int // of each row of found, how many were asked for and how many there are
}

// NewTopK adds a TopK of x to its graph. It finds one value a row until it is Set.
func NewTopK(x *gorgonia.Node) (*TopK, error) {
	if x == nil || x.Dims() != 2 || deviceOf(x) == nil {
		return nil, errors.Errorf("TopK: input %v must be a matrix on the device: see ops.Upload", x)
	}
	t := &TopK{k: 1, width: x.Shape()[1]}
	_, err := applyToFloats(&op{
		name: "TopK", varies: t.class, observe: t.list,
		shape: func(in []tensor.Shape) (tensor.Shape, error) {
			if t.class() < 0 {
				return nil, errors.Errorf("cannot find %d values in a row: the most is %d", t.k, MaxTopK)
			}
			return in[0], nil
		},
	}, x)
	return t, err
}

// Set has the runs to come find k values in each row, or all if it has fewer. With zero they skip the
// work, and with more than [MaxTopK] they fail.
func (t *TopK) Set(k int) { t.k = min(k, t.width) }

// Row returns what the last run found in row i, largest first. Ties go to the lower index, and NaN ranks
// above everything, so that it does not go unnoticed. The next run overwrites the result. It is nil if
// that run had no such row.
func (t *TopK) Row(i int) []Candidate {
	if i < 0 || t.stride == 0 || i >= len(t.found)/t.stride {
		return nil
	}
	return t.found[i*t.stride:][:t.kept:t.kept]
}

// class rounds k up, so that one plan serves a k that creeps. It is negative if k is out of range.
func (t *TopK) class() int {
	switch {
	case t.k < 0 || t.k > MaxTopK:
		return -1
	case t.k == 0:
		return 0
	}
	return min(1<<bits.Len(uint(t.k-1)), t.width)
}

func (t *TopK) list(l exec.List, in []value) {
	rows, k := in[0].tokens(), t.class()
	size := rows * k * exec.SizeOf[Candidate]()
	out := l.Alloc(size)
	defer out.Release()
	if size > 0 {
		l.Push(&kernel.TopK{X: l.Ptr(in[0].buf), Out: l.Ptr(out), Rows: rows, Width: t.width, K: k})
	}
	l.Output(out, size, func() []byte {
		t.found, t.kept, t.stride = slices.Grow(t.found[:0], rows*k)[:rows*k], t.k, k
		return exec.Bytes(t.found)
	})
}
