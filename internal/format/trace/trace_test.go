package trace_test

import (
	"bytes"
	"errors"
	"io"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/sluice/sluice/internal/format/trace"
)

const head = "# model=m layers=2 experts=4 topk=2\n"

var small = trace.Header{Model: "m", Layers: 2, Experts: 4, TopK: 2}

func readAll(data []byte) (trace.Header, []trace.Token, error) {
	r, err := trace.NewReader(bytes.NewReader(data))
	if err != nil {
		return trace.Header{}, nil, err
	}
	var tokens []trace.Token
	for {
		token, err := r.Next()
		if errors.Is(err, io.EOF) {
			return r.Header, tokens, nil
		}
		if err != nil {
			return r.Header, nil, err
		}
		tokens = append(tokens, trace.Token{IDs: slices.Clone(token.IDs), First: token.First})
	}
}

func writeAll(t testing.TB, h trace.Header, tokens []trace.Token) []byte {
	var out bytes.Buffer
	w := trace.NewWriter(&out, h)
	for _, token := range tokens {
		if token.First {
			_, _ = w.Break(), w.Break()
		}
		if err := w.Token(token.IDs); err != nil {
			t.Fatal(err)
		}
	}
	if err := errors.Join(w.Break(), w.Close()); err != nil {
		t.Fatal(err)
	}
	return out.Bytes()
}

var three = []trace.Token{{IDs: []int32{0, 1, 3, 2}, First: true}, {IDs: []int32{1, 2, 1, 2}}, {IDs: []int32{3, 0, 0, 1}, First: true}}

func TestWhatIsWrittenIsRead(t *testing.T) {
	h := small
	h.Model = "my\nmodel 2"
	got, tokens, err := readAll(writeAll(t, h, three))
	if h.Model = "my-model-2"; err != nil || got != h || !reflect.DeepEqual(tokens, three) {
		t.Fatalf("got %v, %v, %v", got, tokens, err)
	}
}

func TestPlainTextFromAnEditorIsRead(t *testing.T) {
	text := "\ufeff" + strings.ReplaceAll(head+"0 1 3 2\n 1 2  1 2\n\n3 0 0 1", "\n", "\r\n")
	if _, tokens, err := readAll([]byte(text)); err != nil || !reflect.DeepEqual(tokens, three) {
		t.Fatalf("got %v, %v", tokens, err)
	}
}

func badTraces(t testing.TB) map[string]string {
	zipped := writeAll(t, small, three)
	return map[string]string{
		"starts with":           "",
		`not "<html>"`:          "<html>",
		"layers, not 999999999": "# model=m layers=999999999 experts=4 topk=2",
		"a layer, not -1":       "# model=m layers=1 experts=-1 topk=2",
		"1 to 4 experts, not 5": "# model=m layers=1 experts=4 topk=5",
		"line 3 of the trace":   head + "0 1 2 3\n0 1 2\n",
		"expert 4, but":         head + "0 1 2 4\n",
		"expert 2 twice":        head + "0 1 2 2\n",
		`"x" is not`:            head + "0 1 2 x\n",
		"empty lines":           head + strings.Repeat("\n", 2000),
		"unexpected EOF":        string(zipped[:len(zipped)-10]),
	}
}

func TestABadTraceIsRefusedWithItsCause(t *testing.T) {
	traces := badTraces(t)
	traces["too long"] = head + strings.Repeat("1 ", 1<<20)
	for want, text := range traces {
		if _, _, err := readAll([]byte(text)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}

func TestTheWriterRefusesABadTokenAndGoesOn(t *testing.T) {
	var out bytes.Buffer
	w := trace.NewWriter(&out, small)
	if w.Token([]int32{0, 1, 2}) == nil || w.Token([]int32{0, 1, 2, 4}) == nil {
		t.Error("a bad token was accepted")
	}
	if err := errors.Join(w.Token(three[0].IDs), w.Close()); err != nil {
		t.Fatal(err)
	}
	if _, tokens, err := readAll(out.Bytes()); err != nil || !reflect.DeepEqual(tokens, three[:1]) {
		t.Fatalf("got %v, %v", tokens, err)
	}
}

func TestTheWriterReportsABadHeaderAndAFailedOutput(t *testing.T) {
	if w := trace.NewWriter(io.Discard, trace.Header{}); w.Token(nil) == nil || w.Close() == nil {
		t.Error("an empty header was accepted")
	}
	r, closed := io.Pipe()
	r.Close()
	if err := trace.NewWriter(closed, small).Close(); !errors.Is(err, io.ErrClosedPipe) {
		t.Errorf("got %v", err)
	}
}

func FuzzWhatIsReadSurvivesARoundTrip(f *testing.F) {
	f.Add(writeAll(f, small, three))
	f.Add([]byte(head + "0 1 2 3\n\n3 2 1 0\n"))
	for _, text := range badTraces(f) {
		f.Add([]byte(text))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		h, tokens, err := readAll(data)
		if err != nil {
			return
		}
		if _, again, err := readAll(writeAll(t, h, tokens)); err != nil || !reflect.DeepEqual(again, tokens) {
			t.Fatalf("%v came back as %v, %v", tokens, again, err)
		}
	})
}
