package chat

import (
	"encoding/json"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/sluice/sluice/examples/llm/chat/internal/render"
	"github.com/sluice/sluice/examples/llm/chat/internal/reply"
)

// A mode says how to render a request.
type mode struct {
	open          bool // add_generation_prompt
	textArguments bool // those of calls are passed as they were written, not as objects
}

// A converter turns a request into a template's values. Every text that is not ours passes through quote.
type converter struct {
	*Template
	mode
	quote func(string) string
	err   error // the first
}

// variables returns those that transformers passes.
func (t *Template) variables(r Request, m mode, quote func(string) string) (render.Value, error) {
	c := converter{Template: t, mode: m, quote: quote}
	messages, tools, none := render.Value{Kind: render.List}, render.Value{Kind: render.List}, render.Value{Kind: render.Literal, Text: "null"}
	for _, message := range r.Messages {
		messages.Items = append(messages.Items, c.message(message))
	}
	for _, f := range r.Tools {
		tools.Items = append(tools.Items, c.tool(f))
	}
	if len(r.Tools) == 0 {
		tools = none
	}
	v := render.Value{}.With("documents", none)
	for _, name := range slices.Sorted(maps.Keys(r.Options)) {
		v = v.With(name, c.parse(r.Options[name], "the option", name))
	}
	for name, token := range t.jinja.Tokens {
		v = v.With(name, render.Text(token))
	}
	open := render.Value{Kind: render.Literal, Text: strconv.FormatBool(m.open)}
	return v.With("messages", messages).With("tools", tools).With("add_generation_prompt", open), c.err
}

func (c *converter) text(text string) render.Value { return render.Text(c.quote(text)) }

func (c *converter) parse(data json.RawMessage, what, name string) render.Value {
	v, err := render.Parse(data, c.quote)
	if err != nil && c.err == nil {
		c.err = invalidf("%s %.80q: %w", what, name, err)
	}
	return v
}

// withText adds a key unless its text is empty.
func (c *converter) withText(v render.Value, key, text string) render.Value {
	if text == "" {
		return v
	}
	return v.With(key, c.text(text))
}

func (c *converter) tool(f Function) render.Value {
	v := c.withText(render.Value{}.With("name", c.text(f.Name)), "description", f.Description)
	if len(f.Parameters) > 0 {
		v = v.With("parameters", c.parse(f.Parameters, "the parameters of", f.Name))
	}
	return render.Value{}.With("type", render.Text("function")).With("function", v)
}

func (c *converter) message(m Message) render.Value {
	content := c.text(m.Content)
	if len(m.ToolCalls) > 0 && c.callsInContent {
		content.Text += c.graniteCalls(m.ToolCalls)
		m.ToolCalls = nil
	}
	if pad := c.format.Padding; c.reasoningInContent && m.Reasoning != "" && len(m.ToolCalls) == 0 {
		content.Text = "<think>" + pad.BeforeReasoning + c.quote(m.Reasoning) + pad.AfterReasoning + "</think>" + pad.BeforeContent + content.Text
		m.Reasoning = ""
	}
	v := render.Value{}.With("role", render.Text(string(m.Role))).With("content", content)
	v = c.withText(v, c.reasoningKey, m.Reasoning)
	v = c.withText(v, "tool_call_id", m.ToolCallID)
	v = c.withText(v, "name", m.Name)
	if len(m.ToolCalls) == 0 {
		return v
	}
	calls := render.Value{Kind: render.List}
	for _, call := range m.ToolCalls {
		var arguments render.Value
		if c.textArguments {
			arguments = c.text(string(call.Arguments))
		} else {
			arguments = c.parse(call.Arguments, "the arguments of", call.Name)
		}
		function := render.Value{}.With("name", c.text(call.Name)).With("arguments", arguments)
		calls.Items = append(calls.Items, c.withText(render.Value{}, "id", call.ID).With("type", render.Text("function")).With("function", function))
	}
	return v.With("tool_calls", calls)
}

// graniteCalls writes calls as Granite 3 does, whose template takes them only as content.
func (c *converter) graniteCalls(calls []ToolCall) string {
	list := make([]string, len(calls))
	for i, call := range calls {
		list[i] = `{"name": ` + reply.Quote(call.Name) + `, "arguments": ` + string(call.Arguments) + "}"
	}
	return "<|tool_call|>" + c.quote("["+strings.Join(list, ", ")+"]")
}

var identifier = regexp.MustCompile(`^[A-Za-z_]\w*$`)

// isOption reports whether a request may set the variable.
func isOption(name string) bool {
	return identifier.MatchString(name) && !render.Reserved(name) && !strings.HasSuffix(name, "_token") &&
		!slices.Contains([]string{"messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template"}, name)
}
