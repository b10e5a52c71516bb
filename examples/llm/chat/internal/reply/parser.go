package reply

import (
	"encoding/json"
	"strings"
)

// A Delta is what has become known of a reply.
type Delta struct {
	Content, Reasoning string
	ToolCalls          []Call
}

// A Parser reads one reply. How the text is cut into pieces never changes the sum of its deltas.
type Parser struct {
	scanner
	format  *Format
	syntax  syntax
	calls   bool            // whether to look for them
	held    strings.Builder // space and markers, which are content unless reasoning or a call follows
	body    strings.Builder // of a call or a header
	spoke   bool            // there has been content
	thought bool            // there has been reasoning
	called  bool            // the last thing was a call

	content, reasoning strings.Builder
	toolCalls          []Call
}

// NewParser returns a parser for the reply to a prompt that ends in the given marked text. It looks
// for calls unless schemas, the parameters of each tool, is nil.
func (f *Format) NewParser(prompt string, schemas map[string]json.RawMessage) *Parser {
	p := &Parser{format: f, syntax: syntax{f.mark, schemas}, calls: schemas != nil}
	trimmed := strings.TrimRight(prompt, "\n")
	written := prompt[len(trimmed):]
	switch {
	case f.Family == Harmony:
		p.readHeader()
	case f.Think.Open == "":
		p.readContent("")
	case strings.HasSuffix(trimmed, f.Think.Open):
		p.readReasoning(strings.TrimPrefix(f.Padding.BeforeReasoning, written))
	case strings.HasSuffix(trimmed, f.Think.Close):
		p.readStart(strings.TrimPrefix(f.Padding.BeforeContent, written))
	default:
		p.readStart("")
	}
	return p
}

// Add reads marked text.
func (p *Parser) Add(text string) Delta {
	p.scan(text, false)
	return p.take()
}

// End reads the last of the text, and gives up what was held back.
func (p *Parser) End(text string) Delta {
	p.scan(text, true)
	if !p.called || strings.TrimSpace(p.held.String()) != "" {
		p.say("")
	}
	return p.take()
}

func (p *Parser) take() Delta {
	d := Delta{drain(&p.content), drain(&p.reasoning), p.toolCalls}
	p.toolCalls = nil
	return d
}

func drain(b *strings.Builder) string {
	defer b.Reset()
	return b.String()
}

// say adds content, after what was held.
func (p *Parser) say(text string) {
	if text = drain(&p.held) + text; text != "" {
		p.content.WriteString(unmark(text))
		p.spoke, p.called = true, false
	}
}

func (p *Parser) think(text string) {
	p.reasoning.WriteString(unmark(text))
	p.thought = true
}

// holdSpace holds text if that is blank, and otherwise calls other.
func (p *Parser) holdSpace(text string, other func(string)) {
	if strings.Trim(text, " \t\r\n") == "" {
		p.held.WriteString(text)
	} else {
		other(text)
	}
}

// sayOrHold adds content, but holds space that may only stand between other parts.
func (p *Parser) sayOrHold(text string) {
	if p.spoke && !p.called && p.held.Len() == 0 {
		p.say(text)
	} else {
		p.holdSpace(text, p.say)
	}
}

// readStart reads the start of a reply, the only place where reasoning can open.
func (p *Parser) readStart(padding string) {
	p.state = state{
		skip: padding,
		text: func(text string) {
			p.holdSpace(text, func(text string) {
				p.unread(text)
				p.unread(drain(&p.held))
				p.readContent("")
			})
		},
		exits: []exit{{p.format.Think.Open, func(string) {
			p.held.Reset()
			p.readReasoning(p.format.Padding.BeforeReasoning)
		}}},
	}
}

func (p *Parser) readReasoning(padding string) {
	p.state = state{skip: padding, text: p.think}
	p.exitAt(p.format.Padding.AfterReasoning, p.format.Think.Close, func(string) { p.readContent(p.format.Padding.BeforeContent) })
}

func (p *Parser) readContent(padding string) {
	p.state = state{skip: padding, text: p.sayOrHold}
	switch f := p.format; {
	case !p.calls:
	case f.Section.Open != "":
		p.exitAt(f.Padding.BeforeCalls, f.Section.Open, func(marker string) {
			p.held.WriteString(marker)
			p.readSection()
		})
	default:
		p.exitAtCalls(f.Padding.BeforeCalls, func() { p.readContent("") })
	}
}

func (p *Parser) readSection() {
	p.state = state{text: p.sayOrHold}
	p.exitAtCalls("", p.readSection)
	p.exitAt("", p.format.Section.Close, func(marker string) {
		if !p.called {
			p.say(marker)
		}
		p.readContent("")
	})
}

func (p *Parser) exitAtCalls(padding string, then func()) {
	for _, call := range p.format.Calls {
		p.exitAt(padding, call.Open, func(marker string) {
			p.held.WriteString(marker)
			p.readCall(call.Close, func(body string) []Call { return p.format.read(body, p.syntax) }, then)
		})
	}
}

// readCall reads up to the closing marker or, if there is none, one JSON value. What is not a call then is content, markers included.
func (p *Parser) readCall(closing string, read func(body string) []Call, then func()) {
	finish := func(marker string) {
		body, after := drain(&p.body), ""
		if closing == "" {
			body, after = cutJSON(body)
		}
		var calls []Call
		if marker == closing {
			calls = read(body)
		}
		p.report(calls, body+marker)
		p.sayOrHold(after)
	}
	p.state = state{text: func(text string) { p.body.WriteString(text) }, end: func() { finish("") }}
	p.exitAt("", closing, func(marker string) {
		finish(marker)
		then()
	})
}

// report gives the calls that were read from text or, if there are none, the text as content.
func (p *Parser) report(calls []Call, text string) {
	if len(calls) == 0 {
		p.say(text)
		return
	}
	p.toolCalls, p.called = append(p.toolCalls, calls...), true
	p.held.Reset()
}
