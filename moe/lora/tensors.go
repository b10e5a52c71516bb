package lora

import (
	"cmp"
	"fmt"
	"hash/crc32"
	"io"
	"math"
	"os"
	"slices"
	"strings"
	"unsafe"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/format/safetensors"
	"github.com/sluice/sluice/internal/format/textfile"
	"github.com/sluice/sluice/internal/sys/disk"
	"github.com/sluice/sluice/moe/checkpoint"
)

// What Sluice adds to the metadata of a file of tensors. The checksums are in hexadecimal, one for each
// tensor in the order of their names.
const runKey, familyKey, checksumsKey = "sluice_run", "sluice_family", "sluice_crc32"

func checksum(data []byte) string { return fmt.Sprintf("%08x", crc32.ChecksumIEEE(data)) }

func asBytes(values []float32) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(values))), 4*len(values))
}

// A tensorFile is an open adapter_model.safetensors.
type tensorFile struct {
	*os.File
	*safetensors.Header
	checksums map[string]string // nil if it has none
}

func openTensors(path string) (*tensorFile, error) {
	f, err := disk.Open(path, os.O_RDONLY)
	if err != nil {
		return nil, errors.WithStack(err)
	}
	t := &tensorFile{File: f}
	if err := t.readHeader(); err != nil {
		f.Close()
		return nil, err
	}
	return t, nil
}

func (f *tensorFile) readHeader() error {
	head := make([]byte, textfile.HeadBytes)
	n, _ := f.ReadAt(head, 0) // any fault shows again below
	info, err := f.Stat()
	if err = cmp.Or(err, textfile.CheckDownload(f.Name(), head[:n])); err != nil {
		return err
	}
	if f.Header, err = safetensors.Read(f, info.Size()); err != nil {
		return errors.Wrap(err, f.Name())
	}
	slices.SortFunc(f.Tensors, func(a, b safetensors.Tensor) int { return cmp.Compare(a.Name, b.Name) })
	sums := strings.Fields(f.Metadata[checksumsKey])
	if len(sums) == 0 {
		return nil
	}
	if len(sums) != len(f.Tensors) {
		return errors.Errorf("%s is damaged: it has %d tensors, and %d in %s", f.Name(), len(f.Tensors), len(sums), checksumsKey)
	}
	f.checksums = map[string]string{}
	for i, t := range f.Tensors {
		f.checksums[t.Name] = sums[i]
	}
	return nil
}

var floatTypes = map[safetensors.DType]quant.Type{safetensors.F32: quant.F32, safetensors.F16: quant.F16, safetensors.BF16: quant.BF16}

// floats reads a matrix, which must have the given shape.
func (f *tensorFile) floats(t safetensors.Tensor, rows, cols int) ([]float32, error) {
	typ, ok := floatTypes[t.DType]
	if !ok {
		return nil, fmt.Errorf("tensor %q has type %s, which is %w", t.Name, t.DType, checkpoint.ErrUnsupported)
	}
	if !slices.Equal(t.Shape, []int{rows, cols}) {
		return nil, errors.Errorf("tensor %q has shape %v, but this model and the rank in %s call for [%d %d]: it is for another model, or another rank",
			t.Name, t.Shape, configFile, rows, cols)
	}
	raw, values := make([]byte, t.Size()), make([]float32, rows*cols)
	if _, err := io.ReadFull(io.NewSectionReader(f, t.Offset, t.Size()), raw); err != nil {
		return nil, errors.Wrapf(err, "reading tensor %q", t.Name)
	}
	if f.checksums != nil && f.checksums[t.Name] != checksum(raw) {
		return nil, errors.Errorf("it is damaged: tensor %q does not match its checksum in %s", t.Name, checksumsKey)
	}
	quant.Decode(typ, values, raw)
	return values, checkFinite(t.Name, values)
}

func checkFinite(name string, values []float32) error {
	if slices.ContainsFunc(values, func(v float32) bool { return !(math.Abs(float64(v)) <= math.MaxFloat32) }) {
		return errors.Errorf("tensor %q holds a NaN or an infinity", name)
	}
	return nil
}

// transpose returns a matrix of so many columns, transposed. PEFT's B for a layer's experts has the expert as
// its last dimension, and Sluice's as its first.
func transpose(values []float32, cols int) []float32 {
	rows, out := len(values)/cols, make([]float32, len(values))
	for i, v := range values {
		out[i%cols*rows+i/cols] = v
	}
	return out
}
