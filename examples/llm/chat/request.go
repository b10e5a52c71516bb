package chat

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/sluice/sluice/examples/llm/chat/internal/reply"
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
	messages := make([]Message, 0, len(r.Messages))
	for i, m := range r.Messages {
		if m.Role == Developer && !t.knowsDeveloper {
			m.Role = System
		}
		if err := t.check(&m); err != nil {
			return r, invalidf("message %d: %w", i+1, err)
		}
		switch instructs := func(r Role) bool { return r == System || r == Developer }; {
		case i == 0 || !instructs(m.Role) || t.takesLateSystem:
			messages = append(messages, m)
		case len(messages) == 1 && instructs(messages[0].Role):
			messages[0].Content += "\n\n" + m.Content
		default:
			return r, invalidf("message %d: the model's chat template takes %s messages only at the start", i+1, m.Role)
		}
	}
	r.Messages = t.adaptCalls(messages)
	return r, nil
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

// adaptCalls meets what some families ask of calls and their results.
func (t *Template) adaptCalls(messages []Message) (adapted []Message) {
	count := 0
	for len(messages) > 0 {
		m, n := messages[0], 1
		for len(m.ToolCalls) > 0 && n < len(messages) && messages[n].Role == Tool {
			n++
		}
		results := messages[1:n]
		messages = messages[n:]
		answers := matchResults(m.ToolCalls, results)
		for i := range m.ToolCalls {
			call := &m.ToolCalls[i]
			call.ID = t.callID(*call, count)
			count++
		}
		for i, call := range answers {
			if call >= 0 {
				results[i].ToolCallID = m.ToolCalls[call].ID
			}
		}
		if t.format.Family == reply.Harmony && len(m.ToolCalls) > 0 {
			adapted = append(adapted, oneCallEach(m, results, answers)...)
		} else {
			adapted = append(append(adapted, m), results...)
		}
	}
	return adapted
}

// matchResults returns the index of the call that each result answers, or -1.
func matchResults(calls []ToolCall, results []Message) []int {
	byID := map[string]int{}
	for i, call := range calls {
		byID[call.ID] = i
	}
	answers := make([]int, len(results))
	for i, result := range results {
		if call, ok := byID[result.ToolCallID]; ok && result.ToolCallID != "" {
			answers[i] = call
		} else if answers[i] = i; i >= len(calls) {
			answers[i] = -1
		}
	}
	return answers
}

// callID returns the id by which the template knows the conversation's nth call.
func (t *Template) callID(call ToolCall, n int) string {
	const mistralLength = 9
	switch family := t.format.Family; {
	case family == reply.Kimi && !strings.HasPrefix(call.ID, "functions."+call.Name+":"): // the model reads the name from it
		return fmt.Sprintf("functions.%s:%d", call.Name, n)
	case family == reply.Mistral && len(call.ID) != mistralLength, call.ID == "":
		return fmt.Sprintf("%x", sha256.Sum256(fmt.Append(nil, call.ID, n)))[:mistralLength]
	}
	return call.ID
}

// oneCallEach gives each call a message, followed by its results. gpt-oss's template writes only the
// first call of a message, and either its reasoning or its content.
func oneCallEach(m Message, results []Message, answers []int) []Message {
	groups := make([][]Message, len(m.ToolCalls))
	for i := range groups {
		groups[i] = []Message{{Role: Assistant, ToolCalls: m.ToolCalls[i : i+1]}}
	}
	if groups[0][0].Reasoning = m.Reasoning + m.Content; m.Reasoning != "" && m.Content != "" {
		groups[0][0].Reasoning = m.Reasoning + "\n" + m.Content
	}
	for i, call := range answers {
		if call < 0 {
			call = len(groups) - 1
		}
		groups[call] = append(groups[call], results[i])
	}
	return slices.Concat(groups...)
}
