package tokenizer

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/internal/format/gguf"
	"github.com/sluice/sluice/internal/testing/needs"
)

func TestAFolderGivesItsStartEndsAndTemplate(t *testing.T) {
	f := loadFixtures(t)
	bos := f.open("qwen2").id("<s>")
	files := map[string]string{
		"tokenizer.json": f.file("qwen2", "post_processor", fmt.Sprintf(`{"type": "Sequence", "processors": [{"type": "ByteLevel"},
			{"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}, {"SpecialToken": {"id": "</s>"}}],
			"special_tokens": {"<s>": {"ids": [%d]}}}]}`, bos)),
		"generation_config.json": `{"eos_token_id": [7, 8.0]}`,
		"config.json":            `{"eos_token_id": null, "text_config": {"eos_token_id": 9}}`,
		"tokenizer_config.json": `{"bos_token": {"content": "<s>"}, "eos_token": "<|late|>", "pad_token": null, "_bos_token": "a",
			"added_tokens_decoder": {"900": {"content": "<|late|>", "special": true}},
			"chat_template": [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]}`,
	}
	tok := must(Open(writeFolder(t, files)))
	if !slices.Equal(tok.Start(), []int{bos}) || !slices.Equal(tok.Ends(), []int{7, 8, 9, tok.id("</s>"), 900}) || tok.id("<|late|>") != 900 {
		t.Errorf("start %v, ends %v", tok.Start(), tok.Ends())
	}
	if got := tok.Template(); got.Source != "plain" || !maps.Equal(got.Tokens, map[string]string{"bos_token": "<s>", "eos_token": "<|late|>"}) {
		t.Errorf("template %+v", got)
	}
	files["chat_template.jinja"] = "\ufefffrom the file"
	if got := must(Open(writeFolder(t, files))).Template().Source; got != "from the file" {
		t.Errorf("template %q", got)
	}
}

func TestAGGUFGivesItsStartEndsAndTemplate(t *testing.T) {
	m := sentencePiece()
	m[ggml+"eot_token_id"], m["tokenizer.chat_template"] = gguf.Uint(5), gguf.String("hi")
	tok := must(Open(writeGGUF(t, m)))
	if !slices.Equal(tok.Start(), []int{1}) || !slices.Equal(tok.Ends(), []int{2, 5}) {
		t.Errorf("start %v, ends %v", tok.Start(), tok.Ends())
	}
	if got := tok.Template(); got.Source != "hi" || got.Tokens["bos_token"] != "<s>" {
		t.Errorf("template %+v", got)
	}
	m[ggml+"add_bos_token"] = gguf.Bool(false)
	if got := must(Open(writeGGUF(t, m))).Start(); len(got) != 0 {
		t.Errorf("start %v without add_bos_token", got)
	}
	m[ggml+"model"] = gguf.String("t5")
	if got := must(EndTokens(writeGGUF(t, m))); !slices.Equal(got, []int{5}) {
		t.Errorf("an unsupported tokenizer's ends are %v", got)
	}
}

func TestJSONSavedAnotherWayGivesTheSameTokenizer(t *testing.T) {
	f := loadFixtures(t)
	file := f.file("qwen2")
	var indented bytes.Buffer
	if err := json.Indent(&indented, []byte(file), "", "\t"); err != nil {
		t.Fatal(err)
	}
	var generic map[string]any
	if err := json.Unmarshal([]byte(file), &generic); err != nil {
		t.Fatal(err)
	}
	for name, text := range map[string]string{
		"BOM":         "\ufeff" + file,
		"CRLF":        strings.ReplaceAll(indented.String(), "\n", "\r\n"),
		"sorted keys": string(must(json.Marshal(generic))),
		"nulls":       strings.NewReplacer(`"lstrip":false`, `"lstrip":null`, `"invert":false`, `"invert":null`).Replace(f.file("qwen2", "post_processor", "null")),
		"floats":      strings.Replace(file, `"!":0,`, `"!":0e0,`, 1),
	} {
		t.Run(name, func(t *testing.T) {
			if text == file {
				t.Fatal("the variant is the original")
			}
			dir := writeFolder(t, map[string]string{
				"tokenizer.json":        text,
				"config.json":           "\ufeff{\"text_config\": null}\r\n",
				"tokenizer_config.json": `{"chat_template": null, "eos_token": null, "added_tokens_decoder": null, "additional_special_tokens": null}`,
			})
			checkIDs(t, must(Open(dir+"/")), f.Texts, f.Schemes[0].IDs)
		})
	}
}

type refusal struct {
	key, value, want string
	unsupported      bool
}

func (r refusal) check(t *testing.T, path string) {
	t.Helper()
	_, err := Open(path)
	if err == nil || !strings.Contains(err.Error(), r.want) || errors.Is(err, ErrUnsupported) != r.unsupported {
		t.Errorf("%s %s: got %v, want an error with %q", r.key, r.value, err, r.want)
	}
}

var badJSON = []refusal{
	{"model", `{"vocab": [["a", 0.5]], "type": "Unigram"}`, "Unigram", true},
	{"model", `{"vocab": [["a", 0.5]]}`, "Unigram", true},
	{"model", `{"type": "WordPiece", "vocab": {"a": 0}}`, "WordPiece", true},
	{"model", `{"type": "BPE", "vocab": {"a": 0}, "end_of_word_suffix": "</w>"}`, "end_of_word_suffix", true},
	{"normalizer", `{"type": "Precompiled"}`, "Precompiled", true},
	{"pre_tokenizer", `{"type": "Whitespace"}`, "Whitespace", true},
	{"pre_tokenizer", `{"type": "Split", "pattern": {"Regex": "("}, "behavior": "Isolated"}`, `pattern "("`, true},
	{"pre_tokenizer", `{"type": "Split", "pattern": {"String": " "}, "behavior": "Contiguous"}`, "Contiguous", true},
	{"pre_tokenizer", `null`, "neither ByteLevel nor byte_fallback", true},
	{"post_processor", `{"type": "BertProcessing"}`, "BertProcessing", true},
	{"post_processor", `{"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "x"}}], "special_tokens": {"x": {"ids": [9999]}}}`, "start token 9999", false},
	{"model", `null`, "model.vocab", false},
	{"model", `{"vocab": {"a": 2000000000}}`, "id 2000000000", false},
	{"model", `{"vocab": {"a": 0.5}}`, "not a token id", false},
	{"model", `{"vocab": {"a": 0, "b": 0}}`, "both have id 0", false},
	{"model", `{"vocab": {"a": 0}, "merges": ["a a"]}`, "merge 0", false},
	{"model", `{"vocab": {"a": 0}, "merges": ["aa"]}`, "not two tokens", false},
	{"model", `{"vocab": {"a": 0}, "merges": [["a"]]}`, "not two tokens", false},
	{"model", `{"vocab": {"a": 0}, "merges": [["a", "a", "a"]]}`, "not two tokens", false},
	{"model", `{"vocab": {"a": 0}, "merges": [["a", 7]]}`, "not two tokens", false},
	{"model", `{"vocab": {"a": 0}, "merges": {}}`, "model.merges", false},
	{"added_tokens", `[{"id": -4, "content": "x"}]`, "id -4", false},
	{"added_tokens", `[{"id": 700, "content": "` + strings.Repeat("x", 2000) + `"}]`, "2000 bytes", false},
}

func TestABadOrUnknownTokenizerJSONIsRefusedByName(t *testing.T) {
	f := loadFixtures(t)
	for _, r := range badJSON {
		r.check(t, writeFolder(t, map[string]string{"tokenizer.json": f.file("qwen2", r.key, r.value)}))
	}
	refusal{want: "tokenizer.json"}.check(t, t.TempDir())
	refusal{want: "generation_config.json"}.check(t, writeFolder(t, map[string]string{"tokenizer.json": f.file("qwen2"), "generation_config.json": "{"}))
}

func TestAFileThatIsTooLargeOrNeverEndsIsRefused(t *testing.T) {
	needs.Symlinks(t)
	large, endless := writeFolder(t, map[string]string{tokenizerFile: "{}"}), t.TempDir()
	if err := cmp.Or(os.Truncate(filepath.Join(large, tokenizerFile), maxTokenizerBytes+1), os.Symlink("/dev/zero", filepath.Join(endless, tokenizerFile))); err != nil {
		t.Fatal(err)
	}
	refusal{want: "tokenizer.json has 67108865 bytes, over the limit"}.check(t, large)
	refusal{want: "tokenizer.json is not a regular file"}.check(t, endless)
}

func TestATokenizerJSONCutAnywhereIsNotValidJSON(t *testing.T) {
	const file = `{"model": {"vocab": {"a": 1, "aa": 10}, "merges": [["a", "a"], "a a"]}}`
	for n := 1; n < len(file); n++ {
		refusal{value: file[:n], want: "not valid JSON at line 1"}.check(t, writeFolder(t, map[string]string{tokenizerFile: file[:n]}))
	}
}

func TestABadOrUnknownGGUFTokenizerIsRefusedByName(t *testing.T) {
	f := loadFixtures(t)
	for _, r := range []refusal{
		{"model", "bert", `"bert"`, true},
		{"pre", "tekken", `"tekken"`, true},
		{"merges", "x nowhere", "merge 0", false},
		{"tokens", "one", "for 1 tokens", false},
		{"eos_token_id", "two", "eos_token_id", false},
		{"add_bos_token", "yes", "add_bos_token", false},
	} {
		m := f.metadata("qwen2", "qwen2")
		m[ggml+r.key] = gguf.String(r.value)
		r.check(t, writeGGUF(t, m))
	}
	refusal{want: "tokenizer.ggml.model"}.check(t, writeGGUF(t, gguf.Metadata{}))
}

// exercise uses whatever a fuzzed file has built: none of it may panic.
func exercise(t *testing.T, s *spec, err error) {
	if err != nil {
		return
	}
	tok, err := s.build()
	if err != nil {
		return
	}
	const text = "ab a<s>é\xff 12\n"
	plain, _ := tok.Encode(text)
	quoted, _ := tok.EncodeQuoted(tok.Quote(text))
	for _, id := range slices.Concat(plain, quoted, tok.Start()) {
		if id < 0 || id >= len(s.tokens) {
			t.Errorf("id %d is outside the vocabulary of %d", id, len(s.tokens))
		}
	}
	tok.Decode(slices.Concat(plain, tok.Ends()))
}

func FuzzFolder(f *testing.F) {
	const config = `{"eos_token": {"content": "b"}, "added_tokens_decoder": {"9": {"content": "é", "lstrip": true}}, "chat_template": "x"}`
	const small = `{"vocab": {"a": 0, "b": 1, "ab": 2, "▁": 3}, "merges": [["a", "b"]], "byte_fallback": true}`
	all := loadFixtures(f)
	for _, s := range all.Schemes {
		f.Add(all.file(s.Name, "model", small, "added_tokens", `[{"id": 4, "content": "<s>"}]`), config)
	}
	for _, r := range badJSON {
		f.Add(all.file("granite", "model", small, "added_tokens", "[]", r.key, r.value), "null")
	}
	f.Add(all.file("mixtral"), config)
	f.Fuzz(func(t *testing.T, file, config string) {
		s, err := readFolder(writeFolder(t, map[string]string{tokenizerFile: file, "tokenizer_config.json": config}))
		exercise(t, s, err)
	})
}

func FuzzGGUF(f *testing.F) {
	f.Add(ggufBytes(sentencePiece()))
	f.Add(ggufBytes(loadFixtures(f).metadata("glm", "glm4")))
	f.Fuzz(func(t *testing.T, file []byte) {
		if header, err := gguf.Read(bytes.NewReader(file), int64(len(file))); err == nil {
			s, err := parseMetadata(header.Metadata)
			exercise(t, s, err)
		}
	})
}

// BenchmarkOpen reads a vocabulary of the size of Qwen's.
func BenchmarkOpen(b *testing.B) {
	const size = 152_000
	var tokens, merges []string
	for _, r := range runeOfByte {
		tokens = append(tokens, string(r))
	}
	for i := 0; len(tokens) < size; i++ {
		left, right := tokens[i/50], tokens['A'+i%50]
		tokens, merges = append(tokens, left+right), append(merges, left+" "+right)
	}
	vocab := map[string]int{}
	for id, token := range tokens {
		vocab[token] = id
	}
	file := fmt.Sprintf(`{"pre_tokenizer": {"type": "ByteLevel"}, "model": {"vocab": %s, "merges": %s}}`, must(json.Marshal(vocab)), must(json.Marshal(merges)))
	for name, path := range map[string]string{
		"folder": writeFolder(b, map[string]string{"tokenizer.json": file}),
		"gguf": writeGGUF(b, gguf.Metadata{
			ggml + "model": gguf.String("gpt2"), ggml + "pre": gguf.String("qwen2"),
			ggml + "tokens": gguf.List(tokens, gguf.String), ggml + "merges": gguf.List(merges, gguf.String),
		}),
	} {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				must(Open(path))
			}
		})
	}
}
