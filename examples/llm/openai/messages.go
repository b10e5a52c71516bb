package openai

import (
	"encoding/json"
	"strconv"
	"strings"

	"github.com/sluice/sluice/examples/llm/chat"
)

// effortVariable is both a parameter and the variable of a template that it sets.
const effortVariable = "reasoning_effort"

// readConversation takes the parameters that the chat template reads.
func readConversation(o *object) (r chat.Request) {
	o.each("messages", func(o *object) { r.Messages = append(r.Messages, readMessage(o)) })
	o.need(len(r.Messages) > 0, "messages", "at least one is required")
	o.each("tools", func(o *object) { r.Tools = append(r.Tools, readTool(o)) })
	if o.only("tool_choice", `"auto"`, `"none"`) == `"none"` {
		r.Tools = nil
	}
	r.Options = map[string]json.RawMessage{}
	if effort := o.only(effortVariable, `"none"`, `"minimal"`, `"low"`, `"medium"`, `"high"`, `"xhigh"`, `"max"`); effort != "" {
		r.Options[effortVariable] = json.RawMessage(effort)
		r.Options["enable_thinking"] = json.RawMessage(strconv.FormatBool(effort != `"none"`))
	}
	take(o, "chat_template_kwargs", &r.Options)
	return r
}

func readMessage(o *object) (m chat.Message) {
	require(o, "role", &m.Role)
	switch {
	case o.isArray("content"):
		m.Content = readTextParts(o)
	case m.Role == chat.Assistant:
		take(o, "content", &m.Content)
	default:
		require(o, "content", &m.Content)
	}
	take(o, "name", &m.Name)
	take(o, "reasoning", &m.Reasoning)
	take(o, "reasoning_content", &m.Reasoning)
	take(o, "tool_call_id", &m.ToolCallID)
	o.each("tool_calls", func(o *object) { m.ToolCalls = append(m.ToolCalls, readToolCall(o)) })
	skipNotes(o)
	return m
}

// skipNotes drops what is left of a message, where clients keep notes of their own, but refuses the fields
// that other servers would show the model.
func skipNotes(o *object) {
	o.only("audio", "null")
	o.only("function_call", "null")
	o.only("refusal", `""`)
	o.only("images", "[]")
	o.only("prefix", "false")
	o.only("partial", "false")
	o.ignoreRest()
}

func readTextParts(o *object) string {
	var parts []string
	o.each("content", func(o *object) {
		var text string
		o.only("type", `"text"`)
		require(o, "text", &text)
		o.ignoreRest() // such as hints for a cache
		parts = append(parts, text)
	})
	return strings.Join(parts, "\n")
}

func readToolCall(o *object) (c chat.ToolCall) {
	o.only("type", `"function"`)
	take(o, "id", &c.ID)
	o.need(o.child("function", func(o *object) {
		var arguments string
		require(o, "name", &c.Name)
		take(o, "arguments", &arguments)
		o.ignore("parsed_arguments")
		c.Arguments = json.RawMessage(arguments)
	}), "function", "it is required")
	o.ignoreRest()
	return c
}

func readTool(o *object) (f chat.Function) {
	o.only("type", `"function"`)
	o.ignore("cache_control")
	o.need(o.child("function", func(o *object) {
		o.only("type", `"function"`) // some clients repeat it
		require(o, "name", &f.Name)
		take(o, "description", &f.Description)
		f.Parameters = o.raw("parameters")
		o.need(f.Parameters == nil || f.Parameters[0] == '{', "parameters", "want an object")
		o.only("strict", "false") // nothing holds the model to the schema
	}), "function", "it is required")
	return f
}
