package dataset

import (
	"bytes"
	"cmp"
	"encoding/json"
	"io"
	"regexp"
	"strings"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/examples/llm/chat"
)

// A record is one object of a file. Other keys, such as an id or a source, are ignored.
type record struct {
	Messages   []message                  `json:"messages"`
	Tools      []tool                     `json:"tools"`
	Options    map[string]json.RawMessage `json:"chat_template_kwargs"`
	Prompt     *turns                     `json:"prompt"`
	Completion *turns                     `json:"completion"`
	Text       *string                    `json:"text"`
	IDs        []*int                     `json:"ids"`

	line int
}

// forms returns the kinds of example that the record holds.
func (r *record) forms() (forms []string) {
	for _, form := range []struct {
		name string
		held bool
	}{{"messages", r.Messages != nil}, {"prompt and completion", r.Prompt != nil && r.Completion != nil}, {"text", r.Text != nil}, {"ids", r.IDs != nil}} {
		if form.held {
			forms = append(forms, form.name)
		}
	}
	return forms
}

// turns are a text, or else messages.
type turns struct {
	text     string
	messages []message
}

func (t *turns) UnmarshalJSON(value []byte) error {
	if value[0] == '[' {
		return json.Unmarshal(value, &t.messages)
	}
	return json.Unmarshal(value, &t.text)
}

// A message is spelled as OpenAI and transformers spell it.
type message struct {
	Role       chat.Role `json:"role"`
	Content    *content  `json:"content"`
	Name       string    `json:"name"`
	ToolCallID string    `json:"tool_call_id"`
	ToolCalls  []struct {
		ID       string `json:"id"`
		Function struct {
			Name      string          `json:"name"`
			Arguments json.RawMessage `json:"arguments"`
		} `json:"function"`
	} `json:"tool_calls"`
	Weight *float64 `json:"weight"`

	// Servers and templates have three names for one text.
	ReasoningContent string `json:"reasoning_content"`
	Reasoning        string `json:"reasoning"`
	Thinking         string `json:"thinking"`
}

type tool struct {
	Function chat.Function `json:"function"`
}

// content is a text, perhaps in parts.
type content string

func (c *content) UnmarshalJSON(value []byte) error {
	if value[0] != '[' {
		return json.Unmarshal(value, (*string)(c))
	}
	var parts []struct{ Type, Text string }
	if err := json.Unmarshal(value, &parts); err != nil {
		return err
	}
	texts := make([]string, len(parts))
	for i, part := range parts {
		if texts[i] = part.Text; part.Type != "text" {
			return errors.Errorf("a message has a part of type %.64q, and only text can be trained on", part.Type)
		}
	}
	*c = content(strings.Join(texts, "\n"))
	return nil
}

func (r *record) request(messages []message) (chat.Request, error) {
	request := chat.Request{Options: r.Options}
	for _, t := range r.Tools {
		request.Tools = append(request.Tools, t.Function)
	}
	for i, m := range messages {
		if m.Weight != nil && *m.Weight != 1 {
			return request, errors.Errorf("message %d has a weight of %v, but all of the assistant's count alike", i+1, *m.Weight)
		}
		if m.Content == nil && m.ToolCalls == nil {
			return request, errors.Errorf(`message %d has no "content"`, i+1)
		}
		converted := chat.Message{Role: m.Role, Name: m.Name, Reasoning: cmp.Or(m.ReasoningContent, m.Reasoning, m.Thinking), ToolCallID: m.ToolCallID}
		if m.Content != nil {
			converted.Content = string(*m.Content)
		}
		for _, call := range m.ToolCalls {
			arguments, quoted := call.Function.Arguments, ""
			if json.Unmarshal(arguments, &quoted) == nil {
				arguments = json.RawMessage(quoted)
			}
			converted.ToolCalls = append(converted.ToolCalls, chat.ToolCall{ID: call.ID, Name: call.Function.Name, Arguments: arguments})
		}
		request.Messages = append(request.Messages, converted)
	}
	return request, nil
}

// recordStart tells JSON from plain text, where a file's name does not.
var recordStart = regexp.MustCompile(`^\s*(\[\s*)?\{\s*"`)

// parse reads objects that follow one another, or that are one array.
func parse(text []byte) (records []record, err error) {
	text = bytes.ReplaceAll(text, []byte("\n\ufeff"), []byte("\n")) // where files have been joined
	d := json.NewDecoder(bytes.NewReader(text))
	line, counted := 1, 0
	nextLine := func() int {
		next := len(text) - len(bytes.TrimLeft(text[d.InputOffset():], " \t\r\n,"))
		line, counted = line+bytes.Count(text[counted:next], []byte("\n")), next
		return line
	}
	if bytes.HasPrefix(bytes.TrimSpace(text), []byte("[")) {
		_, _ = d.Token() // that bracket
	}
	for d.More() {
		r := record{line: nextLine()}
		if err := d.Decode(&r); err != nil {
			return nil, errors.Wrapf(explain(err), "line %d", r.line)
		}
		records = append(records, r)
	}
	nextLine()
	if _, err := d.Token(); err != nil && !errors.Is(err, io.EOF) {
		return nil, errors.Wrapf(explain(err), "line %d", line)
	}
	if nextLine(); counted < len(text) || len(records) == 0 {
		return nil, errors.Errorf("line %d: there must be one object on each line, or one array of them", line)
	}
	return records, nil
}

func explain(err error) error {
	var mistyped *json.UnmarshalTypeError
	switch {
	case errors.As(err, &mistyped) && mistyped.Field != "":
		return errors.Errorf("%q cannot hold a JSON %s", mistyped.Field, mistyped.Value)
	case mistyped != nil:
		return errors.Errorf("a JSON %s is out of place", mistyped.Value)
	case errors.Is(err, io.ErrUnexpectedEOF):
		return errors.New("its JSON is cut short")
	case errors.As(err, new(*json.SyntaxError)):
		return errors.Wrap(err, "it is not valid JSON")
	}
	return err
}
