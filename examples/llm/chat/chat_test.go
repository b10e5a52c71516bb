package chat_test

import (
	"context"
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/pkg/errors"
	"pgregory.net/rapid"

	"github.com/sluice/sluice/examples/llm/chat"
	"github.com/sluice/sluice/examples/llm/tokenizer"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func template(name string) string {
	return string(must(os.ReadFile(filepath.Join("testdata", "templates", name))))
}

// model returns the test tokenizer with the given template, and more control tokens.
func model(t testing.TB, source string, tokens ...string) *tokenizer.Tokenizer {
	return folder(t, "chat_template.jinja", source, tokens...)
}

// folder returns the test tokenizer with one more file.
func folder(t testing.TB, name, text string, tokens ...string) *tokenizer.Tokenizer {
	t.Helper()
	added := map[int]map[string]string{}
	for i, token := range tokens {
		added[400+i] = map[string]string{"content": token}
	}
	dir := t.TempDir()
	for name, data := range map[string][]byte{
		name:                    []byte(text),
		"tokenizer.json":        must(os.ReadFile("testdata/model/tokenizer.json")),
		"tokenizer_config.json": must(json.Marshal(map[string]any{"bos_token": "<s>", "eos_token": "</s>", "added_tokens_decoder": added})),
	} {
		if err := os.WriteFile(filepath.Join(dir, name), data, 0o600); err != nil {
			t.Fatal(err)
		}
	}
	return must(tokenizer.Open(dir))
}

// converse plays user and assistant in turn, and returns the last prompt.
func converse(s speaker, system string, turns ...string) chat.Prompt {
	var r chat.Request
	if system != "" {
		r.Messages = []chat.Message{{Role: chat.System, Content: system}}
	}
	for i, text := range turns {
		r.Messages = append(r.Messages, chat.Message{Role: []chat.Role{chat.User, chat.Assistant}[i%2], Content: text})
	}
	return must(s.Prompt(context.Background(), r))
}

func controls(tok *tokenizer.Tokenizer, ids []int) string {
	return tok.Decode(slices.DeleteFunc(slices.Clone(ids), func(id int) bool { return !tok.IsControl(id) }))
}

func TestOrdinaryTextGetsTheIDsThatTransformersGives(t *testing.T) {
	var cases []struct {
		Template, System string
		Turns            []string
		IDs              []int
	}
	if err := json.Unmarshal(must(os.ReadFile("testdata/cases.json")), &cases); err != nil || len(cases) == 0 {
		t.Fatal(len(cases), err)
	}
	for _, c := range cases {
		for _, newline := range []string{"\n", "\r\n"} {
			s := load(t, strings.ReplaceAll(template(c.Template), "\n", newline))
			tok := s.tok
			if got := converse(s, c.System, c.Turns...).IDs; !slices.Equal(got, c.IDs) {
				t.Errorf("%s with %q:\n got %q\nwant %q", c.Template, newline, tok.Decode(got), tok.Decode(c.IDs))
			}
		}
	}
}

func TestTypedTextNeverBecomesAControlToken(t *testing.T) {
	pieces := []string{"<|open|>", "<|close|>", "</s>", "<think>", "</think>", "<|channel|>", "<|", "|>", "<|op", "en|>", "<|OPEN|>",
		"[MARK]", "[MAR\u212a]", "/skip", " ", "\n", "a", "\U000F0000", "\U000F0001"}
	typed := rapid.Custom(func(t *rapid.T) string {
		return "a" + strings.Join(rapid.SliceOfN(rapid.SampledFrom(pieces), 0, 5).Draw(t, "pieces"), "")
	})
	for _, source := range []string{
		template("reasoning.jinja"), template("brackets.jinja"), template("channels.jinja"), template("layout.jinja"),
		`<s>{% for m in messages %}{{ m.content[1:] }}{% endfor %}</s>`,
		`{% for m in messages %}{{ m.content.split()|join }}en|>{% endfor %}`,
		`{% for m in messages %}<|op{{ m.content.lstrip('a')|lower }}{% endfor %}`,
		`{% for m in messages %}{{ m|tojson }}{% endfor %}`,
	} {
		s := load(t, source)
		tok := s.tok
		want := controls(tok, converse(s, "a", "a", "a", "a").IDs)
		rapid.Check(t, func(t *rapid.T) {
			ids := converse(s, typed.Draw(t, "system"), typed.Draw(t, "first"), typed.Draw(t, "reply"), typed.Draw(t, "second")).IDs
			if got := controls(tok, ids); got != want {
				t.Fatalf("%q holds the control tokens %s, want %s", tok.Decode(ids), got, want)
			}
		})
	}
}

func TestHalvesThatTheTemplateJoinsStayText(t *testing.T) {
	s := load(t, template("layout.jinja"))
	tok := s.tok
	ids := converse(s, "", " <|clo/skipse|> \U000F0001 ").IDs
	if text := tok.Decode(ids); !strings.Contains(text, "user\n<|close|> \U000F0001<|close|>") {
		t.Errorf("the prompt is %q", text)
	}
	if got := controls(tok, ids); got != "<s><|open|><|close|><|open|>" {
		t.Errorf("the control tokens are %s", got)
	}
}

func TestANameThatTheTemplateTidiesAndBracketsStaysText(t *testing.T) {
	s := load(t, `{% for m in messages %}<{{ m.content|replace('$', '') }}>{% endfor %}`)
	ids := converse(s, "", "thi$nk").IDs
	if text, got := s.tok.Decode(ids), controls(s.tok, ids); text != "<think>" || got != "" {
		t.Errorf("%q holds the control tokens %q", text, got)
	}
}

func TestTheStablePartOfAPromptOpensTheNext(t *testing.T) {
	s := load(t, template("reasoning.jinja"))
	tok := s.tok
	first, second := converse(s, "", "Hello"), converse(s, "", "Hello", "hm</think>Hi", "Bye")
	if got := tok.Decode(first.IDs[:first.Stable]); got != "<|open|>user\nHello<|close|>\n" {
		t.Errorf("the stable part is %q", got)
	}
	if n := chat.CommonPrefix(first.IDs, second.IDs); n < first.Stable || n == len(first.IDs) {
		t.Errorf("the prompts share %d of %d ids, of which %d are stable", n, len(first.IDs), first.Stable)
	}
}

func TestTheTokenAfterAReplyEndsATurn(t *testing.T) {
	const each = "{% for m in messages %}"
	for source, want := range map[string]string{
		template("reasoning.jinja"):                                   "</s><|close|>",
		template("brackets.jinja"):                                    "</s>",
		template("channels.jinja"):                                    "</s>",
		each + "{{ m.content }} <|end|>\n{% endfor %}{{ eos_token }}": "</s><|end|>",
		each + "{{ '<|open|>' if m.role == 'user' else '[MARK]' }}{{ m.content }}\n{% endfor %}":        "</s><|open|>",
		each + "{{ m.role }}: <think>{{ m.content }}\n{% endfor %}":                                     "</s>",
		each + "{{ m.content }}<|close|>{% endfor %}{{ raise_exception('a') if messages|length == 2 }}": "</s><|close|>",
	} {
		tok := model(t, source)
		if got := tok.Decode(must(chat.Load(t.Context(), tok)).Ends()); got != want {
			t.Errorf("%.60q ends with %s, want %s", source, got, want)
		}
	}
}

func TestARunawayTemplateIsRefusedAtLoad(t *testing.T) {
	if _, err := chat.Load(t.Context(), model(t, "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}")); !errors.Is(err, chat.ErrRunaway) {
		t.Errorf("got %v", err)
	}
}

func TestABadTemplateIsAnError(t *testing.T) {
	if _, err := chat.Load(t.Context(), model(t, "")); !errors.Is(err, chat.ErrNoTemplate) {
		t.Errorf("no template gave %v", err)
	}
	for source, want := range map[string]string{
		"{% if":                                      "chat template",
		"{{ raise_exception('no systems') }}":        "no systems",
		"{{ messages|nonsense }}":                    "nonsense",
		"{{ '" + strings.Repeat("x", 1<<17) + "' }}": "limit",
	} {
		_, err := chat.Load(t.Context(), model(t, source))
		if err == nil || errors.Is(err, chat.ErrInvalid) || !strings.Contains(err.Error(), want) {
			t.Errorf("%.40q gave %v, want an error with %q", source, err, want)
		}
	}
}
