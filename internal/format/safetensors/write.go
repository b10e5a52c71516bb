package safetensors

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"io"

	"github.com/pkg/errors"
)

// Write writes a file. It calls data for each of h.Tensors in turn, which must write exactly the
// tensor's Size in bytes, so no tensor need be in memory whole.
func Write(w io.Writer, h *Header, data func(t Tensor, w io.Writer) error) error {
	text, err := h.encode()
	if err != nil {
		return err
	}
	if _, err := w.Write(append(binary.LittleEndian.AppendUint64(nil, uint64(len(text))), text...)); err != nil {
		return errors.WithStack(err)
	}
	for _, t := range h.Tensors {
		var written tally
		if err := data(t, io.MultiWriter(w, &written)); err != nil {
			return errors.Wrapf(err, "writing tensor %q", t.Name)
		}
		if int64(written) != t.Size() {
			return errors.Errorf("tensor %q needs %d bytes, not %d", t.Name, t.Size(), written)
		}
	}
	return nil
}

// encode returns the header's JSON, padded so that the data starts at a multiple of 8.
func (h *Header) encode() ([]byte, error) {
	entries := make(map[string]any, len(h.Tensors)+1)
	if len(h.Metadata) > 0 {
		entries[metadataKey] = h.Metadata
	}
	var offset int64
	for _, t := range h.Tensors {
		if entries[t.Name] != nil {
			return nil, errors.Errorf("tensor %q appears twice", t.Name)
		}
		entries[t.Name] = entry{t.DType, append([]int{}, t.Shape...), []int64{offset, offset + t.Size()}}
		offset += t.Size()
	}
	text, err := json.Marshal(entries)
	return append(text, bytes.Repeat([]byte{' '}, -len(text)&7)...), errors.WithStack(err)
}

type tally int64

func (t *tally) Write(b []byte) (int, error) {
	*t += tally(len(b))
	return len(b), nil
}
