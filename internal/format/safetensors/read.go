package safetensors

import (
	"encoding/binary"
	"encoding/json"
	"io"

	"github.com/pkg/errors"
)

const prefixBytes = 8 // the header's length

// Read reads the header of a file of the given size, and checks that the file holds every tensor.
func Read(r io.ReaderAt, size int64) (*Header, error) {
	length, err := headerLength(r, size)
	if err != nil {
		return nil, err
	}
	text := &ration{r: io.NewSectionReader(r, prefixBytes, length)}
	h, err := decode(text, prefixBytes+length)
	if text.failure != nil {
		return nil, errors.Wrap(text.failure, "reading the header")
	}
	if err != nil {
		return nil, errors.Wrap(err, "bad safetensors header")
	}
	var end int64
	for _, t := range h.Tensors {
		end = max(end, t.Offset+t.Size())
	}
	if end > size {
		return nil, errors.Errorf("the file is cut short: it has %d bytes of the %d that its tensors need", size, end)
	}
	return h, nil
}

func headerLength(r io.ReaderAt, size int64) (int64, error) {
	var length uint64
	if size >= prefixBytes {
		if err := binary.Read(io.NewSectionReader(r, 0, prefixBytes), binary.LittleEndian, &length); err != nil {
			return 0, errors.Wrap(err, "reading the header")
		}
	}
	switch {
	case length > MaxHeaderBytes:
		return 0, errors.Errorf("not a safetensors file: its header would have %d bytes, and the limit is %d", length, MaxHeaderBytes)
	case prefixBytes+int64(length) > size:
		return 0, errors.Errorf("the file is cut short: it ends within its header, after %d bytes", size)
	}
	return int64(length), nil
}

// decode reads entries one at a time, so that the first bad one ends the work.
func decode(text *ration, dataStart int64) (*Header, error) {
	h, seen, d := &Header{}, map[string]bool{}, json.NewDecoder(text)
	text.left = maxEntryBytes
	if open, err := d.Token(); err != nil {
		return nil, errors.WithStack(err)
	} else if open != json.Delim('{') {
		return nil, errors.New("it is not a JSON object")
	}
	for text.left = maxEntryBytes; d.More(); text.left = maxEntryBytes {
		key, err := d.Token()
		if err != nil {
			return nil, errors.WithStack(err)
		}
		switch name, _ := key.(string); {
		case seen[name]:
			err = errors.Errorf("%q appears twice", name)
		case name == metadataKey:
			seen[name], text.left = true, maxMetadataBytes
			err = errors.Wrap(d.Decode(&h.Metadata), "metadata")
		case len(h.Tensors) == MaxTensors:
			err = errors.Errorf("it has more than the limit of %d tensors", MaxTensors)
		default:
			seen[name] = true
			err = h.decodeTensor(d, name, dataStart)
		}
		if err != nil {
			return nil, err
		}
	}
	_, err := d.Token()
	return h, errors.WithStack(err)
}

func (h *Header) decodeTensor(d *json.Decoder, name string, dataStart int64) error {
	var e entry
	if err := d.Decode(&e); err != nil {
		return errors.Wrapf(err, "tensor %q", name)
	}
	t := Tensor{Name: name, DType: e.DType, Shape: e.Shape}
	if len(t.Shape) > maxRank {
		return errors.Errorf("tensor %q has %d dimensions, and the limit is %d", name, len(t.Shape), maxRank)
	}
	if err := t.validate(); err != nil {
		return err
	}
	if len(e.Offsets) != 2 || e.Offsets[0] < 0 || e.Offsets[1] < e.Offsets[0] || e.Offsets[1] > maxValues {
		return errors.Errorf("tensor %q has the impossible offsets %v", name, e.Offsets)
	}
	if size := e.Offsets[1] - e.Offsets[0]; widths[t.DType] > 0 && size != t.Size() {
		return errors.Errorf("tensor %q has %d bytes, but %v values of %s take %d", name, size, t.Shape, t.DType, t.Size())
	}
	t.Offset = dataStart + e.Offsets[0]
	h.Tensors = append(h.Tensors, t)
	return nil
}

// A ration lets the JSON decoder read only so far, which bounds what one entry can make it allocate.
type ration struct {
	r       io.Reader
	left    int
	failure error // of a read, which the decoder does not always pass on
}

func (r *ration) Read(b []byte) (int, error) {
	if r.left == 0 {
		return 0, errors.Errorf("an entry is over the limit of %d bytes (%d for metadata)", maxEntryBytes, maxMetadataBytes)
	}
	n, err := r.r.Read(b[:min(len(b), r.left)])
	if r.left -= n; err != nil && !errors.Is(err, io.EOF) {
		r.failure = err
	}
	return n, err
}
