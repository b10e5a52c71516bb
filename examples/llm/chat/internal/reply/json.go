package reply

import (
	"bytes"
	"encoding/json"
	"strings"
	"unicode"
)

// Each reader takes the marked text between the markers of a call, and returns nil if that is malformed.

// withJSON returns the call of a tool if its arguments are a JSON object.
func withJSON(name, arguments string) []Call {
	name, arguments = strings.TrimSpace(unmark(name)), strings.TrimSpace(unmark(arguments))
	if name == "" || strings.ContainsFunc(name, unicode.IsSpace) || !strings.HasPrefix(arguments, "{") || !json.Valid([]byte(arguments)) {
		return nil
	}
	return []Call{{Name: name, Arguments: json.RawMessage(arguments)}}
}

// readJSON reads {"name": …, "arguments": …}, or a list of those.
func readJSON(body string, _ syntax) (calls []Call) {
	body = strings.TrimSpace(unmark(body))
	if !strings.HasPrefix(body, "[") {
		body = "[" + body + "]"
	}
	var list []struct {
		Name                  string
		Arguments, Parameters json.RawMessage
	}
	if json.Unmarshal([]byte(body), &list) != nil {
		return nil
	}
	for _, c := range list {
		arguments := "{}"
		if c.Arguments == nil {
			c.Arguments = c.Parameters
		}
		if c.Arguments != nil && json.Unmarshal(c.Arguments, &arguments) != nil { // a string may hold the object
			arguments = string(c.Arguments)
		}
		call := withJSON(c.Name, arguments)
		if call == nil {
			return nil
		}
		calls = append(calls, call...)
	}
	return calls
}

// cutJSON cuts text after the JSON value that it starts with, if it does.
func cutJSON(text string) (value, rest string) {
	d := json.NewDecoder(strings.NewReader(text))
	if d.Decode(new(json.RawMessage)) != nil {
		return text, ""
	}
	return text[:d.InputOffset()], text[d.InputOffset():]
}

// readDeepSeek reads V3.1's NAME<sep>JSON, or V3's function<sep>NAME and a fenced block.
func readDeepSeek(body string, s syntax) []Call {
	name, rest, _ := strings.Cut(body, s.mark("<｜tool▁sep｜>"))
	if call := withJSON(name, rest); call != nil || name != "function" {
		return call
	}
	name, rest, _ = strings.Cut(rest, "```json")
	return withJSON(name, strings.TrimSuffix(strings.TrimSpace(rest), "```"))
}

// readKimi reads functions.NAME:INDEX<begin>JSON.
func readKimi(body string, s syntax) []Call {
	id, arguments, _ := strings.Cut(body, s.mark("<|tool_call_argument_begin|>"))
	if colon := strings.LastIndexByte(id, ':'); colon >= 0 {
		id = id[:colon]
	}
	return withJSON(strings.TrimPrefix(strings.TrimSpace(id), "functions."), arguments)
}

// Quote returns text as a JSON string.
func Quote(text string) string {
	var b bytes.Buffer
	e := json.NewEncoder(&b)
	e.SetEscapeHTML(false)
	_ = e.Encode(text) // a string always encodes
	return strings.TrimSuffix(b.String(), "\n")
}
