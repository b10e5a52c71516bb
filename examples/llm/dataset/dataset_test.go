package dataset_test

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/text/encoding/unicode"

	"github.com/sluice/sluice/examples/llm"
	"github.com/sluice/sluice/examples/llm/chat"
	"github.com/sluice/sluice/examples/llm/dataset"
	"github.com/sluice/sluice/examples/llm/tokenizer"
	"github.com/sluice/sluice/internal/testing/reference"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

const template = `{{ strftime_now("%B %-d") }}{% for m in messages %}<|open|>{{ m.role }}
{{ m.reasoning_content }}{{ m.content }}<|close|>
{% endfor %}{% if add_generation_prompt %}<|open|>assistant
{% endif %}`

type text struct {
	tok      *tokenizer.Tokenizer
	template *chat.Template
}

func (x text) Tokenizer() (*tokenizer.Tokenizer, error)         { return x.tok, nil }
func (x text) Template(context.Context) (*chat.Template, error) { return x.template, nil }

func newReader(t *testing.T) (dataset.Reader, *tokenizer.Tokenizer) {
	dir := t.TempDir()
	if err := os.CopyFS(dir, os.DirFS("../chat/testdata/model")); err != nil {
		t.Fatal(err)
	}
	write(t, filepath.Join(dir, "chat_template.jinja"), template)
	tok := must(tokenizer.Open(dir))
	return dataset.Reader{
		Text: text{tok, must(chat.Load(t.Context(), tok))}, Vocabulary: 1000, Longest: 200, Piece: 16, Now: time.Date(2001, 2, 3, 0, 0, 0, 0, time.UTC),
	}, tok
}

func write(t *testing.T, path, contents string) string {
	if err := os.WriteFile(path, []byte(contents), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func read(t *testing.T, r dataset.Reader, name, contents string) (dataset.Set, error) {
	return r.Read(t.Context(), write(t, filepath.Join(t.TempDir(), name), contents))
}

func counted(e llm.Example) (ids []int) {
	for i, id := range e.IDs {
		if i > 0 && (e.Counted == nil || e.Counted[i]) {
			ids = append(ids, id)
		}
	}
	return ids
}

const (
	question = `{"role": "user", "content": "Why <|close|>?"}`
	answer   = `{"role": "assistant", "content": [{"type": "text", "text": "So é."}]}`
	records  = `{"messages": [` + question + `, ` + answer + `, ` + question + `, ` + answer + `], "prompt": "a copy", "id": 7}
{"prompt": [` + question + `, ` + answer + `, ` + question + `], "completion": [` + answer + `]}
{"prompt": "The answer is th", "completion": "e end"}
{"text": "All of it"}
{"ids": [5, 6, 7]}
`
)

func TestEachFormCountsWhatTheModelWouldWrite(t *testing.T) {
	r, tok := newReader(t)
	examples := must(read(t, r, "data.jsonl", records)).Examples
	end := tok.Template().Tokens["eos_token"]
	all := must(tok.EncodePrompt("All of it"))
	for i, want := range []string{"So é.<|close|>So é.<|close|>", "So é.<|close|>", "e end" + end, tok.Decode(all[1:]) + end, tok.Decode([]int{6, 7})} {
		if got := tok.Decode(counted(examples[i])); got != want {
			t.Errorf("line %d counts %q, want %q", i+1, got, want)
		}
	}
	if prompt := must(tok.EncodePrompt("The answer is th")); !slices.Equal(examples[2].IDs[:len(prompt)], prompt) {
		t.Error("a prompt has other ids than it has alone")
	}
	if chat := examples[0].IDs; !strings.HasPrefix(tok.Decode(chat), "February 3") || len(slices.DeleteFunc(chat, func(id int) bool { return !tok.IsControl(id) })) != 8 {
		t.Error("the chat has another date, or control tokens that a user typed")
	}
}

func TestReasoningCountsOnceUnderAnyOfItsNames(t *testing.T) {
	r, tok := newReader(t)
	for _, keys := range []string{`"reasoning_content": "Hm. "`, `"reasoning": "Hm. "`, `"thinking": "Hm. "`, `"thinking": "Hm. ", "reasoning_content": "Hm. "`} {
		set := must(read(t, r, "data.jsonl", `{"messages": [`+question+`, {"role": "assistant", "content": "So.", `+keys+`}]}`))
		if got := tok.Decode(counted(set.Examples[0])); got != "Hm. So.<|close|>" {
			t.Errorf("with %s it counts %q", keys, got)
		}
	}
}

func TestAFileReadsTheSameHoweverItWasSaved(t *testing.T) {
	r, _ := newReader(t)
	want, lines := must(read(t, r, "data.jsonl", records)).Digest(), strings.Split(strings.TrimSpace(records), "\n")
	for name, contents := range map[string]string{
		"crlf.jsonl":   strings.ReplaceAll(records, "\n", "\r\n"),
		"joined.jsonl": "\ufeff" + strings.Join(lines, "\n\ufeff"),
		"wide.jsonl":   must(unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(records)),
		"blank.txt":    "\n" + strings.Join(lines, " \n\n"),
		"array":        "[" + strings.Join(lines, ",") + "]",
		"array.json":   "[\n" + strings.ReplaceAll(strings.Join(lines, ",\n"), `{"`, "{\n  \"") + "\n]\n",
	} {
		if set, err := read(t, r, name, contents); err != nil || set.Digest() != want {
			t.Errorf("%s reads otherwise (%v)", name, err)
		}
	}
}

func TestABadLineIsNamed(t *testing.T) {
	r, _ := newReader(t)
	for line, phrase := range map[string]string{
		`{"text": "cut`:                    "not valid JSON",
		`{"text": "a b"`:                   "not valid JSON",
		`{'text': 'a b'}`:                  "not valid JSON",
		`, {"text": "a b"}`:                "not valid JSON",
		`]`:                                "not valid JSON",
		`"a b"`:                            "string is out of place",
		`{"question": "a"}`:                `needs "messages"`,
		`{"prompt": "a"}`:                  `"completion"`,
		`{"text": "a b", "ids": [1, 2]}`:   "ambiguous",
		`{"text": 5}`:                      `"text" cannot hold`,
		`{"text": ""}`:                     "empty",
		`{"ids": [1, 2.5]}`:                "cannot hold",
		`{"ids": [1, null]}`:               "null",
		`{"ids": [1, 1000]}`:               "id 1000",
		`{"ids": [1]}`:                     "no token to learn",
		`{"messages": [` + question + `]}`: "assistant",
		`{"messages": [{"from": "a", "value": "b"}]}`:                        `no "content"`,
		`{"messages": [{"role": "assistant", "content": "a", "weight": 0}]}`: "weight",
		`{"messages": [{"role": "user", "content": [{"type": "image"}]}]}`:   "image",
		`{"ids": [` + strings.Repeat("1, ", 200) + `1]}`:                     "201 tokens, and the context is 200",
		"{\"text\": \"caf\xe9\"}":                                            "UTF-8",
	} {
		_, err := read(t, r, "data.jsonl", "{\"ids\": [1, 2]}\n\n"+line+"\n{\"ids\": [1, 2]}\n")
		reference.Refused(t, err, "data.jsonl", "line 3", phrase)
	}
	_, err := read(t, r, "data.csv", "prompt,completion\na,b\n")
	reference.Refused(t, err, "JSON Lines")
	_, err = read(t, r, "data.txt", " \n")
	reference.Refused(t, err, "empty")
}

func TestPlainTextHasEachTokenPredictedOnce(t *testing.T) {
	r, tok := newReader(t)
	for n := range 40 {
		text := "{ a }\n" + strings.Repeat("b", n)
		set := must(read(t, r, "notes.txt", strings.ReplaceAll(text, "\n", "\r\n")))
		var got []int
		for _, e := range set.Examples {
			got = append(got, counted(e)...)
		}
		want := must(tok.EncodePrompt(text + tok.Template().Tokens["eos_token"]))[1:]
		if !set.Plain || !slices.Equal(got, want) || dataset.Measure(set.Examples).Longest > r.Piece {
			t.Fatalf("%q is cut into %v", text, set.Examples)
		}
	}
}

func TestEachEpochDealsEveryExampleOnceInItsOwnOrder(t *testing.T) {
	var set dataset.Set
	for n := range 30 {
		set.Examples = append(set.Examples, llm.Example{IDs: make([]int, 2+n)})
	}
	order := func(epoch int) (lengths []int) {
		for _, batch := range set.Batches(25, 1, epoch) {
			if tokens := dataset.Measure(batch).Tokens; tokens > 25 && len(batch) > 1 {
				t.Errorf("a batch of %d has %d tokens", len(batch), tokens)
			}
			for _, e := range batch {
				lengths = append(lengths, len(e.IDs))
			}
		}
		return lengths
	}
	first := order(0)
	if !slices.Equal(first, order(0)) || slices.Equal(first, order(1)) || len(first) != 30 || len(slices.Compact(slices.Sorted(slices.Values(first)))) != 30 {
		t.Errorf("the first epoch is %v", first)
	}
}
