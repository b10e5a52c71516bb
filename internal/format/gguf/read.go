package gguf

import (
	"bufio"
	"io"
	"math/bits"
	"os"
	"slices"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/format/quant"
)

// ReadFile reads the header of the file at path.
func ReadFile(path string) (*Header, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, errors.WithStack(err)
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return nil, errors.WithStack(err)
	}
	h, err := Read(f, info.Size())
	return h, errors.Wrap(err, path)
}

// Read reads the header of a file of the given size, and checks that the file holds every tensor.
func Read(r io.ReaderAt, size int64) (*Header, error) {
	d := &decoder{file: r, size: size, in: bufio.NewReaderSize(io.NewSectionReader(r, 0, size), 64<<10)}
	d.signature()
	tensors, keys := d.count("tensors", MaxTensors), d.count("keys", MaxKeys)
	h := &Header{Metadata: d.metadata(keys), Tensors: d.tensors(tensors)}
	if d.err != nil {
		return nil, d.err
	}
	if err := h.place(d.at, size); err != nil {
		return nil, err
	}
	return h, nil
}

// place turns offsets within the data, which follows the header, into offsets within the file.
func (h *Header) place(headerEnd, size int64) error {
	alignment, err := h.Metadata.alignment()
	if err != nil {
		return err
	}
	start, end := alignUp(headerEnd, alignment), int64(0)
	for i := range h.Tensors {
		t := &h.Tensors[i]
		if t.Offset < 0 || t.Offset > maxValues {
			return errors.Errorf("tensor %q has the impossible offset %d", t.Name, uint64(t.Offset))
		}
		t.Offset += start
		end = max(end, t.Offset+t.Size())
	}
	if end > size {
		return errors.Errorf("the file is cut short: it has %d bytes of the %d that its tensors need", size, end)
	}
	return nil
}

// A decoder reads a header front to back. After its first error it reads only zeros.
type decoder struct {
	file     io.ReaderAt
	in       *bufio.Reader
	at, size int64
	err      error
}

func (d *decoder) fail(format string, args ...any) {
	if d.err == nil {
		d.err = errors.Errorf(format, args...)
	}
}

// fits reports whether n things of the given width can come next.
func (d *decoder) fits(n uint64, width int) bool {
	switch {
	case d.err != nil:
	case n > MaxHeaderBytes || d.at+int64(n)*int64(width) > MaxHeaderBytes:
		d.fail("the header is corrupt, or over the limit of %d bytes: it gives a length of %d at byte %d", MaxHeaderBytes, n, d.at)
	case d.at+int64(n)*int64(width) > d.size:
		d.fail("the file is cut short: it ends within its header, after %d bytes", d.size)
	}
	return d.err == nil
}

func (d *decoder) skip(n uint64, width int) {
	if d.fits(n, width) {
		skipped, err := d.in.Discard(int(n) * width)
		d.at, d.err = d.at+int64(skipped), errors.Wrap(err, "reading the header")
	}
}

var zeros [maxName]byte

// next returns n bytes, at most maxName, that are valid until the next read.
func (d *decoder) next(n int) []byte {
	if !d.fits(1, n) {
		return zeros[:n]
	}
	b, err := d.in.Peek(n)
	if err != nil {
		d.err = errors.Wrap(err, "reading the header")
		return zeros[:n]
	}
	d.skip(1, n)
	return b
}

func (d *decoder) uint32() uint32 { return le.Uint32(d.next(4)) }
func (d *decoder) uint64() uint64 { return le.Uint64(d.next(8)) }

func (d *decoder) count(what string, limit int) int {
	n := d.uint64()
	if n > uint64(limit) {
		d.fail("the header counts %d %s, and the limit is %d", n, what, limit)
		return 0
	}
	return int(n)
}

func (d *decoder) name() string { return string(d.next(d.count("bytes in a name", maxName))) }

func (d *decoder) signature() {
	if magic := d.next(len(Magic)); string(magic) != Magic {
		d.fail("not a GGUF file: it starts with %q", magic)
	}
	switch version := d.uint32(); {
	case version == 2 || version == 3:
	case bits.ReverseBytes32(version) == 3:
		d.fail("big-endian GGUF files are not supported")
	default:
		d.fail("GGUF version %d is not supported, only 2 and 3", version)
	}
}

func (d *decoder) metadata(keys int) Metadata {
	m := Metadata{}
	for i := 0; i < keys && d.err == nil; i++ {
		key := d.name()
		if m.Has(key) {
			d.fail("key %q appears twice", key)
		}
		m[key] = d.value()
	}
	return m
}

// value walks over a value to learn its length, and only then allocates for it.
func (d *decoder) value() Value {
	k := kind(d.uint32())
	start := d.at
	if d.skipValues(k, 1, 0); d.err != nil {
		return Value{}
	}
	raw := make([]byte, d.at-start)
	_, err := io.ReadFull(io.NewSectionReader(d.file, start, d.at-start), raw)
	d.err = errors.Wrap(err, "reading the header")
	return Value{k, raw}
}

func (d *decoder) skipValues(k kind, n uint64, depth int) {
	switch {
	case k >= kinds:
		d.fail("the metadata has a value of the unknown type %d at byte %d", k, d.at)
	case depth > maxNesting:
		d.fail("the metadata nests arrays more than %d deep", maxNesting)
	case k == kindString:
		for ; n > 0 && d.fits(n, widths[k]); n-- {
			d.skip(d.uint64(), 1)
		}
	case k == kindArray:
		for ; n > 0 && d.fits(n, widths[k]); n-- {
			d.skipValues(kind(d.uint32()), d.uint64(), depth+1)
		}
	default:
		d.skip(n, widths[k])
	}
}

func (d *decoder) tensors(n int) []Tensor {
	const leastBytes = 24 // of an entry
	if !d.fits(uint64(n), leastBytes) {
		return nil
	}
	tensors, seen := make([]Tensor, n), make(map[string]bool, n)
	for i := 0; i < n && d.err == nil; i++ {
		t := d.tensor()
		if seen[t.Name] {
			d.fail("tensor %q appears twice", t.Name)
		}
		tensors[i], seen[t.Name] = t, true
	}
	return tensors
}

func (d *decoder) tensor() Tensor {
	t := Tensor{Name: d.name()}
	rank := d.uint32()
	if rank > maxRank {
		d.fail("tensor %q has %d dimensions, and the limit is %d", t.Name, rank, maxRank)
		return t
	}
	t.Shape = make([]int, rank)
	for i := range slices.Backward(t.Shape) {
		t.Shape[i] = int(d.uint64())
	}
	t.Type, t.Offset = quant.Type(d.uint32()), int64(d.uint64())
	if d.err == nil {
		d.err = t.validate()
	}
	return t
}
