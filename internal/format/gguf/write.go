package gguf

import (
	"bufio"
	"io"
	"maps"
	"math"
	"slices"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/format/quant"
)

// Uint returns a 32-bit unsigned value, the type of nearly every size in a file.
func Uint(n int) Value { return Value{kindUint32, le.AppendUint32(nil, uint32(n))} }

// Int returns a 32-bit signed value.
func Int(n int) Value { return Value{kindInt32, Uint(n).raw} }

// Float returns a 32-bit floating-point value.
func Float(x float32) Value { return Value{kindFloat32, le.AppendUint32(nil, math.Float32bits(x))} }

// String returns a string value.
func String(s string) Value { return Value{kindString, appendString(nil, s)} }

// Bool returns a boolean value.
func Bool(b bool) Value {
	if b {
		return Value{kindBool, []byte{1}}
	}
	return Value{kindBool, []byte{0}}
}

// List returns an array value, as in List(tokens, String).
func List[T any](xs []T, value func(T) Value) Value {
	var zero T
	raw := le.AppendUint64(le.AppendUint32(nil, uint32(value(zero).kind)), uint64(len(xs)))
	for _, x := range xs {
		raw = append(raw, value(x).raw...)
	}
	return Value{kindArray, raw}
}

func appendString(b []byte, s string) []byte { return append(le.AppendUint64(b, uint64(len(s))), s...) }

// Write writes a version 3 file. It calls data for each of h.Tensors in turn, which must write
// exactly the tensor's Size in bytes, so no tensor need be in memory whole.
func Write(w io.Writer, h *Header, data func(t Tensor, w io.Writer) error) error {
	alignment, err := h.Metadata.alignment()
	if err != nil {
		return err
	}
	buffer := bufio.NewWriter(w)
	out := &counter{Writer: buffer}
	if _, err := out.Write(h.encode(alignment)); err != nil {
		return errors.WithStack(err)
	}
	for _, t := range h.Tensors {
		if _, err := out.Write(make([]byte, alignUp(out.n, alignment)-out.n)); err != nil {
			return errors.WithStack(err)
		}
		start := out.n
		if err := data(t, out); err != nil {
			return errors.Wrapf(err, "writing tensor %q", t.Name)
		}
		if quant.InGGUF(t.Type) && out.n-start != t.Size() {
			return errors.Errorf("tensor %q needs %d bytes, not %d", t.Name, t.Size(), out.n-start)
		}
	}
	return errors.WithStack(buffer.Flush())
}

func (h *Header) encode(alignment int64) []byte {
	b := le.AppendUint32([]byte(Magic), 3)
	b = le.AppendUint64(le.AppendUint64(b, uint64(len(h.Tensors))), uint64(len(h.Metadata)))
	for _, key := range slices.Sorted(maps.Keys(h.Metadata)) {
		v := h.Metadata[key]
		b = append(le.AppendUint32(appendString(b, key), uint32(v.kind)), v.raw...)
	}
	var offset int64
	for _, t := range h.Tensors {
		b = le.AppendUint32(appendString(b, t.Name), uint32(len(t.Shape)))
		for _, n := range slices.Backward(t.Shape) {
			b = le.AppendUint64(b, uint64(n))
		}
		b = le.AppendUint64(le.AppendUint32(b, uint32(t.Type)), uint64(offset))
		offset = alignUp(offset+t.Size(), alignment)
	}
	return b
}

type counter struct {
	io.Writer
	n int64
}

func (c *counter) Write(b []byte) (int, error) {
	n, err := c.Writer.Write(b)
	c.n += int64(n)
	return n, err
}
