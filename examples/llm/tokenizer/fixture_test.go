package tokenizer

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"testing"

	"github.com/sluice/sluice/internal/format/gguf"
)

// fixtures is testdata/schemes.json, which testdata/make.py writes.
type fixtures struct {
	Texts        []string
	Vocabularies map[string]map[string]json.RawMessage
	Schemes      []struct {
		Name, Pre, Vocabulary string
		Normalizer            json.RawMessage
		PreTokenizer          json.RawMessage `json:"pre_tokenizer"`
		IDs                   [][]int
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func loadFixtures(t testing.TB) (f fixtures) {
	t.Helper()
	if err := json.Unmarshal(must(os.ReadFile("testdata/schemes.json")), &f); err != nil {
		t.Fatal(err)
	}
	return f
}

// file returns the tokenizer.json of a scheme, with fields replaced by the
// pairs of name and JSON in changes.
func (f fixtures) file(name string, changes ...string) string {
	for _, s := range f.Schemes {
		if s.Name != name {
			continue
		}
		v := f.Vocabularies[s.Vocabulary]
		fields := map[string]json.RawMessage{
			"model": v["model"], "added_tokens": v["added_tokens"], "normalizer": s.Normalizer, "pre_tokenizer": s.PreTokenizer,
		}
		for i := 0; i < len(changes); i += 2 {
			fields[changes[i]] = json.RawMessage(changes[i+1])
		}
		return string(must(json.Marshal(fields)))
	}
	panic("no scheme " + name)
}

func (f fixtures) spec(name string) (*spec, error) {
	var file tokenizerJSON
	if err := json.Unmarshal([]byte(f.file(name)), &file); err != nil {
		return nil, err
	}
	return file.spec()
}

func (f fixtures) open(name string) *Tokenizer {
	return must(must(f.spec(name)).build())
}

// metadata is what a converter makes of a byte-level scheme.
func (f fixtures) metadata(name, pre string) gguf.Metadata {
	s := must(f.spec(name))
	types := make([]int, len(s.tokens))
	for _, a := range s.added {
		s.tokens[a.id], types[a.id] = a.text, typeUserDefined
		if a.special {
			types[a.id] = typeControl
		}
	}
	return gguf.Metadata{
		ggml + "model":      gguf.String("gpt2"),
		ggml + "pre":        gguf.String(pre),
		ggml + "tokens":     gguf.List(s.tokens, gguf.String),
		ggml + "token_type": gguf.List(types, gguf.Int),
		ggml + "merges":     gguf.List(s.merges, func(m [2]string) gguf.Value { return gguf.String(m[0] + " " + m[1]) }),
	}
}

func writeFolder(t testing.TB, files map[string]string) string {
	t.Helper()
	dir := t.TempDir()
	for name, text := range files {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	return dir
}

func ggufBytes(m gguf.Metadata) []byte {
	var file bytes.Buffer
	if err := gguf.Write(&file, &gguf.Header{Metadata: m}, nil); err != nil {
		panic(err)
	}
	return file.Bytes()
}

func writeGGUF(t testing.TB, m gguf.Metadata) string {
	t.Helper()
	return filepath.Join(writeFolder(t, map[string]string{"model.gguf": string(ggufBytes(m))}), "model.gguf")
}

// id returns the one token that text is.
func (t *Tokenizer) id(text string) int {
	ids := must(t.Encode(text))
	if len(ids) != 1 {
		panic(text + " is not one token")
	}
	return ids[0]
}
