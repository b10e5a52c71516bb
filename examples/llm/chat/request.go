package chat

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
)

// Limits on a request, far above what any context holds.
const (
	maxMessages     = 1 << 14
	maxRequestBytes = 32 << 20
	maxJSONBytes    = 4 << 20 // of its schemas, arguments and options
)

// prepare checks a request, and returns it in the form that the template takes without losing anything.
func (t *Template) prepare(r Request) (Request, error) {
	if err := r.checkSize(); err != nil {
		return r, err
	}
	for name := range r.Options {
		if !isOption(name) {
			return r, invalidf("%.80q cannot be set as an option of the chat template", name)
		}
	}
	if len(r.Tools) > 0 && !t.listsTools {
		return r, invalidf("the model's chat template takes no tools")
	}
	if i := slices.IndexFunc(r.Tools, func(f Function) bool { return f.Name == "" }); i >= 0 {
		return r, invalidf("tool %d has no name", i+1)
	}
	messages, err := t.prepareMessages(slices.Clone(r.Messages))
	r.Messages = t.adaptCalls(messages)
	return r, err
}

// prepareMessages joins the instructions at the start, if the template would drop all but the first.
func (t *Template) prepareMessages(messages []Message) ([]Message, error) {
	var instructions []string
	for i := range messages {
		m := &messages[i]
		if m.Role == Developer && !t.knowsDeveloper {
			m.Role = System
		}
		if err := t.check(m); err != nil {
			return nil, invalidf("message %d: %w", i+1, err)
		}
		if t.takesLateSystem || m.Role != System && m.Role != Developer {
			continue
		}
		if i > len(instructions) {
			return nil, invalidf("message %d: the model's chat template takes %s messages only at the start", i+1, m.Role)
		}
		instructions = append(instructions, m.Content)
	}
	if len(instructions) > 1 {
		messages[0].Content = strings.Join(instructions, "\n\n")
		messages = slices.Delete(messages, 1, len(instructions))
	}
	return messages, nil
}

func (r *Request) checkSize() error {
	text, data := 0, 0
	for _, m := range r.Messages {
		text += len(m.Content) + len(m.Reasoning) + len(m.ToolCallID) + len(m.Name)
		for _, call := range m.ToolCalls {
			data += len(call.ID) + len(call.Name) + len(call.Arguments)
		}
	}
	for _, f := range r.Tools {
		data += len(f.Name) + len(f.Description) + len(f.Parameters)
	}
	for name, value := range r.Options {
		data += len(name) + len(value)
	}
	switch {
	case len(r.Messages) == 0:
		return invalidf("there are no messages")
	case len(r.Messages) > maxMessages:
		return invalidf("%d messages exceed the limit of %d", len(r.Messages), maxMessages)
	case text > maxRequestBytes:
		return invalidf("%d bytes of messages exceed the limit of %d", text, maxRequestBytes)
	case data > maxJSONBytes:
		return invalidf("%d bytes of tools, calls and options exceed the limit of %d", data, maxJSONBytes)
	}
	return nil
}

// check gives m calls of its own, each with an object for arguments.
func (t *Template) check(m *Message) error {
	switch {
	case !slices.Contains([]Role{System, Developer, User, Assistant, Tool}, m.Role):
		return fmt.Errorf("the role %.40q is none of system, developer, user, assistant and tool", m.Role)
	case m.Role != Assistant && (m.Reasoning != "" || len(m.ToolCalls) > 0):
		return fmt.Errorf("a %s message cannot have reasoning or tool calls", m.Role)
	case len(m.ToolCalls) > 0 && !t.writesCalls, m.Role == Tool && !t.takesResults:
		return fmt.Errorf("the model's chat template takes no tool calls or results")
	}
	m.ToolCalls = slices.Clone(m.ToolCalls)
	for i, call := range m.ToolCalls {
		arguments := bytes.TrimSpace(call.Arguments)
		if len(arguments) == 0 {
			arguments = []byte("{}")
		}
		if call.Name == "" || arguments[0] != '{' || !json.Valid(arguments) {
			return fmt.Errorf("tool call %d needs a name, and a JSON object for arguments", i+1)
		}
		m.ToolCalls[i].Arguments = arguments
	}
	return nil
}
