package chat

import (
	"slices"
	"strings"

	"github.com/sluice/sluice/examples/llm/chat/internal/reply"
	"github.com/sluice/sluice/examples/llm/tokenizer"
)

// A Delta is what has become known of a reply. It has the fields Content and Reasoning, which are
// valid UTF-8, and ToolCalls, each of which comes whole and without an ID.
type Delta = reply.Delta

// A Parser splits one reply into reasoning, content and tool calls, as its ids arrive. A call that is
// malformed or cut off is content, as is any call in reply to a prompt without tools.
type Parser struct {
	template *Template
	decoder  *tokenizer.Decoder
	text     *reply.Parser
}

// NewParser returns a parser for the reply to p.
func (t *Template) NewParser(p Prompt) *Parser {
	const tail = 16 // ids that hold the opening of reasoning, even if it is spelled out
	return &Parser{t, t.tok.NewDecoder(nil), t.format.NewParser(t.markIDs(p.IDs[max(len(p.IDs)-tail, 0):]), p.schemas)}
}

// Add reads the next id. One of [Template.Ends] stands for nothing, and may be left out.
func (p *Parser) Add(id int) Delta {
	if slices.Contains(p.template.ends, id) {
		return Delta{}
	}
	return p.text.Add(p.template.mark(p.decoder, id))
}

// End ends the reply, and returns what was held back.
func (p *Parser) End() Delta { return p.text.End(p.decoder.Flush()) }

// Parse returns the whole reply to p as a message.
func (t *Template) Parse(p Prompt, ids []int) Message {
	var content, reasoning strings.Builder
	var calls []ToolCall
	add := func(d Delta) {
		content.WriteString(d.Content)
		reasoning.WriteString(d.Reasoning)
		calls = append(calls, d.ToolCalls...)
	}
	parser := t.NewParser(p)
	for _, id := range ids {
		add(parser.Add(id))
	}
	add(parser.End())
	return Message{Role: Assistant, Content: content.String(), Reasoning: reasoning.String(), ToolCalls: calls}
}

// mark decodes id into the marked text of package reply.
func (t *Template) mark(d *tokenizer.Decoder, id int) string {
	if t.tok.IsControl(id) {
		return d.Flush() + reply.Control + d.Add(id)
	}
	return d.Add(id)
}

func (t *Template) markIDs(ids []int) string {
	var marked strings.Builder
	d := t.tok.NewDecoder(nil)
	for _, id := range ids {
		marked.WriteString(t.mark(d, id))
	}
	return marked.String()
}

func (t *Template) markText(text string) string {
	ids, _ := t.tok.Encode(text)
	if !slices.ContainsFunc(ids, t.tok.IsControl) {
		return text
	}
	return t.markIDs(ids)
}
