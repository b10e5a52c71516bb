package gguf

import (
	"bytes"
	"io"
	"reflect"
	"slices"
	"strconv"
	"testing"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/format/quant"
	"github.com/sluice/sluice/internal/testing/reference"
)

func sample(t testing.TB, alignment int) []byte {
	h := &Header{
		Metadata: Metadata{
			alignmentKey: Uint(alignment), "n": Int(-3), "x": Float(0.5), "yes": Bool(true), "name": String("é"),
			"words": List([]string{"a", "", "bc"}, String), "ids": List([]int{1, 2}, Int),
		},
		Tensors: []Tensor{{Name: "a", Type: quant.F16, Shape: []int{3}}, {Name: "b", Type: quant.Q8_0, Shape: []int{2, 32}}},
	}
	var file bytes.Buffer
	if err := Write(&file, h, func(t Tensor, w io.Writer) error {
		_, err := w.Write(bytes.Repeat([]byte(t.Name), int(t.Size())))
		return err
	}); err != nil {
		t.Fatal(err)
	}
	return file.Bytes()
}

func read(file []byte) (*Header, error) { return Read(bytes.NewReader(file), int64(len(file))) }

func expect[T any](t *testing.T, get func(string) (T, error), key string, want T) {
	t.Helper()
	if got, err := get(key); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("%s is %v (%v), want %v", key, got, err, want)
	}
}

func TestWhatIsWrittenReadsBackAtAnyAlignment(t *testing.T) {
	for _, alignment := range []int{1, 8, 24, 4096} {
		file := sample(t, alignment)
		h, err := read(file)
		if err != nil {
			t.Fatal(err)
		}
		for _, x := range h.Tensors {
			if x.Offset%int64(alignment) != 0 || bytes.Count(file[x.Offset:][:x.Size()], []byte(x.Name)) != int(x.Size()) {
				t.Errorf("at alignment %d, %+v is not where its bytes are", alignment, x)
			}
		}
		m := h.Metadata
		expect(t, m.Int, "n", -3)
		expect(t, m.Float, "n", -3)
		expect(t, m.Float, "x", 0.5)
		expect(t, m.Bool, "yes", true)
		expect(t, m.String, "name", "é")
		expect(t, m.Strings, "words", []string{"a", "", "bc"})
		expect(t, m.Ints, "ids", []int{1, 2})
		expect(t, m.Floats, "x", []float64{0.5})
		expect(t, m.Bools, "yes", []bool{true})
	}
}

func TestAFileFromLlamaCppReads(t *testing.T) {
	h, err := ReadFile(reference.Gopher(t))
	if err != nil {
		t.Fatal(err)
	}
	expect(t, h.Metadata.Int, "qwen3moe.expert_count", 12)
	i := slices.IndexFunc(h.Tensors, func(t Tensor) bool { return t.Name == "output.weight" })
	_, tokens, _ := h.Metadata["tokenizer.ggml.tokens"].elements()
	if x := h.Tensors[i]; x.Type != quant.Q6_K || !slices.Equal(x.Shape, []int{2048, 256}) || tokens != 2048 {
		t.Errorf("the output is %+v, with %d tokens", x, tokens)
	}
}

func TestAnAbsentKeyDiffersFromOneOfAnotherType(t *testing.T) {
	m := Metadata{"name": String("x")}
	if _, err := m.Int("size"); !errors.Is(err, ErrNoKey) {
		t.Errorf("an absent key gives %v", err)
	}
	_, err := m.Ints("name")
	reference.Refused(t, err, "name", "integers")
}

func TestEveryPrefixOfAFileIsCutShort(t *testing.T) {
	file := sample(t, 32)
	for n := range file {
		_, err := read(file[:n])
		reference.Refused(t, err, "cut short")
	}
}

// header returns the start of a file, followed by strings as names, and numbers by their width.
func header(tensors, keys uint64, fields ...any) []byte {
	b := le.AppendUint64(le.AppendUint64(le.AppendUint32([]byte(Magic), 3), tensors), keys)
	for _, field := range fields {
		switch x := field.(type) {
		case string:
			b = appendString(b, x)
		case kind:
			b = le.AppendUint32(b, uint32(x))
		case uint32:
			b = le.AppendUint32(b, x)
		case int:
			b = le.AppendUint64(b, uint64(x))
		}
	}
	return b
}

var badHeaders = map[string][]byte{
	"not a GGUF":               []byte("PK\x03\x04"),
	"version 1":                []byte("GGUF\x01\x00\x00\x00"),
	"big-endian":               []byte("GGUF\x00\x00\x00\x03"),
	"tensors, and the limit":   header(1<<60, 0),
	"keys, and the limit":      header(0, 1<<60),
	"bytes in a name":          header(0, 1, 1<<40),
	"length of 1099511627776":  header(0, 1, "k", kindString, 1<<40),
	"length of 60000000":       header(0, 1, "k", kindArray, kindString, 60_000_000),
	"unknown type 99":          header(0, 1, "k", kind(99)),
	"nests arrays":             header(0, 1, "k", kindArray, kindArray, 1, kindArray, 1, kindArray, 1, kindArray, 1, kindArray, 1),
	`key "k" appears twice`:    header(0, 2, "k", kindUint64, 1, "k", kindUint64, 1),
	"alignment, 0":             header(0, 1, alignmentKey, kindUint64, 0),
	"9 dimensions":             header(1, 0, "t", uint32(9)),
	"impossible shape":         header(1, 0, "t", uint32(2), 1<<40, 1<<40, uint32(0), 0),
	"impossible offset":        header(1, 0, "t", uint32(1), 1, uint32(0), -8),
	"not whole Q4_K blocks":    header(1, 0, "t", uint32(1), 640, uint32(quant.Q4_K), 0),
	`tensor "t" appears twice`: header(2, 0, "t", uint32(0), uint32(0), 0, "t", uint32(0), uint32(0), 0),
}

// padded poses as a huge file that is all zeros after its start.
type padded []byte

func (p padded) ReadAt(b []byte, at int64) (int, error) {
	clear(b)
	copy(b, p[min(at, int64(len(p))):])
	return len(b), nil
}

func TestBadHeadersAreRefusedBeforeTheyCostMemory(t *testing.T) {
	for phrase, start := range badHeaders {
		var err error
		if n := reference.Allocated(func() { _, err = Read(padded(start), 1<<40) }); n > 1<<20 {
			t.Errorf("%s: allocated %d bytes", phrase, n)
		}
		reference.Refused(t, err, phrase)
	}
}

// BenchmarkLargestBadHeader reads as much as the limits allow before it meets an error.
func BenchmarkLargestBadHeader(b *testing.B) {
	var tensors []any
	for i := range MaxTensors - 1 {
		tensors = append(tensors, strconv.Itoa(i)+string(make([]byte, 180)), uint32(4), 1, 1, 1, 1, uint32(0), 0)
	}
	for name, start := range map[string][]byte{
		"strings": header(0, 3, "k", kindArray, kindString, MaxHeaderBytes/8-10),
		"tensors": header(MaxTensors, 0, append(tensors, "t", uint32(9))...),
	} {
		b.Run(name, func(b *testing.B) {
			b.ReportAllocs()
			for b.Loop() {
				_, err := Read(padded(start), 1<<40)
				reference.Refused(b, err)
			}
		})
	}
}

func FuzzRead(f *testing.F) {
	f.Add(sample(f, 8))
	for _, start := range badHeaders {
		f.Add(start)
	}
	f.Fuzz(func(t *testing.T, file []byte) {
		h, err := read(file)
		if err != nil {
			return
		}
		for _, x := range h.Tensors {
			if x.Offset < 0 || x.Size() < 0 || x.Offset+x.Size() > int64(len(file)) {
				t.Errorf("%+v is outside a file of %d bytes", x, len(file))
			}
		}
		for key := range h.Metadata {
			words, _ := h.Metadata.Strings(key)
			numbers, _ := h.Metadata.Floats(key)
			flags, _ := h.Metadata.Bools(key)
			_, entries, _ := h.Metadata[key].elements()
			if n := len(words) + len(numbers) + len(flags); n != 0 && n != entries {
				t.Errorf("%q decodes to %d values of %d", key, n, entries)
			}
		}
	})
}
