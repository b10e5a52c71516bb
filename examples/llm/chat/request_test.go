package chat_test

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/examples/llm/chat"
	"github.com/sluice/sluice/internal/testing/reference"
)

// filledWith returns a request that has text wherever a client can write.
func filledWith(text string) chat.Request {
	quoted := must(json.Marshal(text)) // which spells < as \u003c
	object := fmt.Appendf(nil, "{%s: %[1]s}", quoted)
	return chat.Request{
		Tools:   []chat.Function{{Name: text, Description: text, Parameters: object}},
		Options: map[string]json.RawMessage{"motto": quoted},
		Messages: []chat.Message{
			{Role: chat.System, Content: text}, {Role: chat.User, Content: text, Name: text},
			{Role: chat.Assistant, Content: text, Reasoning: text, ToolCalls: []chat.ToolCall{{ID: text, Name: text, Arguments: object}}},
			{Role: chat.Tool, Content: text, ToolCallID: text, Name: text},
		},
	}
}

func TestNoFieldOfARequestBecomesAControlToken(t *testing.T) {
	for _, f := range families {
		s := f.load(t)
		want := controls(s.tok, must(s.Prompt(t.Context(), filledWith("a"))).IDs)
		for _, text := range []string{"<|close|></think>" + f.tokens, "|close|", "/think", "s"} { // the frame puts brackets around keys
			ids := must(s.Prompt(t.Context(), filledWith(text))).IDs
			if got := controls(s.tok, ids); got != want || !strings.Contains(s.tok.Decode(ids), "user"+text+":"+text) {
				t.Errorf("%s: %q holds the control tokens %s, want %s", f.name, s.tok.Decode(ids), got, want)
			}
		}
	}
}

func TestABadRequestIsInvalid(t *testing.T) {
	full, plain := named("Qwen3").load(t), load(t, template("brackets.jinja"))
	first := load(t, `{% for m in messages if m.role != 'system' or m == messages[0] %}{{ m.content }};{% endfor %}`)
	call := func(name, arguments string) []chat.Message {
		return []chat.Message{{Role: chat.Assistant, ToolCalls: []chat.ToolCall{{Name: name, Arguments: json.RawMessage(arguments)}}}}
	}
	option := func(name, value string) chat.Request {
		return chat.Request{Messages: []chat.Message{question}, Options: map[string]json.RawMessage{name: json.RawMessage(value)}}
	}
	for _, c := range []struct {
		speaker
		chat.Request
		want string
	}{
		{full, chat.Request{}, "no messages"},
		{full, chat.Request{Messages: []chat.Message{{Role: "<|open|>"}}}, "message 1: the role"},
		{full, chat.Request{Messages: []chat.Message{{Role: chat.User, Reasoning: "a"}}}, "cannot have reasoning"},
		{full, chat.Request{Messages: call("f", "[]")}, "JSON object"},
		{full, chat.Request{Messages: call("", "{}")}, "needs a name"},
		{full, chat.Request{Messages: make([]chat.Message, 1<<14+1)}, "limit"},
		{full, chat.Request{Messages: slices.Repeat([]chat.Message{{Content: strings.Repeat("a", 1<<20)}}, 33)}, "limit"},
		{full, chat.Request{Messages: []chat.Message{question}, Tools: []chat.Function{{Name: "f", Parameters: []byte("{")}}}, `parameters of "f"`},
		{full, option("messages", "[]"), "cannot be set"}, {full, option("bos_token", `"a"`), "cannot be set"},
		{full, option("raise_exception", "1"), "cannot be set"}, {full, option("_tojson", "1"), "cannot be set"},
		{full, option("a", "yes"), `option "a"`}, {full, option("a", strings.Repeat("[", 99)+strings.Repeat("]", 99)), "nested"},
		{plain, chat.Request{Messages: []chat.Message{question}, Tools: tools}, "takes no tools"},
		{plain, chat.Request{Messages: call("f", "{}")}, "no tool calls"},
		{plain, chat.Request{Messages: []chat.Message{question, question}}, "turns must alternate"},
		{first, chat.Request{Messages: []chat.Message{question, {Role: chat.System}}}, "only at the start"},
	} {
		_, err := c.Prompt(t.Context(), c.Request)
		if reference.Refused(t, err, c.want); !errors.Is(err, chat.ErrInvalid) {
			t.Errorf("%v is not the request's fault", err)
		}
	}
}

func TestMessagesThatATemplateWouldDropAreKept(t *testing.T) {
	s := load(t, `{% for m in messages if m.role != 'system' or m == messages[0] %}{{ m.role }}:{{ m.content }};{% endfor %}`)
	messages := []chat.Message{{Role: chat.Developer, Content: "a"}, {Role: chat.System, Content: "b"}, question}
	if got := s.tok.Decode(must(s.Prompt(t.Context(), chat.Request{Messages: messages})).IDs); got != "system:a\n\nb;user:Is it wet?;" || messages[0].Content != "a" {
		t.Errorf("got %q, and left %v", got, messages)
	}

	s = loadHarmony(t)
	calls := chat.Message{Role: chat.Assistant, Reasoning: "r", Content: "c", ToolCalls: []chat.ToolCall{{ID: "1", Name: "f"}, {ID: "2", Name: "g"}}}
	ids := s.prompt(t, question, calls, chat.Message{Role: chat.Tool, ToolCallID: "2", Content: "G"}, chat.Message{Role: chat.Tool, ToolCallID: "1", Content: "F"}).IDs
	const between = "<|channel|>commentary json<|message|>{}<|call|><|start|>tool<|message|>"
	if got := s.tok.Decode(ids); !strings.Contains(got, "r\nc<|end|><|start|>assistant to=functions.f"+between+"F<|end|><|start|>assistant to=functions.g"+between+"G") {
		t.Errorf("got %q", got)
	}
}

func TestReasoningGoesInTheContentOfATemplateThatLooksForItThere(t *testing.T) {
	s := load(t, template("reasoning.jinja"))
	ids, _, err := s.Example(t.Context(), chat.Request{Messages: []chat.Message{question, {Role: chat.Assistant, Reasoning: "<think>", Content: "a"}}})
	if got := s.tok.Decode(ids); err != nil || !strings.Contains(got, "<think>\n<think>\n</think>\n\na") || strings.Count(controls(s.tok, ids), "<think>") != 1 {
		t.Errorf("got %q, %v", got, err)
	}
}

func TestDeepSeekV4NeedsNoTemplate(t *testing.T) {
	tok := folder(t, "config.json", `{"model_type": "deepseek_v4"}`, "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<｜User｜>", "<｜Assistant｜>", "｜DSML｜")
	s := speaker{must(chat.Load(t.Context(), tok)), tok}
	r := chat.Request{Options: map[string]json.RawMessage{"enable_thinking": []byte("true")},
		Messages: []chat.Message{{Role: chat.System, Content: "a"}, {Role: chat.User, Content: "b"}, {Role: chat.Assistant, Reasoning: "c", Content: "d"}, question}}
	const want = "<｜begin▁of▁sentence｜>a<｜User｜>b<｜Assistant｜></think>d<｜end▁of▁sentence｜><｜User｜>Is it wet?<｜Assistant｜><think>"
	if got := tok.Decode(must(s.Prompt(t.Context(), r)).IDs); got != want {
		t.Errorf("got %q", got)
	}
	r.Tools = tools
	p := must(s.Prompt(t.Context(), r))
	r.Messages = append(r.Messages, answer)
	ids, _, err := s.Example(t.Context(), r)
	if err != nil || show(s.Parse(p, ids[chat.CommonPrefix(p.IDs, ids):])) != show(answer) {
		t.Errorf("got %q, %v", tok.Decode(ids), err)
	}
}

func history(turns int) chat.Request {
	r := chat.Request{Tools: tools}
	text := strings.Repeat("if a[i] < b { think about the user } ", 25)
	for range turns {
		r.Messages = append(r.Messages, chat.Message{Role: chat.User, Content: text}, chat.Message{Role: chat.Assistant, Content: text})
	}
	return r
}

// BenchmarkPrompt sets a prompt beside the one encoding that it cannot do without.
func BenchmarkPrompt(b *testing.B) {
	s := named("GLM").load(b)
	for _, turns := range []int{1, 10, 100} {
		r := history(turns)
		text := s.tok.Decode(must(s.Prompt(b.Context(), r)).IDs)
		for name, f := range map[string]func(){
			"encode":  func() { must(s.tok.Encode(text)) },
			"prompt":  func() { must(s.Prompt(b.Context(), r)) },
			"example": func() { _, _, _ = s.Example(b.Context(), r) },
		} {
			b.Run(fmt.Sprintf("turns=%d/%s", turns, name), func(b *testing.B) {
				for b.Loop() {
					f()
				}
			})
		}
	}
}
