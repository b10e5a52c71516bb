// Package variant lets tests load a reference checkpoint, change it, and save it as another.
package variant

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/sluice/sluice/internal/format/gguf"
	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/format/safetensors"
	"github.com/sluice/sluice/internal/testing/reference"
)

// A Model is a whole checkpoint in memory. Its methods end the test on any error.
type Model struct {
	Metadata gguf.Metadata  // of a GGUF
	Config   map[string]any // of a Hugging Face folder
	Tensors  map[string]Tensor
	t        testing.TB
}

// A Tensor is one array of a Model.
type Tensor struct {
	Type  quant.Type
	DType safetensors.DType // in a folder, if it is not Type's name
	Shape []int
	Data  []byte
}

// Floats returns a float32 tensor.
func Floats(values []float32, shape ...int) Tensor {
	data, _ := binary.Append(nil, binary.LittleEndian, values)
	return Tensor{Type: quant.F32, Shape: shape, Data: data}
}

// Values decodes the tensor.
func (t Tensor) Values() []float32 {
	n := 1
	for _, size := range t.Shape {
		n *= size
	}
	values := make([]float32, n)
	quant.Decode(t.Type, values, t.Data)
	return values
}

// GGUF loads a family's GGUF.
func GGUF(t testing.TB, family string) *Model {
	t.Helper()
	return ReadGGUF(t, reference.Path(t, "models", family, "model.gguf"))
}

// ReadGGUF loads any whole GGUF.
func ReadGGUF(t testing.TB, path string) *Model {
	t.Helper()
	m := &Model{t: t, Tensors: map[string]Tensor{}}
	data, err := os.ReadFile(path)
	m.check(err)
	h, err := gguf.Read(bytes.NewReader(data), int64(len(data)))
	m.check(err)
	m.Metadata = h.Metadata
	for _, x := range h.Tensors {
		m.Tensors[x.Name] = Tensor{Type: x.Type, Shape: x.Shape, Data: data[x.Offset:][:x.Size():x.Size()]}
	}
	return m
}

// Hub loads a family's Hugging Face folder.
func Hub(t testing.TB, family string) *Model {
	t.Helper()
	m, dir := &Model{t: t, Tensors: map[string]Tensor{}}, reference.Path(t, "models", family, "hf")
	config, err := os.ReadFile(filepath.Join(dir, "config.json"))
	m.check(err)
	m.check(json.Unmarshal(config, &m.Config))
	entries, err := os.ReadDir(dir)
	m.check(err)
	for _, e := range entries {
		if filepath.Ext(e.Name()) != ".safetensors" {
			continue
		}
		f := reference.Open(t, filepath.Join(dir, e.Name()))
		for _, x := range f.Tensors {
			if x.DType == safetensors.BF16 {
				m.Tensors[x.Name] = Tensor{Type: quant.BF16, Shape: x.Shape, Data: f.Bytes(x.Name)}
			} else {
				m.Tensors[x.Name] = Tensor{DType: x.DType, Shape: x.Shape, Data: f.Bytes(x.Name)}
			}
		}
	}
	return m
}

// Take removes a tensor and returns it.
func (m *Model) Take(name string) Tensor {
	m.t.Helper()
	x, ok := m.Tensors[name]
	if !ok {
		m.t.Fatalf("there is no tensor %q", name)
	}
	delete(m.Tensors, name)
	return x
}

// Save writes the model to a new temporary folder, and returns the path to open.
func (m *Model) Save() string {
	m.t.Helper()
	dir, names := m.t.TempDir(), slices.Sorted(maps.Keys(m.Tensors))
	if m.Metadata != nil {
		return m.saveGGUF(filepath.Join(dir, "model.gguf"), m.Metadata, names)
	}
	config, err := json.MarshalIndent(m.Config, "", "  ")
	m.check(err)
	m.check(os.WriteFile(filepath.Join(dir, "config.json"), config, 0o644))
	var h safetensors.Header
	for _, name := range names {
		x := m.Tensors[name]
		if x.DType == "" {
			x.DType = safetensors.DType(x.Type.String())
		}
		h.Tensors = append(h.Tensors, safetensors.Tensor{Name: name, DType: x.DType, Shape: x.Shape})
	}
	var file bytes.Buffer
	m.check(safetensors.Write(&file, &h, func(t safetensors.Tensor, w io.Writer) error { return m.write(t.Name, w) }))
	m.check(os.WriteFile(filepath.Join(dir, "model.safetensors"), file.Bytes(), 0o644))
	return dir
}

// SaveSplit writes a GGUF as shards, the first of which holds no tensors, and returns their paths.
func (m *Model) SaveSplit(shards int) (paths []string) {
	m.t.Helper()
	dir, names := m.t.TempDir(), slices.Sorted(maps.Keys(m.Tensors))
	for i := range shards {
		metadata, own := maps.Clone(m.Metadata), []string(nil)
		if i > 0 {
			metadata, own = gguf.Metadata{}, names[(i-1)*len(names)/(shards-1):i*len(names)/(shards-1)]
		}
		metadata["split.no"], metadata["split.count"] = gguf.Uint(i), gguf.Uint(shards)
		paths = append(paths, m.saveGGUF(filepath.Join(dir, fmt.Sprintf("model-%05d-of-%05d.gguf", i+1, shards)), metadata, own))
	}
	return paths
}

func (m *Model) saveGGUF(path string, metadata gguf.Metadata, names []string) string {
	m.t.Helper()
	h := gguf.Header{Metadata: metadata}
	for _, name := range names {
		h.Tensors = append(h.Tensors, gguf.Tensor{Name: name, Type: m.Tensors[name].Type, Shape: m.Tensors[name].Shape})
	}
	var file bytes.Buffer
	m.check(gguf.Write(&file, &h, func(t gguf.Tensor, w io.Writer) error { return m.write(t.Name, w) }))
	m.check(os.WriteFile(path, file.Bytes(), 0o644))
	return path
}

func (m *Model) write(name string, w io.Writer) error {
	_, err := w.Write(m.Tensors[name].Data)
	return err
}

func (m *Model) check(err error) {
	m.t.Helper()
	if err != nil {
		m.t.Fatal(err)
	}
}
