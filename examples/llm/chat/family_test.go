package chat_test

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/sluice/sluice/examples/llm/chat"
	"github.com/sluice/sluice/examples/llm/tokenizer"
)

// A family is a small template that writes replies as some model does.
type family struct {
	name    string
	tokens  string // its own control tokens
	reply   string // Jinja for the message m, given its reasoning r and whether to keep that
	opening string // that the prompt gives a reply
	thinks  bool
	// generated is what the model writes for the message named answer.
	generated string
}

const (
	arguments = `{"city": "12", "days": 2, "stops": ["a <b>", "é\n"], "wet": true}`
	hermes    = `{"name": "weather", "arguments": ` + arguments + `}`

	eachCall      = `{% for c in m.tool_calls or [] %}{% set f = c.function %}`
	eachParameter = `{% for k, v in f.arguments.items() %}`
	parameter     = `{{ v if v is string else v|tojson }}`
	thinkLines    = `{{ '<think>\n' ~ r ~ '\n</think>\n\n' if keep }}`
	stops         = `["a <b>", "é\n"]`
)

var (
	tools = []chat.Function{
		{Name: "weather", Description: "Tells", Parameters: json.RawMessage(`{"properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}`)},
		{Name: "now"},
	}
	question = chat.Message{Role: chat.User, Content: "Is it wet?"}
	answer   = chat.Message{Role: chat.Assistant, Reasoning: "Hm 🦙", Content: "1 < 2", ToolCalls: []chat.ToolCall{
		{Name: "weather", Arguments: json.RawMessage(arguments)}, {Name: "now", Arguments: json.RawMessage("{}")},
	}}
)

// parameters fills a format with the key and the text of each of the arguments.
func parameters(format string) string {
	return fmt.Sprintf(strings.Repeat(format, 4), "city", "12", "days", "2", "stops", stops, "wet", "true")
}

var families = []family{
	{
		name: "Qwen3", tokens: "<tool_call> </tool_call>", thinks: true,
		reply:     thinkLines + `{{ m.content }}` + eachCall + `{{ '\n<tool_call>\n' }}{{ f|tojson }}{{ '\n' }}</tool_call>{% endfor %}`,
		generated: "<think>\nHm 🦙\n</think>\n\n1 < 2\n<tool_call>\n" + hermes + "\n</tool_call>\n<tool_call>\n" + `{"name": "now", "arguments": {}}` + "\n</tool_call>",
	},
	{
		name:      "Qwen2, whose markers are no tokens",
		reply:     `{{ m.content }}` + eachCall + `{{ '\n<tool' ~ '_call>' }}{{ f|tojson }}{{ '</tool' ~ '_call>' }}{% endfor %}{# <tool_call> #}`,
		generated: "1 < 2\n<tool_call>" + hermes + "</tool_call>\n<tool_call>" + `{"name": "now", "arguments": {}}` + "</tool_call>",
	},
	{
		name: "Qwen3.5", tokens: "<tool_call> </tool_call>", thinks: true, opening: `<think>\n`,
		reply: thinkLines + `{{ m.content }}` + eachCall + `{{ '\n\n' if loop.first else '\n' }}<tool_call><function={{ f.name }}>` + eachParameter +
			"<parameter={{ k }}>\n" + parameter + "\n</parameter>\n{% endfor %}</function></tool_call>{% endfor %}",
		generated: "Hm 🦙\n</think>\n\n1 < 2\n\n<tool_call><function=weather>" + parameters("<parameter=%s>\n%s\n</parameter>\n") +
			"</function></tool_call>\n<tool_call><function=now></function></tool_call>",
	},
	{
		name: "GLM", tokens: "<tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value> /nothink", thinks: true, opening: "<think>",
		reply: `<think>{{ r if keep }}</think>{{ m.content }}` + eachCall + `<tool_call>{{ f.name }}` + eachParameter +
			"<arg_key>{{ k }}</arg_key>\n<arg_value>" + parameter + `</arg_value>{% endfor %}</tool_call>{% endfor %}`,
		generated: "Hm 🦙</think>1 < 2<tool_call>weather" + parameters("<arg_key>%s</arg_key>\n<arg_value>%s</arg_value>") + "</tool_call><tool_call>now</tool_call>",
	},
	{
		name: "MiniMax", tokens: "<minimax:tool_call> </minimax:tool_call>", thinks: true, opening: `<think>\n`,
		reply: thinkLines + `{{ m.content }}` + eachCall + `{{ '\n<minimax:tool_call>\n' if loop.first }}<invoke name="{{ f.name }}">` + eachParameter +
			`<parameter name="{{ k }}">` + parameter + "</parameter>{% endfor %}</invoke>\n{{ '</minimax:tool_call>' if loop.last }}{% endfor %}",
		generated: "Hm 🦙\n</think>\n\n1 < 2\n<minimax:tool_call>\n<invoke name=\"weather\">" + parameters(`<parameter name="%s">%s</parameter>`) +
			"</invoke>\n<invoke name=\"now\"></invoke>\n</minimax:tool_call>",
	},
	deepSeek("DeepSeek-V3", "function<｜tool▁sep｜>%s\n```json\n%s\n```"),
	deepSeek("DeepSeek-V3.1", "%s<｜tool▁sep｜>%s"),
	{
		name: "DeepSeek-V4.1", tokens: "｜DSML｜", thinks: true, opening: "<think>",
		reply: `{{ '<think>' ~ r if keep }}</think>{{ m.content }}` + eachCall + `{{ '\n\n<｜DSML｜ calls>' if loop.first }}<｜DSML｜ invoke name="{{ f.name }}">` + eachParameter +
			`<｜DSML｜ parameter name="{{ k }}" string="{{ (v is string)|tojson }}">` + parameter +
			`</｜DSML｜ parameter>{% endfor %}</｜DSML｜ invoke>{{ '</｜DSML｜ calls>' if loop.last }}{% endfor %}`,
		generated: "Hm 🦙</think>1 < 2\n\n<｜DSML｜ calls><｜DSML｜ invoke name=\"weather\">" +
			strings.Replace(parameters(`<｜DSML｜ parameter name="%s" string="false">%s</｜DSML｜ parameter>`), "false", "true", 1) +
			`</｜DSML｜ invoke><｜DSML｜ invoke name="now"></｜DSML｜ invoke></｜DSML｜ calls>`,
	},
	{
		name: "Kimi", thinks: true,
		tokens: "<|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> <|tool_call_argument_begin|> <|tool_call_end|>",
		reply: `{{ '<think>' ~ r ~ '</think>' if keep }}{{ m.content }}` + eachCall + `{{ '<|tool_calls_section_begin|>' if loop.first }}<|tool_call_begin|>{{ c.id }}` +
			`<|tool_call_argument_begin|>{{ f.arguments if f.arguments is string else f.arguments|tojson }}<|tool_call_end|>{{ '<|tool_calls_section_end|>' if loop.last }}{% endfor %}`,
		generated: "<think>Hm 🦙</think>1 < 2<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>" + arguments +
			"<|tool_call_end|><|tool_call_begin|>functions.now:1<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>",
	},
	{
		name: "Gemma", tokens: `<|channel> <channel|> <|tool_call> <tool_call|> <|"|>`, thinks: true,
		reply: `{% macro w(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is sequence %}[{{ w(v[0]) }},{{ w(v[1]) }}]{% else %}{{ v|tojson }}{% endif %}{% endmacro %}` +
			`{{ '<|channel>thought\n' ~ r ~ '\n<channel|>' if keep }}{{ m.content }}` + eachCall + `<|tool_call>call:{{ f.name ~ '{' }}` + eachParameter +
			`{{ k }}:{{ w(v) }}{{ ',' if not loop.last }}{% endfor %}}<tool_call|>{% endfor %}`,
		generated: "<|channel>thought\nHm 🦙\n<channel|>1 < 2" + `<|tool_call>call:weather{city:<|"|>12<|"|>,days:2,stops:[<|"|>a <b><|"|>,<|"|>é` + "\n" +
			`<|"|>],wet:true}<tool_call|><|tool_call>call:now{}<tool_call|>`,
	},
	{
		name: "Granite 3", tokens: "<|tool_call|>", reply: `{{ m.content }}{# <|tool_call|> #}`,
		generated: "1 < 2<|tool_call|>[" + hermes + `, {"name": "now", "arguments": {}}]`,
	},
	{
		name: "Mixtral", tokens: "[TOOL_CALLS]",
		reply:     `{{ m.content }}` + eachCall + `{{ raise_exception('id') if c.id|length != 9 }}{{ '[TOOL_CALLS] [' if loop.first else ', ' }}{{ f|tojson }}{{ ']' if loop.last }}{% endfor %}`,
		generated: "1 < 2[TOOL_CALLS] [" + hermes + `, {"name": "now", "arguments": {}}]`,
	},
}

func deepSeek(name, call string) family {
	const begin, end = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"
	return family{
		name: name, tokens: "<｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> <｜tool▁sep｜> " + begin + " " + end,
		reply: `{{ m.content }}` + eachCall + `{{ '<｜tool▁calls▁begin｜>' if loop.first }}` + begin + fmt.Sprintf(call, "{{ f.name }}", "{{ '' + f.arguments }}") + end +
			`{{ '<｜tool▁calls▁end｜>' if loop.last }}{% endfor %}`,
		generated: "1 < 2<｜tool▁calls▁begin｜>" + begin + fmt.Sprintf(call, "weather", arguments) + end + begin + fmt.Sprintf(call, "now", "{}") + end + "<｜tool▁calls▁end｜>",
	}
}

func named(name string) family {
	for _, f := range families {
		if f.name == name {
			return f
		}
	}
	panic(name)
}

// A speaker is a template with its tokenizer.
type speaker struct {
	*chat.Template
	tok *tokenizer.Tokenizer
}

// load returns the family in a frame that lists the tools, and keeps reasoning only since the last question.
func (f family) load(t testing.TB) speaker {
	source := `{% for t in tools or [] %}{{ t|tojson }}{% for k in t.function.parameters or {} %}<{{ k }}>{% endfor %}{% endfor %}{{ motto }}` +
		`{% set seen = namespace(question=0) %}{% for m in messages %}{% if m.role == 'user' %}{% set seen.question = loop.index %}{% endif %}{% endfor %}` +
		`{% for m in messages %}<|open|>{{ m.role }}{{ m.name }}{{ m.tool_call_id }}:` +
		`{% set keep = loop.index > seen.question %}{% set r = m.reasoning_content %}{% if m.role == 'assistant' %}` + f.reply +
		`{% else %}{{ m.content }}{% endif %}<|close|>{% endfor %}{{ '<|open|>assistant:` + f.opening + `' if add_generation_prompt }}`
	return load(t, source, strings.Fields(f.tokens)...)
}

func load(t testing.TB, source string, tokens ...string) speaker {
	tok := model(t, source, tokens...)
	return speaker{must(chat.Load(t.Context(), tok)), tok}
}

func (s speaker) prompt(t testing.TB, messages ...chat.Message) chat.Prompt {
	return must(s.Prompt(t.Context(), chat.Request{Messages: messages, Tools: tools}))
}

// want returns the answer as far as the family can write it.
func (f family) want() chat.Message {
	m := answer
	if !f.thinks {
		m.Reasoning = ""
	}
	return m
}

// show writes a message as reasoning|content|calls.
func show(m chat.Message) string {
	text := m.Reasoning + "|" + m.Content + "|"
	for _, call := range m.ToolCalls {
		text += call.ID + call.Name + string(call.Arguments)
	}
	return text
}

// harmony is a template in gpt-oss's format.
const harmony = `{{ tools|tojson if tools }}{% for m in messages %}<|start|>{{ m.role }}` +
	`{% if m.thinking and (m.tool_calls or loop.last) %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}` +
	`{% if m.tool_calls %}{% set f = m.tool_calls[0].function %} to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments|tojson }}<|call|>` +
	`{% elif m.role == 'assistant' %}<|channel|>final<|message|>{{ m.content }}{{ '<|return|>' if loop.last else '<|end|>' }}` +
	`{% else %}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}`

func loadHarmony(t testing.TB) speaker {
	return load(t, harmony, "<|start|>", "<|call|>", "<|return|>", "<|constrain|>")
}
