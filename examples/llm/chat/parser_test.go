package chat_test

import (
	"encoding/json"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	"pgregory.net/rapid"

	"github.com/sluice/sluice/examples/llm/chat"
)

func (s speaker) parse(p chat.Prompt, text string) string {
	return show(s.Parse(p, must(s.tok.Encode(text))))
}

func TestAReplyIsParsedAndSentBackAsItWasGenerated(t *testing.T) {
	for _, f := range families {
		s := f.load(t)
		first := s.prompt(t, question)
		generated := must(s.tok.Encode(f.generated + "<|close|>"))
		m := s.Parse(first, generated)
		if show(m) != show(f.want()) {
			t.Errorf("%s gave %q", f.name, show(m))
		}
		read, next := slices.Concat(first.IDs, generated), s.prompt(t, question, m, chat.Message{Role: chat.Tool, Content: "yes"}).IDs
		if chat.CommonPrefix(read, next) < len(read) {
			t.Errorf("%s: after\n%q comes\n%q", f.name, s.tok.Decode(read), s.tok.Decode(next))
		}
	}
}

func TestACallThatIsCutOffIsContent(t *testing.T) {
	for _, f := range families {
		s := f.load(t)
		cut, _, _ := strings.Cut(f.generated, "days")
		_, call, _ := strings.Cut(cut, "1 < 2")
		if got, want := s.parse(s.prompt(t, question), cut), f.want().Reasoning+"|1 < 2"+call+"|"; got != want {
			t.Errorf("%s gave %q, want %q", f.name, got, want)
		}
	}
}

// The test vocabulary has few merges, so cutting a text otherwise mostly moves the ends of its tokens.
func TestHowTextFallsInTokensChangesNothing(t *testing.T) {
	all := append(slices.Clone(families), family{generated: "<|channel|>analysis<|message|>a<|end|><|start|>assistant to=functions.now<|message|>{}"})
	for _, f := range all {
		s := loadHarmony(t)
		if f.name != "" {
			s = f.load(t)
		}
		p, generated := s.prompt(t, question), must(s.tok.Encode(f.generated))
		noise := must(s.tok.Encode(" \n\n<x   "))
		rapid.Check(t, func(t *rapid.T) {
			var ids, single []int
			for range 3 {
				from := rapid.IntRange(0, len(generated)).Draw(t, "from")
				ids = slices.Concat(ids, generated[from:rapid.IntRange(from, len(generated)).Draw(t, "to")], rapid.SliceOfN(rapid.SampledFrom(noise), 0, 3).Draw(t, "noise"))
			}
			for _, id := range ids {
				if s.tok.IsControl(id) {
					single = append(single, id)
					continue
				}
				for _, b := range []byte(s.tok.Decode([]int{id})) {
					single = append(single, must(s.tok.Encode(string([]byte{b})))...)
				}
			}
			if whole, bytes := show(s.Parse(p, ids)), show(s.Parse(p, single)); whole != bytes || !utf8.ValidString(whole) {
				t.Fatalf("%q gave %q, and byte by byte %q", s.tok.Decode(ids), whole, bytes)
			}
		})
	}
}

func TestOddRepliesLoseNothing(t *testing.T) {
	for name, cases := range map[string]map[string]string{
		"Qwen3": {
			"\n<think></think>a":           "|a|",
			" a<think>b</think>\n":         "| a<think>b</think>\n|",
			"<think>\na\n\n":               "a\n\n||",
			"\n":                           "|\n|",
			"<tool_call>{a}</tool_call> b": "|<tool_call>{a}</tool_call> b|",
			`<tool_call>{"name": "f", "arguments": [1]}</tool_call>`:                `|<tool_call>{"name": "f", "arguments": [1]}</tool_call>|`,
			`<tool_call>{"name": "f", "arguments": "{\"a\":1}"}</tool_call>` + "\n": `||f{"a":1}`,
			`<tool_call>{"name": "f"}</tool_call> Done.`:                            "| Done.|f{}",
		},
		"Qwen3.5": {
			"</think><tool_call><function=f><parameter=a>\n\n</parameter> b\n\n</parameter></function></tool_call>": `||f{"a": "\n</parameter> b\n"}`,
			"</think><tool_call><function=f><parameter=a>1</function></tool_call>":                                  "|<tool_call><function=f><parameter=a>1</function></tool_call>|",
		},
		"MiniMax": {
			"</think><minimax:tool_call>\n<invoke name=\"f\"></invoke>\n<invoke name=\"g": "|\n<invoke name=\"g|f{}",
			"</think><minimax:tool_call>\n</minimax:tool_call>":                           "|<minimax:tool_call>\n</minimax:tool_call>|",
			`</think><invoke name="f"></invoke>`:                                          `|<invoke name="f"></invoke>|`,
		},
		"Gemma": {
			`<|tool_call>call:f{a:{b c:None,<|"|>d<|"|>:-1.5},e:<|"|>x:{"<|"|>}<tool_call|>`: `||f{"a": {"b c": null, "d": -1.5}, "e": "x:{\""}`,
			`<|tool_call>call:f{a:<|"|>b}<tool_call|>`:                                       `|<|tool_call>call:f{a:<|"|>b}<tool_call|>|`,
		},
		"Granite 3": {
			`<tool_call>[{"arguments": {"a": 1}, "name": "f"}] Done.`: `| Done.|f{"a": 1}`,
			"Write <tool_call> first.":                                "|Write <tool_call> first.|",
		},
	} {
		s := named(name).load(t)
		p := s.prompt(t, question)
		for text, want := range cases {
			if got := s.parse(p, text); got != want {
				t.Errorf("%s: %q gave %q, want %q", name, text, got, want)
			}
		}
	}
}

func TestChannelsAreReasoningContentAndCalls(t *testing.T) {
	s := loadHarmony(t)
	p := s.prompt(t, question)
	const think, next = "<|channel|>analysis<|message|>Hm", "<|end|><|start|>assistant"
	for text, want := range map[string]string{
		think + next + "<|channel|>final<|message|>Yes.<|return|>":                                    "Hm|Yes.|",
		think + next + think + next + "<|channel|>fin":                                                "Hm\nHm||",
		think + next + `<|channel|>commentary to=functions.now <|constrain|>json<|message|>{"a":1}`:   `Hm||now{"a":1}`,
		"<|channel|>commentary<|message|>Wait." + next + " to=functions.now<|channel|>c<|message|>{}": "|Wait.|now{}",
		"<|channel|>commentary to=functions.now<|message|>{":                                          "|<|channel|>commentary to=functions.now<|message|>{|",
		"Yes.": "|Yes.|",
	} {
		if got := s.parse(p, text); got != want {
			t.Errorf("%q gave %q, want %q", text, got, want)
		}
	}
}

func TestParametersAreTypedByTheirSchema(t *testing.T) {
	s := named("GLM").load(t)
	for _, c := range [][3]string{
		{`{"type": "string"}`, "null", `"null"`}, {`{"type": "string"}`, ` "a" `, `" \"a\" "`}, {`{"type": ["string", "null"]}`, "None", "null"},
		{`{"type": "boolean"}`, "True", "true"}, {`{"type": "integer"}`, "many", `"many"`}, {`{"enum": ["1", "2"]}`, "1", `"1"`},
		{`{"anyOf": [{"type": "string"}, {"type": "number"}]}`, "1", "1"}, {`{"$ref": "#/$defs/zip"}`, "75001", `"75001"`}, {"true", "[1.50]", "[1.50]"},
	} {
		schema := json.RawMessage(`{"$defs": {"zip": {"type": "string"}}, "properties": {"a": ` + c[0] + `}}`)
		p := must(s.Prompt(t.Context(), chat.Request{Messages: []chat.Message{question}, Tools: []chat.Function{{Name: "f", Parameters: schema}}}))
		if got := s.parse(p, "</think><tool_call>f<arg_key>a</arg_key><arg_value>"+c[1]+"</arg_value></tool_call>"); got != `||f{"a": `+c[2]+"}" {
			t.Errorf("%s under %s gave %s", c[1], c[0], got)
		}
	}
}

func TestOnlyARealTokenUnderToolsOpensACall(t *testing.T) {
	s := named("Qwen3").load(t)
	const call = `<tool_call>{"name": "now"}</tool_call>`
	if got := show(s.Parse(s.prompt(t, question), must(s.tok.EncodeQuoted(s.tok.Quote("<think>"+call))))); got != "|<think>"+call+"|" {
		t.Errorf("spelled tokens gave %q", got)
	}
	if got := s.parse(converse(s, "", "a"), call); got != "|"+call+"|" {
		t.Errorf("without tools it gave %q", got)
	}
}

func TestPartsArriveAsSoonAsTheyAreKnown(t *testing.T) {
	s := named("Kimi").load(t)
	parser := s.NewParser(s.prompt(t, question))
	for _, step := range [][2]string{
		{"<think>a", "a||"}, {"</think>b", "|b|"}, {"<|tool_calls_section_begin|><|tool_call_begin|>functions.now:0<|tool_call_argument_begin|>{}", "||"},
		{"<|tool_call_end|>", "||now{}"},
	} {
		var m chat.Message
		for _, id := range must(s.tok.Encode(step[0])) {
			d := parser.Add(id)
			m = chat.Message{Reasoning: m.Reasoning + d.Reasoning, Content: m.Content + d.Content, ToolCalls: append(m.ToolCalls, d.ToolCalls...)}
		}
		if show(m) != step[1] {
			t.Errorf("%q gave %q", step[0], show(m))
		}
	}
}
