package chat

import (
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"

	"github.com/sluice/sluice/examples/llm/chat/internal/reply"
)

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
		switch family := t.format.Family; {
		case family == reply.Harmony && len(m.ToolCalls) > 0:
			adapted = append(adapted, oneCallEach(m, byCall(results, answers, len(m.ToolCalls)))...)
		case family == reply.DSML: // its results name no call
			adapted = append(append(adapted, m), slices.Concat(byCall(results, answers, len(m.ToolCalls))...)...)
		default:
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

// byCall groups results by the call that they answer. One that answers none joins the last.
func byCall(results []Message, answers []int, calls int) [][]Message {
	groups := make([][]Message, calls)
	for i, call := range answers {
		if call < 0 {
			call = calls - 1
		}
		groups[call] = append(groups[call], results[i])
	}
	return groups
}

// oneCallEach gives each call a message, followed by its results. gpt-oss's template writes only the
// first call of a message, and either its reasoning or its content.
func oneCallEach(m Message, results [][]Message) (messages []Message) {
	for i := range m.ToolCalls {
		messages = append(append(messages, Message{Role: Assistant, ToolCalls: m.ToolCalls[i : i+1]}), results[i]...)
	}
	if messages[0].Reasoning = m.Reasoning + m.Content; m.Reasoning != "" && m.Content != "" {
		messages[0].Reasoning = m.Reasoning + "\n" + m.Content
	}
	return messages
}
