// Package reference gives tests the answers in testdata, and ways to compare with them.
package reference

import (
	"bytes"
	"encoding/binary"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/sluice/sluice/internal/format/safetensors"
)

// Families names the small random models, each of which has the files that [Formats] names.
var Families = []string{
	"qwen3_moe", "qwen3_5_moe", "gpt_oss", "glm4_moe", "qwen2_moe", "mixtral", "olmoe", "granitemoe", "deepseek_v3",
	"qwen3_next", "minimax_m2", "gemma4", "qwen4_exp",
	"deepseek_v4", "glm_moe_dsa", "glm5_next",
}

// WithLayerAnswers are the Families whose answers include those of one MoE layer.
var WithLayerAnswers = slices.DeleteFunc(slices.Clone(Families), func(f string) bool { return f == "gemma4" })

// Formats names a family's two checkpoints.
var Formats = []string{"model.gguf", "hf"}

// Root returns the checkout's top folder, which a test's working directory lies in.
func Root(t testing.TB) string {
	t.Helper()
	dir, err := os.Getwd()
	if err != nil {
		t.Fatal(err)
	}
	for ; dir != filepath.Dir(dir); dir = filepath.Dir(dir) {
		if _, err := os.Stat(filepath.Join(dir, "testdata", "models")); err == nil {
			return dir
		}
	}
	t.Fatal("no folder above the working directory holds testdata/models")
	return ""
}

// Path returns the path of something in testdata.
func Path(t testing.TB, elem ...string) string {
	t.Helper()
	return filepath.Join(Root(t), "testdata", filepath.Join(elem...))
}

// Gopher returns the path of gopher-moe, the trained model.
func Gopher(t testing.TB) string {
	t.Helper()
	return filepath.Join(Root(t), "examples", "internal", "cli", "gopher-moe.gguf")
}

// File is a safetensors file, read whole. Its methods end the test if a tensor is absent or has
// another type.
type File struct {
	*safetensors.Header
	t    testing.TB
	data []byte
}

// Expected returns the answers for one of [Families], or for "gopher-moe".
func Expected(t testing.TB, model string) *File {
	t.Helper()
	return Open(t, Path(t, "models", model, "expected.safetensors"))
}

// Open reads the safetensors file at path.
func Open(t testing.TB, path string) *File {
	t.Helper()
	data, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	h, err := safetensors.Read(bytes.NewReader(data), int64(len(data)))
	if err != nil {
		t.Fatalf("%s: %v", path, err)
	}
	return &File{Header: h, t: t, data: data}
}

// Tensor returns a tensor's type and shape.
func (f *File) Tensor(name string) safetensors.Tensor {
	f.t.Helper()
	i := slices.IndexFunc(f.Tensors, func(t safetensors.Tensor) bool { return t.Name == name })
	if i < 0 {
		f.t.Fatalf("there is no tensor %q", name)
	}
	return f.Tensors[i]
}

// Bytes returns a tensor as it is stored.
func (f *File) Bytes(name string) []byte {
	f.t.Helper()
	t := f.Tensor(name)
	return f.data[t.Offset:][:t.Size():t.Size()]
}

// Floats returns a float32 tensor.
func (f *File) Floats(name string) []float32 {
	f.t.Helper()
	return values[float32, float32](f, name, safetensors.F32)
}

// Ints returns an integer tensor.
func (f *File) Ints(name string) []int {
	f.t.Helper()
	if f.Tensor(name).DType == safetensors.I64 {
		return values[int64, int](f, name, safetensors.I64)
	}
	return values[int32, int](f, name, safetensors.I32)
}

func values[Stored float32 | int32 | int64, T float32 | int](f *File, name string, want safetensors.DType) []T {
	f.t.Helper()
	if got := f.Tensor(name).DType; got != want {
		f.t.Fatalf("tensor %q is %s, not %s", name, got, want)
	}
	raw := f.Bytes(name)
	stored := make([]Stored, len(raw)/binary.Size(Stored(0)))
	if _, err := binary.Decode(raw, binary.LittleEndian, stored); err != nil {
		f.t.Fatal(err)
	}
	out := make([]T, len(stored))
	for i, x := range stored {
		out[i] = T(x)
	}
	return out
}
