package checkpoint

import (
	"encoding/binary"
	"io"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/moe"
)

// Weights names the tensors that are not part of a [Checkpoint.Layer]: embeddings, norms and
// attention. Names are GGUF's in either format, such as "token_embd.weight" or "blk.3.attn_q.bias",
// and the norm before a feed-forward layer is always "ffn_norm".
func (c *Checkpoint) Weights() []string {
	var names []string
	for _, t := range c.tensors.ordered {
		if !t.claimed {
			names = append(names, t.name)
		}
	}
	return names
}

// Has reports whether there is a tensor of that name. See [Checkpoint.Weights].
func (c *Checkpoint) Has(name string) bool { return c.tensors.has(name) }

// Spelling returns what the checkpoint's files call one of its [Checkpoint.Weights], for messages.
func (c *Checkpoint) Spelling(name string) string { return c.tensors.spell(name) }

// Matrix returns a weight of rows outputs and cols inputs, without reading it. It fails if the
// tensor has another shape. A stack of matrices counts as one, with the rows of all.
func (c *Checkpoint) Matrix(name string, rows, cols int) (moe.Matrix, error) {
	shape := []int{rows, cols}
	if t := c.tensors.byName[name]; t != nil && len(t.shape) == 3 && rows%t.shape[0] == 0 {
		shape = []int{t.shape[0], rows / t.shape[0], cols}
	}
	t, err := c.tensors.shaped(name, shape...)
	if err != nil {
		return moe.Matrix{}, err
	}
	return t.matrix(rows, cols)
}

func (t *tensor) matrix(rows, cols int) (moe.Matrix, error) {
	m := moe.Matrix{Type: t.typ, Rows: rows, Cols: cols, Data: t.place}
	if t.packed {
		return moe.Matrix{}, unsupportedType(t.spelling, "U8")
	}
	if t.double {
		values, err := t.rounded()
		if err != nil {
			return moe.Matrix{}, err
		}
		return moe.NewMatrix(rows, cols, values)
	}
	if err := m.Validate(); err != nil {
		return moe.Matrix{}, errors.Wrapf(err, "tensor %q", t.spelling)
	}
	m.Data = io.NewSectionReader(t.place, 0, int64(m.Size()))
	return m, nil
}

// Vector reads a small tensor of the given shape, such as a norm's weight or a bias. Values mean
// what they do in a GGUF: a norm's weight is the whole factor, even in a family that transformers
// saves it less one for, and "ssm_a" is the negative rate and not its logarithm.
func (c *Checkpoint) Vector(name string, shape ...int) ([]float32, error) {
	t, err := c.tensors.shaped(name, shape...)
	if err != nil {
		return nil, err
	}
	values, err := t.floats()
	if err == nil && c.family.fromHub != nil && !c.settings.isGGUF() {
		c.family.fromHub(name, values)
	}
	return values, err
}

// floats reads and decodes a tensor. That of an absent one is nil.
func (t *tensor) floats() ([]float32, error) {
	switch {
	case t == nil:
		return nil, nil
	case t.packed:
		return nil, unsupportedType(t.spelling, "U8")
	case t.integer:
		return nil, unsupportedType(t.spelling, "I64")
	case t.double:
		return t.rounded()
	}
	raw := make([]byte, quant.Size(t.typ, t.values()))
	if _, err := t.ReadAt(raw, 0); err != nil {
		return nil, errors.Wrapf(err, "tensor %q", t.spelling)
	}
	values := make([]float32, t.values())
	quant.Decode(t.typ, values, raw)
	return values, nil
}

// ints reads a tensor of integers.
func (t *tensor) ints() ([]int, error) {
	if t.narrow {
		return readInts[int32](t)
	}
	return readInts[int64](t)
}

func readInts[T int32 | int64](t *tensor) ([]int, error) {
	stored, values := make([]T, t.values()), make([]int, t.values())
	err := binary.Read(io.NewSectionReader(t.place, 0, int64(binary.Size(stored))), le, stored)
	for i, v := range stored {
		values[i] = int(v)
	}
	return values, errors.Wrapf(err, "tensor %q", t.spelling)
}
