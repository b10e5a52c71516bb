package openai

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"strings"
	"unicode/utf8"

	"github.com/sluice/sluice/examples/llm/engine"
)

// defaultCompletionTokens is the protocol's limit for a text completion that sets none.
const defaultCompletionTokens = 16

func (h *Handler) complete(x *exchange, o *object) (answer func() error, err error) {
	c := h.readCall(o)
	c.settings.MaxTokens = cmp.Or(c.settings.MaxTokens, defaultCompletionTokens)
	c.settings.Logprobs = c.readTopLogprobs(o, "logprobs")
	text, ids := readPrompt(o)
	var echo bool
	take(o, "echo", &echo)
	if echo && c.settings.Logprobs {
		o.refuse("echo", "unsupported_value", "this server gives no log-probabilities of a prompt")
	}
	o.only("best_of", "1")
	o.only("suffix", `""`)
	if err := cmp.Or(o.end(), h.checkModel(c.model)); err != nil {
		return nil, err
	}
	if c.prompt.IDs = ids; ids == nil {
		if c.prompt, err = h.engine.Files().Encode(text); err != nil {
			return nil, badParam("prompt", "invalid_value", "%v", err)
		}
	}
	if err := h.check(c, "prompt"); err != nil {
		return nil, err
	}
	w := &textWriter{h: h, logprobs: c.settings.Logprobs}
	if echo {
		w.echo = text + h.decode(ids)
	}
	f := format[textChoice]{"cmpl-", "text_completion", "text_completion", w.choice}
	return func() error { return respond(h, x, c, f) }, nil
}

// readPrompt takes a text or ids, either of which may be the only item of an array.
func readPrompt(o *object) (text string, ids []int) {
	var items []json.RawMessage
	if o.isArray("prompt") && json.Unmarshal(o.fields["prompt"], &items) == nil && len(items) > 0 && strings.ContainsRune(`"[`, rune(items[0][0])) {
		if o.fields["prompt"] = items[0]; len(items) > 1 {
			o.refuse("prompt", "unsupported_value", "this server takes one prompt in a request")
		}
	}
	if !o.isArray("prompt") {
		require(o, "prompt", &text)
		return text, nil
	}
	o.need(!bytes.Contains(o.fields["prompt"], []byte("null")), "prompt", "null is not a token id") // it would read as 0
	take(o, "prompt", &ids)
	return "", ids
}

func (h *Handler) decode(ids []int) string {
	if tok, err := h.engine.Files().Tokenizer(); err == nil {
		return tok.Decode(ids)
	}
	var text strings.Builder
	for _, id := range ids {
		text.WriteString(h.spell(id))
	}
	return text.String()
}

type textChoice struct {
	Index    int           `json:"index"`
	Text     string        `json:"text"`
	Logprobs *textLogprobs `json:"logprobs"`
	Finish   *string       `json:"finish_reason"`
}

type textLogprobs struct {
	Tokens   []string             `json:"tokens"`
	Logprobs []float64            `json:"token_logprobs"`
	Top      []map[string]float64 `json:"top_logprobs"`
	Offsets  []int                `json:"text_offset"`
}

// A textWriter makes the choices of one text completion.
type textWriter struct {
	h        *Handler
	logprobs bool
	echo     string
	offset   int // in characters, of the next token
}

func (w *textWriter) choice(p *part) textChoice {
	c := textChoice{Text: p.text.String(), Finish: p.finish}
	if p.first {
		c.Text = w.echo + c.Text
	}
	if w.logprobs {
		c.Logprobs = &textLogprobs{[]string{}, []float64{}, []map[string]float64{}, []int{}}
	}
	for _, token := range p.tokens {
		w.add(c.Logprobs, token)
	}
	return c
}

func (w *textWriter) add(l *textLogprobs, token *engine.Token) {
	text := w.h.spell(token.ID)
	top := map[string]float64{nameToken(text): token.Logprob}
	for _, other := range token.Top {
		top[nameToken(w.h.spell(other.ID))] = other.Logprob
	}
	l.Tokens, l.Logprobs = append(l.Tokens, nameToken(text)), append(l.Logprobs, token.Logprob)
	l.Top, l.Offsets = append(l.Top, top), append(l.Offsets, w.offset)
	for i := range len(text) {
		if utf8.RuneStart(text[i]) {
			w.offset++
		}
	}
}

// nameToken spells out a token that is part of a character, as OpenAI does.
func nameToken(text string) string {
	if utf8.ValidString(text) {
		return text
	}
	name := []byte("bytes:")
	for i := range len(text) {
		name = fmt.Appendf(name, `\x%02x`, text[i])
	}
	return string(name)
}
