package safetensors_test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"io"
	"strings"
	"testing"

	"github.com/sluice/sluice/internal/format/safetensors"
	"github.com/sluice/sluice/internal/testing/reference"
)

var sampleHeader = &safetensors.Header{
	Metadata: map[string]string{"step": "7"},
	Tensors: []safetensors.Tensor{
		{Name: "b", DType: safetensors.F32, Shape: []int{2, 3}}, {Name: "a", DType: safetensors.BF16},
	},
}

func sample(t testing.TB) []byte {
	var file bytes.Buffer
	if err := safetensors.Write(&file, sampleHeader, func(t safetensors.Tensor, w io.Writer) error {
		_, err := w.Write(bytes.Repeat([]byte(t.Name), int(t.Size())))
		return err
	}); err != nil {
		t.Fatal(err)
	}
	return file.Bytes()
}

func read(file []byte) (*safetensors.Header, error) {
	return safetensors.Read(bytes.NewReader(file), int64(len(file)))
}

func withLength(text string) []byte {
	return append(binary.LittleEndian.AppendUint64(nil, uint64(len(text))), text...)
}

func TestWhatIsWrittenReadsBack(t *testing.T) {
	file := sample(t)
	h, err := read(file)
	if err != nil {
		t.Fatal(err)
	}
	var data string
	for _, x := range h.Tensors {
		data += string(file[x.Offset:][:x.Size()])
	}
	if data != "aa"+strings.Repeat("b", 24) || h.Metadata["step"] != "7" || h.Tensors[1].Offset%8 != 0 {
		t.Errorf("%+v holds %q", h, data)
	}
}

func TestWritingTooFewBytesIsAnError(t *testing.T) {
	err := safetensors.Write(io.Discard, sampleHeader, func(safetensors.Tensor, io.Writer) error { return nil })
	reference.Refused(t, err, `"b" needs 24 bytes, not 0`)
}

func TestEveryPrefixOfAFileIsCutShort(t *testing.T) {
	file := sample(t)
	for n := range file {
		_, err := read(file[:n])
		reference.Refused(t, err, "cut short")
	}
}

const empty = `{"dtype":"F32","shape":[0],"data_offsets":[0,0]}`

var badHeaders = map[string][]byte{
	"not a safetensors file": []byte("PK\x03\x04 and so on"),
	"not a JSON object":      withLength(`[]`),
	"EOF":                    withLength(`{"t":` + empty),
	"appears twice":          withLength(`{"t":` + empty + `,"t":` + empty + `}`),
	"impossible shape":       withLength(`{"t":{"dtype":"F32","shape":[-1],"data_offsets":[0,0]}}`),
	"impossible offsets":     withLength(`{"t":{"dtype":"F32","shape":[1],"data_offsets":[8,4]}}`),
	"has 4 bytes":            withLength(`{"t":{"dtype":"F32","shape":[2],"data_offsets":[0,4]}}`),
	"9 dimensions":           withLength(`{"t":{"dtype":"F32","shape":[1,1,1,1,1,1,1,1,1],"data_offsets":[0,4]}}`),
	"an entry is over":       withLength(`{"t":{"shape":[` + strings.Repeat("1,", 10_000) + `1]}}`),
	"metadata":               withLength(`{"__metadata__":{"a":1}}`),
}

func TestBadHeadersAreRefusedBeforeTheyCostMemory(t *testing.T) {
	for phrase, file := range badHeaders {
		var err error
		if n := reference.Allocated(func() { _, err = read(file) }); n > 1<<20 {
			t.Errorf("%s: allocated %d bytes", phrase, n)
		}
		reference.Refused(t, err, phrase)
	}
}

// BenchmarkLargestBadHeader reads as much as the limits allow before it meets an error.
func BenchmarkLargestBadHeader(b *testing.B) {
	var text strings.Builder
	for i := range safetensors.MaxTensors + 1 {
		fmt.Fprintf(&text, `,"%090d":{"dtype":"F32","shape":[0,1,1,1,1,1,1,1],"data_offsets":[0,0]}`, i)
	}
	file := withLength("{" + text.String()[1:] + "}")
	b.ReportAllocs()
	for b.Loop() {
		_, err := read(file)
		reference.Refused(b, err, "more than the limit")
	}
}

func FuzzRead(f *testing.F) {
	f.Add(sample(f))
	for _, file := range badHeaders {
		f.Add(file)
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
	})
}
