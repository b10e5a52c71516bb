package moe

import (
	"encoding/binary"
	"io"
	"math"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/format/quant"
)

// TransposeEach takes m for a stack of so many matrices, and returns the stack of their transposes, which
// it works out as they are read. Quantised blocks do not survive that, and become F16.
func (m Matrix) TransposeEach(count int) (Matrix, error) {
	if err := m.Validate(); err != nil {
		return Matrix{}, err
	}
	if count < 1 || m.Rows%count != 0 {
		return Matrix{}, errors.Errorf("%d rows do not form %d equal matrices", m.Rows, count)
	}
	t := Matrix{Type: F16, Rows: count * m.Cols, Cols: m.Rows / count}
	if m.Type == F32 || m.Type == BF16 {
		t.Type = m.Type
	}
	t.Data = io.NewSectionReader(transposer{m, t.Cols, t.Type}, 0, int64(t.Size()))
	return t, t.Validate()
}

type transposer struct {
	stack Matrix
	rows  int // of each of its matrices
	to    Type
}

func (t transposer) ReadAt(dst []byte, offset int64) (done int, err error) {
	values := make([]float32, t.rows*t.stack.Cols)
	stored, out := make([]byte, quant.Size(t.stack.Type, len(values))), make([]byte, quant.Size(t.to, len(values)))
	for done < len(dst) {
		at := int(offset) + done
		from := io.NewSectionReader(t.stack.Data, int64(at/len(out)*len(stored)), int64(len(stored)))
		if _, err := io.ReadFull(from, stored); err != nil {
			return done, err
		}
		quant.Decode(t.stack.Type, values, stored)
		for i := range values {
			t.put(out, i, values[i%t.rows*t.stack.Cols+i/t.rows])
		}
		done += copy(dst[done:], out[at%len(out):])
	}
	return done, nil
}

func (t transposer) put(out []byte, i int, x float32) {
	switch t.to {
	case F32:
		binary.LittleEndian.PutUint32(out[4*i:], math.Float32bits(x))
	case BF16:
		binary.LittleEndian.PutUint16(out[2*i:], quant.ToBrain(x))
	default:
		binary.LittleEndian.PutUint16(out[2*i:], quant.ToHalf(x))
	}
}
