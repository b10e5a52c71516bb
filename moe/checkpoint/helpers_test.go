package checkpoint_test

import (
	"bytes"
	"fmt"
	"hash/crc32"
	"io"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/sluice/sluice/examples/llm"
	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/internal/testing/variant"
	"github.com/sluice/sluice/moe"
	"github.com/sluice/sluice/moe/checkpoint"
	"github.com/sluice/sluice/ops"
)

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func open(t testing.TB, path string) *checkpoint.Checkpoint {
	t.Helper()
	c, err := checkpoint.Open(path)
	check(t, err)
	t.Cleanup(func() { check(t, c.Close()) })
	return c
}

func layer(t testing.TB, c *checkpoint.Checkpoint, i int) moe.Layer {
	t.Helper()
	l, err := c.Layer(i)
	check(t, err)
	return l
}

func decoder(t testing.TB, path string) checkpoint.Decoder {
	t.Helper()
	d, err := open(t, path).Decoder()
	check(t, err)
	return d
}

func refused(t *testing.T, path string, phrases ...string) {
	t.Helper()
	_, err := checkpoint.Open(path)
	reference.Refused(t, err, phrases...)
}

// sameLayers requires that the checkpoint at path has the layers of a family's GGUF: the same
// settings and the same values, whatever their types and layout.
func sameLayers(t *testing.T, path, family string) {
	t.Helper()
	got, want := summary(t, open(t, path)), summary(t, open(t, reference.Path(t, "models", family, "model.gguf")))
	if len(got) != len(want) {
		t.Fatalf("got %q,\nwant %q", got, want)
	}
	for i := range got {
		if got[i] != want[i] {
			t.Errorf("got %s,\nwant %s", got[i], want[i])
		}
	}
}

func summary(t *testing.T, c *checkpoint.Checkpoint) (lines []string) {
	for i := range c.Layers() {
		l := layer(t, c, i)
		router := l.Router
		router.Weight = moe.Matrix{}
		lines = append(lines, fmt.Sprintf("layer %d: %+v, weight %x", i, router, matrixSum(t, l.Router.Weight)))
		if l.Experts > 0 {
			lines = append(lines, "routed "+expertSummary(t, l.FFN, l.Source, l.Hidden, l.Experts))
		}
		if s := l.Shared; s != nil {
			lines = append(lines, fmt.Sprintf("shared %s, gate %x", expertSummary(t, s.FFN, s.Source, l.Hidden, 1), matrixSum(t, s.Gate)))
		}
	}
	return lines
}

func expertSummary(t *testing.T, ffn moe.FFN, source moe.Source, hidden, experts int) string {
	var sums [moe.GateScales]uint32
	for part := range moe.GateScales {
		for expert := range experts {
			sums[part] = crc32.Update(sums[part], crc32.IEEETable, variant.Floats(partValues(t, ffn, source, hidden, expert, part)).Data)
		}
	}
	ffn.Gate, ffn.Up, ffn.Down = 0, 0, 0
	return fmt.Sprintf("%d of %+v: %x", experts, ffn, sums)
}

// partValues decodes a matrix or a bias of an expert. It reads each part in two ranges that respect no block.
func partValues(t *testing.T, ffn moe.FFN, source moe.Source, hidden, expert int, part moe.Part) []float32 {
	read := func(part moe.Part) []byte {
		raw := make([]byte, ffn.Size(hidden, part))
		cut := len(raw) * 3 / 7
		check(t, source.ReadExpert(expert, part, 0, raw[:cut]))
		check(t, source.ReadExpert(expert, part, cut, raw[cut:]))
		return raw
	}
	raw := read(part)
	if part > moe.Down || len(raw) == 0 {
		return variant.Tensor{Shape: []int{len(raw) / 4}, Data: raw}.Values()
	}
	typ, cols := []moe.Type{ffn.Gate, ffn.Up, ffn.Down}[part], []int{hidden, hidden, ffn.Width}[part]
	values, scales := make([]float32, hidden*ffn.Width), read(moe.GateScales+part)
	for row := range len(values) / cols {
		var line []byte
		if quant.Apart(typ) {
			line = scales[quant.ScaleOffset(typ, cols, row, 0):]
		}
		quant.DecodeWith(typ, values[row*cols:][:cols], raw[row*quant.Size(typ, cols):], line)
	}
	return values
}

// wantExtent requires that a part lies in a file just as it is read, or else that it has no extent.
func wantExtent(t *testing.T, l moe.Layer, expert int, part moe.Part, verbatim bool) {
	t.Helper()
	f, offset := l.Source.(moe.FileSource).Extent(expert, part)
	if (f != nil) != verbatim {
		t.Fatalf("part %d of expert %d lies in %v", part, expert, f)
	}
	if !verbatim {
		return
	}
	got, want := make([]byte, l.FFN.Size(l.Hidden, part)), make([]byte, l.FFN.Size(l.Hidden, part))
	_, err := f.ReadAt(got, offset)
	check(t, err)
	if check(t, l.Source.ReadExpert(expert, part, 0, want)); !bytes.Equal(got, want) {
		t.Errorf("part %d of expert %d is not at its extent", part, expert)
	}
}

func matrixSum(t *testing.T, m moe.Matrix) uint32 {
	if m.Data == nil {
		return 0
	}
	raw, err := io.ReadAll(io.NewSectionReader(m.Data, 0, math.MaxInt32))
	check(t, err)
	values := variant.Tensor{Type: m.Type, Shape: []int{m.Rows, m.Cols}, Data: raw}.Values()
	return crc32.ChecksumIEEE(variant.Floats(values).Data)
}

// join concatenates tensors along an axis.
func join(axis int, tensors ...variant.Tensor) variant.Tensor {
	out, outer := tensors[0], 1
	out.Shape, out.Data = slices.Clone(out.Shape), nil
	for _, n := range out.Shape[:axis] {
		outer *= n
	}
	out.Shape[axis] *= len(tensors)
	for i := range outer {
		for _, x := range tensors {
			out.Data = append(out.Data, x.Data[i*len(x.Data)/outer:][:len(x.Data)/outer]...)
		}
	}
	return out
}

// stack takes the eight tensors that a format string names, as one.
func stack(m *variant.Model, format string) variant.Tensor {
	var tensors []variant.Tensor
	for expert := range 8 {
		x := m.Take(fmt.Sprintf(format, expert))
		x.Shape = append([]int{1}, x.Shape...)
		tensors = append(tensors, x)
	}
	return join(0, tensors...)
}

// unstack is the reverse of stack.
func unstack(m *variant.Model, x variant.Tensor, format string) {
	for expert, data := range slices.Collect(slices.Chunk(x.Data, len(x.Data)/x.Shape[0])) {
		m.Tensors[fmt.Sprintf(format, expert)] = variant.Tensor{Type: x.Type, Shape: x.Shape[1:], Data: data}
	}
}

// logits returns what the model at path predicts after a prompt longer than any reference's window.
func logits(t *testing.T, path string) []float32 {
	t.Helper()
	c := open(t, path)
	rt, err := ops.NewRuntime(ops.DeviceName("cpu"), ops.Exact())
	check(t, err)
	defer func() { check(t, rt.Close()) }()
	model, err := llm.Load(rt, c, llm.Options{})
	check(t, err)
	s, err := model.NewSequence()
	check(t, err)
	defer func() { check(t, s.Close()) }()
	row, err := s.Append(t.Context(), []int{3, 14, 15, 92, 65, 35, 89, 79, 32, 38, 46, 26})
	check(t, err)
	return slices.Clone(row)
}

// sameLogits requires that the model at path gives the bits of a reference, such as "olmoe/hf".
func sameLogits(t *testing.T, path, model string) {
	t.Helper()
	if got, want := logits(t, path), logits(t, reference.Path(t, "models", model)); len(got) == 0 || !slices.Equal(got, want) {
		t.Errorf("%s gives %v, but %s gives %v", path, got[:4], model, want[:4])
	}
}

// runError returns why the model at path cannot be opened or has no decoder.
func runError(path string) error {
	c, err := checkpoint.Open(path)
	if err != nil {
		return err
	}
	defer c.Close()
	_, err = c.Decoder()
	return err
}

// renamed returns m with the name of each tensor put through a replacer of old and new pairs.
func renamed(m *variant.Model, pairs ...string) *variant.Model {
	tensors, replacer := map[string]variant.Tensor{}, strings.NewReplacer(pairs...)
	for name, x := range m.Tensors {
		tensors[replacer.Replace(name)] = x
	}
	m.Tensors = tensors
	return m
}

// put writes a file, and the folders on the way to it.
func put(t *testing.T, path string, data []byte) {
	t.Helper()
	check(t, os.MkdirAll(filepath.Dir(path), 0o755))
	check(t, os.WriteFile(path, data, 0o644))
}

func contents(t *testing.T, path string) []byte {
	t.Helper()
	data, err := os.ReadFile(path)
	check(t, err)
	return data
}
