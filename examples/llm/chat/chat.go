// Package chat turns a conversation into prompts with the model's own chat
// template. Ordinary text gets the ids that transformers' apply_chat_template
// gives it. Text that spells a control token stays text.
//
// Each prompt is rendered twice: with the messages quoted, so that only the
// template and the model's own replies can make control tokens, and with the
// messages as they are, so that the template sees just what it would in Python.
// The second is used unless it would bring in a control token.
//
// A template runs in a child process of the program's own executable, where it
// can neither hang nor crash the program, which need do nothing for that. Packages
// that initialise before this one do so in the child too; main never runs there.
package chat

import (
	"context"
	"slices"
	"strings"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/examples/llm/chat/internal/render"
	"github.com/sluice/sluice/examples/llm/tokenizer"
)

// A Conversation holds the turns so far. It serves one goroutine.
type Conversation struct {
	tok      *tokenizer.Tokenizer
	template *Template
	history  []message
	asked    []message // history and a question, until that is answered
}

type message struct {
	role         string
	text, quoted string
	spells       bool // text spells a control token that quoted does not hold
}

// A Prompt is what the model must have read before it replies.
type Prompt struct {
	IDs []int
	// Stable counts the ids before the opening of the reply, which later prompts
	// may spell differently. It is the place to snapshot recurrent state.
	Stable int
}

// Start starts a conversation, with a system message unless that is empty.
func (t *Template) Start(system string) (c *Conversation, err error) {
	c = &Conversation{tok: t.tok, template: t}
	if system != "" {
		c.history, err = c.extend(nil, "system", system, t.tok.Quote(system))
	}
	return c, err
}

// Ask returns the prompt for the conversation so far and the user's text. The
// text joins the conversation only when it is answered.
func (c *Conversation) Ask(ctx context.Context, text string) (Prompt, error) {
	c.asked = nil
	asked, err := c.extend(c.history, "user", text, c.tok.Quote(text))
	if err != nil {
		return Prompt{}, err
	}
	ids, err := c.encode(ctx, asked, true)
	if err != nil {
		return Prompt{}, err
	}
	closed, err := c.encode(ctx, asked, false)
	if err != nil {
		return Prompt{}, err
	}
	c.asked = asked
	return Prompt{IDs: ids, Stable: CommonPrefix(ids, closed)}, nil
}

// Answer records the ids that the model generated for the last prompt. Control
// tokens among them stay so, which lets the template drop old reasoning; one
// that the model merely spelled out, perhaps after the user, stays text.
func (c *Conversation) Answer(ids []int) error {
	if c.asked == nil {
		return errors.New("there is no question to answer")
	}
	if n := len(ids); n > 0 && slices.Contains(c.template.ends, ids[n-1]) {
		ids = ids[:n-1]
	}
	var text, quoted strings.Builder
	decoder := c.tok.NewDecoder(nil)
	for _, id := range c.finalChannel(ids) {
		piece := decoder.Add(id)
		text.WriteString(piece)
		if !c.tok.IsControl(id) {
			piece = c.tok.Quote(piece)
		}
		quoted.WriteString(piece)
	}
	history, err := c.extend(c.asked, "assistant", text.String(), quoted.String())
	if err != nil {
		return err
	}
	c.history, c.asked = history, nil
	return nil
}

// finalChannel returns the part of a reply that is meant for the user. gpt-oss
// speaks in channels, and its template takes only the one named final.
func (c *Conversation) finalChannel(ids []int) []int {
	is := func(text string) func(int) bool {
		return func(id int) bool { return c.tok.IsControl(id) && c.tok.Decode([]int{id}) == text }
	}
	if !slices.ContainsFunc(ids, is("<|channel|>")) {
		return ids
	}
	for {
		start := slices.IndexFunc(ids, is("<|message|>"))
		if start < 0 {
			return nil // cut short while still reasoning
		}
		_, channel, _ := strings.Cut(c.tok.Decode(ids[:start]), "<|channel|>")
		if ids = ids[start+1:]; strings.HasPrefix(channel, "final") {
			if end := slices.IndexFunc(ids, c.tok.IsControl); end >= 0 {
				return ids[:end]
			}
			return ids
		}
	}
}

// extend returns a copy of messages with one more.
func (c *Conversation) extend(messages []message, role, text, quoted string) ([]message, error) {
	plain, err := c.tok.Encode(text)
	if err != nil {
		return nil, errors.Wrapf(err, "%s message", role)
	}
	safe, err := c.tok.EncodeQuoted(quoted)
	if err != nil {
		return nil, errors.Wrapf(err, "%s message", role)
	}
	return append(slices.Clip(messages), message{role, text, quoted, !c.sameControls(plain, safe)}), nil
}

func (c *Conversation) encode(ctx context.Context, messages []message, openReply bool) ([]int, error) {
	asQuoted, asText := make([]render.Message, len(messages)), make([]render.Message, len(messages))
	for i, m := range messages {
		asQuoted[i], asText[i] = render.Message{Role: m.role, Content: m.quoted}, render.Message{Role: m.role, Content: m.text}
	}
	quoted, err := c.template.render(ctx, asQuoted, openReply)
	if err != nil {
		return nil, err
	}
	safe, err := c.tok.EncodeQuoted(quoted)
	if err != nil || slices.ContainsFunc(messages, func(m message) bool { return m.spells }) {
		return safe, err
	}
	text := quoted
	if !slices.Equal(asText, asQuoted) {
		if text, err = c.template.render(ctx, asText, openReply); err != nil {
			return nil, err
		}
	}
	plain, err := c.tok.Encode(text)
	if err != nil || !c.sameControls(plain, safe) {
		return safe, err
	}
	return plain, nil
}

func (c *Conversation) sameControls(a, b []int) bool {
	controls := func(ids []int) []int {
		return slices.DeleteFunc(slices.Clone(ids), func(id int) bool { return !c.tok.IsControl(id) })
	}
	return slices.Equal(controls(a), controls(b))
}

// CommonPrefix counts the ids that a and b start with. A KV cache that holds a
// can keep that many for b.
func CommonPrefix(a, b []int) int {
	n := 0
	for n < len(a) && n < len(b) && a[n] == b[n] {
		n++
	}
	return n
}
