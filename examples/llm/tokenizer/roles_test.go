package tokenizer

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/sluice/sluice/internal/format/gguf"
)

const typeNormal = 1

type typedToken struct {
	text string
	kind int
}

// bothFormats writes one model twice. Its first 256 tokens are the bytes, the next two "[i" and "[i]",
// and those from firstExtra on are extra. eos is the id that it declares to end a text.
func bothFormats(t *testing.T, template string, eos int, extra ...typedToken) map[string]*Tokenizer {
	t.Helper()
	var all []typedToken
	for _, r := range runeOfByte {
		all = append(all, typedToken{string(r), typeNormal})
	}
	all = slices.Concat(all, []typedToken{{"[i", typeNormal}, {"[i]", typeNormal}}, extra)
	merges, vocab, added := []string{"[ i", "[i ]"}, map[string]int{}, []addedJSON{}
	for id, token := range all {
		switch {
		case token.kind == typeUnused || strings.HasPrefix(token.text, "[PAD"):
		case token.kind == typeNormal:
			vocab[token.text] = id
		default:
			added = append(added, addedJSON{ID: idJSON(id), Content: token.text, Special: token.kind == typeControl})
		}
	}
	return map[string]*Tokenizer{
		"folder": must(Open(writeFolder(t, map[string]string{
			tokenizerFile: fmt.Sprintf(`{"pre_tokenizer": {"type": "ByteLevel"}, "added_tokens": %s, "model": {"vocab": %s, "merges": %s}}`,
				must(json.Marshal(added)), must(json.Marshal(vocab)), must(json.Marshal(merges))),
			templateFile: template, "config.json": fmt.Sprintf(`{"eos_token_id": %d}`, eos),
		}))),
		"GGUF": must(Open(writeGGUF(t, gguf.Metadata{
			ggml + "model": gguf.String("gpt2"), ggml + "pre": gguf.String("gpt-2"), ggml + "merges": gguf.List(merges, gguf.String),
			ggml + "tokens":       gguf.List(all, func(t typedToken) gguf.Value { return gguf.String(t.text) }),
			ggml + "token_type":   gguf.List(all, func(t typedToken) gguf.Value { return gguf.Int(t.kind) }),
			ggml + "eos_token_id": gguf.Uint(eos), "tokenizer.chat_template": gguf.String(template),
		}))),
	}
}

const firstExtra = 258

func TestBothFormatsGiveATokenTheSameRole(t *testing.T) {
	const text, control, end, filler = "text", "control", "end", "filler"
	for _, c := range []struct {
		token             typedToken
		declared, written bool // as the end of a text; by the template
		want              string
	}{
		{typedToken{"<|im_end|>", typeControl}, false, false, end},
		{typedToken{"<|im_end|>", typeUserDefined}, false, false, end},
		{typedToken{"<|im_end|>", typeNormal}, false, true, end},
		{typedToken{"<|stop|>", typeNormal}, true, false, end},
		{typedToken{"STOP", typeUserDefined}, true, false, end},
		{typedToken{"</s>", typeControl}, false, false, end},
		{typedToken{"</s>", typeUserDefined}, false, false, control},
		{typedToken{"</s>", typeUserDefined}, false, true, end},
		{typedToken{"</s>", typeNormal}, false, false, text},
		{typedToken{"<|user|>", typeControl}, false, true, control},
		{typedToken{"<|im_start|>", typeNormal}, false, true, control},
		{typedToken{"[/INST]", typeNormal}, false, true, control},
		{typedToken{"<｜User｜>", typeNormal}, false, true, control},
		{typedToken{"user", typeNormal}, false, true, text},
		{typedToken{"<spare>", typeUnused}, false, false, filler},
		{typedToken{"[PAD258]", typeUnused}, false, false, filler},
		{typedToken{"[PAD258]", typeUserDefined}, false, false, filler},
		{typedToken{"[PAD258]", typeNormal}, false, false, filler},
	} {
		template, eos := "{{ messages[i] }}", int('\n')
		if c.written {
			template += "{{ '" + c.token.text + "' }}"
		}
		if c.declared {
			eos = firstExtra
		}
		for format, tok := range bothFormats(t, template, eos, c.token) {
			got := text
			switch {
			case slices.Contains(tok.Ends(), firstExtra):
				got = end
			case tok.IsControl(firstExtra):
				got = control
			case tok.Decode([]int{firstExtra}) == "":
				got = filler
			}
			whole := slices.Equal(must(tok.Encode(c.token.text)), []int{firstExtra})
			typed := slices.Contains(must(tok.EncodeQuoted(tok.Quote(c.token.text))), firstExtra)
			if got != c.want || whole != (got == end || got == control) || typed {
				t.Errorf("%s: %+v is %s; it encodes to its id: %v, and when quoted: %v", format, c, got, whole, typed)
			}
			if tok.IsControl(firstExtra-1) || tok.IsControl('\n') {
				t.Errorf("%s: ordinary text became a control token", format)
			}
		}
	}
}

func TestAnUnusedTokenThatTheTemplateWritesIsInUse(t *testing.T) {
	if tok := bothFormats(t, "<turn>", 0, typedToken{"<turn>", typeUnused})["GGUF"]; tok.id("<turn>") != firstExtra || !tok.IsControl(firstExtra) {
		t.Error("it is no control token")
	}
}

func TestGLMEndsATurnByOpeningTheNext(t *testing.T) {
	tokens := []typedToken{{"<|user|>", typeControl}, {"<|observation|>", typeControl}, {"<|assistant|>", typeControl}}
	for format, tok := range bothFormats(t, "", 0, tokens...) {
		if got := tok.Ends(); !slices.Equal(got, []int{0, firstExtra, firstExtra + 1}) {
			t.Errorf("%s: the ends are %v", format, got)
		}
	}
}

func TestAPromptHasOneBOSWhetherOrNotItSpellsIt(t *testing.T) {
	m := sentencePiece()
	for _, kind := range []int{typeControl, typeNormal} {
		m[ggml+"token_type"] = gguf.List([]int{2, kind, 3, 1, 1, 1, 1, 1, 1, 1, 1, 1, 6, 6}, gguf.Int)
		tok := must(Open(writeGGUF(t, m)))
		for text, want := range map[string][]int{"": {1}, "a": {1, 7}, "<s>a": {1, 7}, "<s> a": {1, 7}, "a<s>": {1, 7, 1}} {
			if got := must(tok.EncodePrompt(text)); !slices.Equal(got, want) {
				t.Errorf("with a BOS of type %d, %q gave %v, want %v", kind, text, got, want)
			}
		}
	}
}

func TestOllamasGPTOSSHasItsSchemeAndEveryEnd(t *testing.T) {
	f := loadFixtures(t)
	m := f.metadata("qwen2", "gpt-4o")
	want := must(Open(writeGGUF(t, m)))
	m["general.architecture"], m[ggml+"pre"], m[ggml+"eos_token_ids"] = gguf.String("gptoss"), gguf.String("default"), gguf.List([]int{5, 6}, gguf.Int)
	got := must(Open(writeGGUF(t, m)))
	for _, text := range f.Texts {
		checkIDs(t, got, []string{text}, [][]int{must(want.Encode(text))})
	}
	if !slices.Equal(got.Ends(), append([]int{5, 6}, want.Ends()...)) {
		t.Errorf("the ends are %v", got.Ends())
	}
}
