package tokenizer

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"unicode/utf8"

	"pgregory.net/rapid"

	"github.com/sluice/sluice/internal/format/gguf"
	"github.com/sluice/sluice/internal/testing/reference"
	"github.com/sluice/sluice/internal/testing/variant"
)

func checkIDs(t *testing.T, tok *Tokenizer, texts []string, want [][]int) {
	t.Helper()
	if len(texts) == 0 || len(texts) != len(want) {
		t.Fatalf("%d texts and %d answers", len(texts), len(want))
	}
	for i, text := range texts {
		if got, err := tok.Encode(text); err != nil || !slices.Equal(got, want[i]) {
			t.Errorf("%+q:\n got %v, %v\nwant %v", text, got, err, want[i])
		}
	}
}

func TestEverySchemeAgreesWithPythonFromBothFormats(t *testing.T) {
	f := loadFixtures(t)
	for _, s := range f.Schemes {
		t.Run(s.Name, func(t *testing.T) {
			checkIDs(t, must(Open(writeFolder(t, map[string]string{"tokenizer.json": f.file(s.Name)}))), f.Texts, s.IDs)
			if s.Pre != "" {
				checkIDs(t, must(Open(writeGGUF(t, f.metadata(s.Name, s.Pre)))), f.Texts, s.IDs)
			}
		})
	}
}

func TestGLM5NamesTheSchemeOfGLM4(t *testing.T) {
	f := loadFixtures(t)
	glm4 := must(Open(writeGGUF(t, f.metadata("glm", "glm4"))))
	var want [][]int
	for _, text := range f.Texts {
		want = append(want, must(glm4.Encode(text)))
	}
	checkIDs(t, must(Open(writeGGUF(t, f.metadata("glm", "glm5")))), f.Texts, want)
}

func TestGemmasGGUFEncodesAsItsFolderDoesAndAlwaysStartsWithBOS(t *testing.T) {
	m := variant.GGUF(t, "gemma4")
	m.Metadata[ggml+"add_bos_token"] = gguf.Bool(false)
	file, folder := must(Open(m.Save())), must(Open(reference.Path(t, "models", "gemma4", "hf")))
	for _, text := range append(loadFixtures(t).Texts, "<bos> in the<eos>on") {
		got, want := must(file.EncodePrompt(text)), must(folder.EncodePrompt(text))
		if !slices.Equal(got, want) || got[0] != 2 {
			t.Errorf("%+q:\n got %v\nwant %v, which starts with 2", text, got, want)
		}
	}
}

func TestOllamasGemmaMergesByItsListThoughItSaysLlama(t *testing.T) {
	m := variant.GGUF(t, "gemma4")
	want := must(Open(m.Save()))
	scores := make([]float32, len(must(m.Metadata.Strings(ggml+"tokens"))))
	for id := range scores {
		scores[id] = float32(id)
	}
	m.Metadata[ggml+"model"], m.Metadata[ggml+"pre"], m.Metadata[ggml+"scores"] = gguf.String("llama"), gguf.String("gemma4"), gguf.List(scores, gguf.Float)
	delete(m.Metadata, ggml+"add_space_prefix")
	got := must(Open(m.Save()))
	for _, text := range loadFixtures(t).Texts {
		checkIDs(t, got, []string{text}, [][]int{must(want.Encode(text))})
	}
}

func TestKimisFolderMergesByRank(t *testing.T) {
	var ranks strings.Builder
	for id, token := range []string{"a", "b", "c", " ", "\xe8", "\xaa", "\x9e", "bc", "ab", "\xe8\xaa", "語", "a語", "cab c", " cba"} {
		fmt.Fprintln(&ranks, base64.StdEncoding.EncodeToString([]byte(token)), id)
	}
	files := map[string]string{"tiktoken.model": ranks.String(), "tokenizer_config.json": `{"tokenizer_class": "TikTokenTokenizer",
		"added_tokens_decoder": {"16": {"content": "<|im_end|>", "special": true}}}`}
	tok := must(Open(writeFolder(t, files)))
	checkIDs(t, tok, []string{"abcab", "a語語", " cba<|im_end|>"}, [][]int{{0, 7, 8}, {0, 10, 10}, {13, 16}})
	if !slices.Equal(tok.Ends(), []int{16}) {
		t.Errorf("the end tokens are %v", tok.Ends())
	}

	files["tiktoken.model"] += "YQ== 7\n"
	_, err := Open(writeFolder(t, files))
	reference.Refused(t, err, "tiktoken.model", "line 15")
	files["tokenizer_config.json"] = `{"tokenizer_class": "Other"}`
	_, err = Open(writeFolder(t, files))
	reference.Refused(t, err, "tiktoken.model", "Other")
}

func TestPublishedVocabulariesGiveTheirPublishedIDs(t *testing.T) {
	paths := must(filepath.Glob(filepath.Join(reference.Root(t), "..", "shared", "tokenizers", "*.gguf")))
	if len(paths) == 0 {
		t.Skip("../shared/tokenizers is absent")
	}
	for _, path := range paths {
		t.Run(filepath.Base(path), func(t *testing.T) {
			texts := strings.Split(string(must(os.ReadFile(path+".inp"))), "\n__ggml_vocab_test__\n")
			var want [][]int
			for line := range strings.Lines(string(must(os.ReadFile(path + ".out")))) {
				var ids []int
				for _, field := range strings.Fields(line) {
					ids = append(ids, must(strconv.Atoi(field)))
				}
				want = append(want, ids)
			}
			tok := must(Open(path))
			checkIDs(t, tok, texts[:len(texts)-1], want)
			for i, ids := range want {
				if got := tok.Decode(ids); got != tok.normalize(texts[i]) {
					t.Errorf("%+q decodes as %+q", texts[i], got)
				}
			}
		})
	}
}

func TestGopherMoEEncodesAndDecodesItsReferences(t *testing.T) {
	var cases []struct {
		Prompt, Text string
		PromptIDs    []int `json:"prompt_ids"`
		IDs          []int
	}
	if err := json.Unmarshal(must(os.ReadFile(reference.Path(t, "models", "gopher-moe", "greedy.json"))), &cases); err != nil {
		t.Fatal(err)
	}
	for _, path := range []string{reference.Gopher(t), reference.Path(t, "models", "gopher-moe")} {
		tok := must(Open(path))
		for _, c := range cases {
			checkIDs(t, tok, []string{c.Prompt}, [][]int{c.PromptIDs})
			if got := tok.Decode(c.IDs); got != c.Text {
				t.Errorf("%s: decoded %q, want %q", path, got, c.Text)
			}
		}
	}
}

func sentencePiece() gguf.Metadata {
	tokens := []string{"<unk>", "<s>", "</s>", "▁", "a", "b", "ab", "▁a", "<", "s", ">", "<s", "<0xC3>", "<0xA9>"}
	return gguf.Metadata{
		ggml + "model":        gguf.String("llama"),
		ggml + "tokens":       gguf.List(tokens, gguf.String),
		ggml + "scores":       gguf.List([]float32{0, 0, 0, -9, -9, -9, -1, -2, -9, -9, -9, -3, 0, 0}, gguf.Float),
		ggml + "token_type":   gguf.List([]int{2, 3, 3, 1, 1, 1, 1, 1, 1, 1, 1, 1, 6, 6}, gguf.Int),
		ggml + "bos_token_id": gguf.Uint(1),
	}
}

func TestSentencePieceMergesByScoreAndFallsBackToBytes(t *testing.T) {
	tok := must(Open(writeGGUF(t, sentencePiece())))
	checkIDs(t, tok,
		[]string{"ab", "aa", " a", "é", "<s>a", "<s> a"},
		[][]int{{3, 6}, {7, 4}, {3, 7}, {3, 12, 13}, {1, 7}, {1, 7}})
	if got := must(tok.EncodeQuoted(tok.Quote("<s>"))); !slices.Equal(got, []int{3, 11, 10}) {
		t.Errorf("a quoted <s> gave %v: merging must not reach a control token", got)
	}
	if _, err := tok.Encode("c"); err == nil || !strings.Contains(err.Error(), "0x63") {
		t.Errorf("a byte without a token gave %v", err)
	}
}

func TestOnlyTheStartOfATextLosesItsAddedSpace(t *testing.T) {
	tok := must(Open(writeGGUF(t, sentencePiece())))
	if got := tok.Decode([]int{1, 7, 7}); got != "<s>a a" {
		t.Errorf("decoded %q", got)
	}
	if got := tok.NewDecoder([]int{1, 7}).Add(7); got != " a" {
		t.Errorf("continued with %q", got)
	}
}

// awkward draws text of pieces that tokenizers get wrong.
var awkward = rapid.Custom(func(t *rapid.T) string {
	pieces := []string{"a", " ", "\n", "é", "語", "🦙", "\xff", "\xe8\xaa", "\xf0", "\x00", "\ufffd", "1",
		"<", ">", "|", "<s>", "<|end|>", "<think>", "\U000F0000", "\U000F0001", "\U000F0002"}
	return strings.Join(rapid.SliceOf(rapid.SampledFrom(pieces)).Draw(t, "pieces"), "")
})

func TestAnyBytesComeBackAsTheyWere(t *testing.T) {
	f := loadFixtures(t)
	for _, name := range []string{"qwen2", "gpt-oss", "granite", "mixtral"} {
		tok := f.open(name)
		rapid.Check(t, func(t *rapid.T) {
			text := "a" + awkward.Draw(t, "text")
			if got := tok.Decode(must(tok.Encode(text))); got != text {
				t.Fatalf("%s: %+q came back as %+q", name, text, got)
			}
			quoted := must(tok.EncodeQuoted(tok.Quote(text)))
			if got := tok.Decode(quoted); got != text || slices.ContainsFunc(quoted, tok.IsControl) {
				t.Fatalf("%s: quoted, %+q gave %v, which is %+q", name, text, quoted, got)
			}
		})
	}
}

func TestQuotingChangesNoIDOfOrdinaryText(t *testing.T) {
	f := loadFixtures(t)
	for _, s := range f.Schemes {
		tok := f.open(s.Name)
		for i, text := range f.Texts {
			if got := must(tok.EncodeQuoted(tok.Quote(text))); !slices.ContainsFunc(s.IDs[i], tok.IsControl) && !slices.Equal(got, s.IDs[i]) {
				t.Errorf("%s: %+q gave %v, want %v", s.Name, text, got, s.IDs[i])
			}
		}
	}
}

func TestStreamedTextNeverSplitsACharacter(t *testing.T) {
	tok := loadFixtures(t).open("granite")
	for text, want := range map[string]string{
		"é語🦙\ufffd":          "é語🦙\ufffd",
		"a\xf0\x9f\xa6":      "a\ufffd",
		"\xf0\x9f\xa6b\xffé": "\ufffdb\ufffdé",
		"\x9f\xa6\xe8語":      "\ufffd\ufffd\ufffd語",
	} {
		decoder, got := tok.NewDecoder(nil), ""
		for _, b := range []byte(text) {
			piece := decoder.Add(int(tok.vocab.bytes[b]))
			if !utf8.ValidString(piece) {
				t.Errorf("%+q yielded %+q", text, piece)
			}
			got += piece
		}
		if got += decoder.Add(-1) + decoder.Add(1<<30) + decoder.Flush(); got != want {
			t.Errorf("%+q streamed as %+q, want %+q", text, got, want)
		}
	}
}

// unbroken holds the units of texts that make naive tokenizers quadratic.
var unbroken = []string{"ab", "B", " ", "\n ", "<", "語", "\u0301", "1"}

func TestALongTextWithoutBreaksIsEncoded(t *testing.T) {
	f := loadFixtures(t)
	for _, name := range []string{"gpt-oss", "mixtral"} {
		tok := f.open(name)
		for _, unit := range unbroken {
			text := "a" + strings.Repeat(unit, 1<<17/len(unit))
			if ids, err := tok.Encode(text); err != nil || tok.Decode(ids) != text {
				t.Errorf("%s: a run of %+q did not come back: %v", name, unit, err)
			}
		}
	}
}

func BenchmarkEncodeUnbroken(b *testing.B) {
	f := loadFixtures(b)
	for _, name := range []string{"qwen2", "gpt-oss", "mixtral"} {
		tok := f.open(name)
		for _, unit := range unbroken {
			for _, size := range []int{1 << 17, 1 << 20} {
				b.Run(fmt.Sprintf("%s/%+q/%d", name, unit, size), func(b *testing.B) {
					text := strings.Repeat(unit, size/len(unit))
					b.SetBytes(int64(len(text)))
					for b.Loop() {
						must(tok.Encode(text))
					}
				})
			}
		}
	}
}
