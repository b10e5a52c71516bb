// Package scripted gives tests a chat model that says what they choose. Its weights are random, but some
// of its tokens are whole parts of a reply, which biases can put in order.
package scripted

import (
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/sluice/sluice/internal/testing/reference"
)

// Its tokens, after one for each byte.
const (
	Hello = 256 + iota
	Hmm
	Call // of now, with the argument zone
	Start
	Think
	EndThink
	ToolCall
	EndToolCall
	End = 319
)

const template = `{% if tools %}<|start|>tools
{{ tools|tojson }}<|endoftext|>{% endif %}
{%- for m in messages %}<|start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for call in m.tool_calls or [] %}<tool_call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments|tojson }}}</tool_call>
{%- endfor %}<|endoftext|>{% endfor %}
{%- if add_generation_prompt %}<|start|>assistant
{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}`

// Bias returns the logit biases that have the model write up to eight different tokens in turn. It must be
// greedy, with a repeat penalty of 100 on the last 8 tokens.
func Bias(ids ...int) map[int]float64 {
	bias := map[int]float64{}
	for i, id := range ids {
		bias[id] = float64(100 - 11*i)
	}
	return bias
}

// Model writes the model, and returns its folder.
func Model(t testing.TB) string {
	t.Helper()
	type added struct {
		ID      int    `json:"id"`
		Content string `json:"content"`
		Special bool   `json:"special"`
	}
	dir := filepath.Join(t.TempDir(), "scripted")
	path := filepath.Join(dir, "tokenizer.json")
	var file, model map[string]json.RawMessage
	var vocabulary map[string]int
	err := os.CopyFS(dir, os.DirFS(reference.Path(t, "models", "qwen3_moe", "hf")))
	data, errRead := os.ReadFile(path)
	if err := errors.Join(err, errRead, json.Unmarshal(data, &file), json.Unmarshal(file["model"], &model), json.Unmarshal(model["vocab"], &vocabulary)); err != nil {
		t.Fatal(err)
	}
	for text, id := range vocabulary {
		if id >= Hello && id <= EndToolCall {
			delete(vocabulary, text)
		}
	}
	vocabulary["Hello"], vocabulary["Hmm"], vocabulary[`{"name":"now","arguments":{"zone":"UTC"}}`] = Hello, Hmm, Call
	model["vocab"], model["merges"] = marshal(t, vocabulary), json.RawMessage("[]")
	file["model"], file["added_tokens"] = marshal(t, model), marshal(t, []added{
		{Start, "<|start|>", true}, {Think, "<think>", false}, {EndThink, "</think>", false},
		{ToolCall, "<tool_call>", false}, {EndToolCall, "</tool_call>", false}, {End, "<|endoftext|>", true},
	})
	if err := errors.Join(os.WriteFile(path, marshal(t, file), 0o600), os.WriteFile(filepath.Join(dir, "chat_template.jinja"), []byte(template), 0o600)); err != nil {
		t.Fatal(err)
	}
	return dir
}

func marshal[T any](t testing.TB, value T) []byte {
	data, err := json.Marshal(value)
	if err != nil {
		t.Fatal(err)
	}
	return data
}
