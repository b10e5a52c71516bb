package chat

import (
	"context"
	"encoding/json"
	"regexp"
	"slices"
	"strings"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/examples/llm/chat/internal/render"
	"github.com/sluice/sluice/examples/llm/chat/internal/reply"
)

// traits are what running a template on small conversations has shown.
type traits struct {
	ends    []int
	turnEnd []int // the one that follows a reply, if there is one
	opening []int // of a reply

	reasoningKey       string
	reasoningInContent bool // it has no other place for that

	knowsDeveloper  bool
	takesLateSystem bool
	listsTools      bool
	writesCalls     bool
	takesResults    bool
	callsInContent  bool // it has no other place for them
	takesObjects    bool // as the arguments of a call
	takesText       bool // as those, and writes it as it is
}

// The texts of those conversations, which no template holds.
const (
	sampleContent   = "8675309"
	sampleReasoning = "7365000"
	sampleResult    = "6060842"
	sampleName      = "f8535937"
)

var (
	sampleQuestion = Message{Role: User, Content: "a"}
	sampleTools    = []Function{{sampleName, "b", json.RawMessage(`{"type": "object", "properties": {"k": {"type": "string", "description": "c"}}, "required": ["k"]}`)}}
	sampleCall     = ToolCall{ID: "123456789", Name: sampleName, Arguments: json.RawMessage(`{"k" : "6345789"}`)}
)

// A prober runs a template. A conversation that the template refuses gives no text.
type prober struct {
	*Template
	run func(m mode, r Request) string
}

func (t *Template) probe(ctx context.Context) (failure error) {
	if err := t.checkRuns(ctx); err != nil {
		return err
	}
	p := prober{t, func(m mode, r Request) (text string) {
		if failure == nil {
			var err error
			if text, err = t.render(ctx, r, m, verbatim); errors.Is(err, ErrRunaway) || !errors.Is(err, ErrInvalid) {
				failure = err
			}
		}
		return text
	}}
	p.findOpening()
	p.findEndOfTurn()
	p.findRoles()
	p.findReasoning()
	p.findTools()
	return failure
}

// checkRuns refuses a template that takes no question at all, which is then no request's fault.
func (t *Template) checkRuns(ctx context.Context) error {
	_, err := t.render(ctx, Request{Messages: []Message{sampleQuestion}}, mode{open: true}, verbatim)
	if errors.As(err, new(render.Exception)) {
		_, err = t.render(ctx, Request{Messages: []Message{{Role: System, Content: "b"}, sampleQuestion}}, mode{open: true}, verbatim)
	}
	if refusal := (invalid{}); errors.As(err, &refusal) {
		return refusal.error
	}
	return err
}

func (p prober) closed(messages ...Message) string { return p.run(mode{}, Request{Messages: messages}) }

func (p prober) open(messages ...Message) string {
	return p.run(mode{open: true}, Request{Messages: messages})
}

func (p prober) findOpening() {
	open, _ := p.tok.Encode(p.open(sampleQuestion))
	closed, _ := p.tok.Encode(p.closed(sampleQuestion))
	p.opening = open[CommonPrefix(open, closed):]
}

// findEndOfTurn takes the control token that follows a last reply or, if none does, one that is
// followed by a question. The model was trained to write it, whatever its settings name.
func (p prober) findEndOfTurn() {
	p.ends = p.tok.Ends()
	answer := Message{Role: Assistant, Content: sampleContent}
	for _, text := range []string{p.closed(sampleQuestion, answer), p.open(sampleQuestion, answer, sampleQuestion)} {
		_, after, _ := strings.Cut(text, sampleContent)
		if p.format.Family == reply.Harmony && strings.HasPrefix(after, "<|end|>") {
			return // that ends each channel, reasoning too
		}
		if ids, _ := p.tok.Encode(strings.TrimSpace(after)); len(ids) > 0 && p.tok.IsControl(ids[0]) {
			if p.turnEnd = ids[:1]; !slices.Contains(p.ends, ids[0]) {
				p.ends = append(p.ends, ids[0])
			}
			return
		}
	}
}

func (p prober) findRoles() {
	p.knowsDeveloper = p.mentions(`'developer'`) || p.mentions(`"developer"`)
	late := p.open(sampleQuestion, Message{Role: Assistant, Content: "b"}, Message{Role: System, Content: sampleContent}, sampleQuestion)
	p.takesLateSystem = strings.Contains(late, sampleContent)
}

func (p prober) findReasoning() {
	for _, p.reasoningKey = range []string{"reasoning_content", "thinking", "reasoning"} {
		if !p.mentions(p.reasoningKey) {
			continue
		}
		for _, calls := range [][]ToolCall{nil, {sampleCall}} { // some keep only the reasoning that led to a call
			answer := Message{Role: Assistant, Reasoning: sampleReasoning, ToolCalls: calls}
			if calls == nil {
				answer.Content = sampleContent
			}
			text := p.run(mode{}, Request{Messages: []Message{sampleQuestion, answer}, Options: map[string]json.RawMessage{"enable_thinking": []byte("true")}})
			if found := reasoningPattern.FindStringSubmatch(text); found != nil {
				p.format.Padding = reply.Padding{BeforeReasoning: found[1], AfterReasoning: found[2], BeforeContent: found[3]}
				return
			}
		}
	}
	inline := Message{Role: Assistant, Content: "<think>" + sampleReasoning + "</think>" + sampleContent}
	p.reasoningKey = "reasoning_content"
	p.reasoningInContent = p.mentions("</think>") && strings.Contains(p.closed(sampleQuestion, inline), sampleReasoning)
}

var (
	reasoningPattern = regexp.MustCompile(`(\s*)` + sampleReasoning + `(\s*)(?:<[^>]*>(\s*))?`)
	contentPattern   = regexp.MustCompile(sampleContent + `(\s*)`)
)

func (p prober) findTools() {
	p.listsTools = strings.Contains(p.run(mode{open: true}, Request{Messages: []Message{sampleQuestion}, Tools: sampleTools}), sampleName)
	r := Request{Tools: sampleTools, Messages: []Message{sampleQuestion,
		{Role: Assistant, Content: sampleContent, ToolCalls: []ToolCall{sampleCall}},
		{Role: Tool, Content: sampleResult, ToolCallID: sampleCall.ID}}}
	withObject, withText := p.run(mode{open: true}, r), p.run(mode{open: true, textArguments: true}, r)
	p.takesObjects = strings.Contains(withObject, "6345789") && !strings.Contains(withObject, "{'k'") // the engine lets a template add an object to a string
	p.takesText = strings.Contains(withText, string(sampleCall.Arguments)) &&
		p.format.Family != reply.Gemma && p.format.Family != reply.DSML // whose models write no JSON object
	p.callsInContent = !p.takesObjects && !p.takesText && p.format.Family == reply.Granite
	p.writesCalls = p.takesObjects || p.takesText || p.callsInContent
	p.takesResults = strings.Contains(withObject+withText, sampleResult)
	if found := contentPattern.FindStringSubmatch(withObject + withText); found != nil && !p.callsInContent {
		p.format.Padding.BeforeCalls = found[1]
	}
}
