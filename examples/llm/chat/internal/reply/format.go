// Package reply tells apart the reasoning, content and tool calls that a model writes.
//
// It reads marked text: valid UTF-8 in which [Control] stands before each control token. So a marker
// that the vocabulary has as a token is never mistaken for text that only spells it.
package reply

import (
	"encoding/json"
	"strings"
)

// Control is a byte that UTF-8 never uses.
const Control = "\xff"

func unmark(text string) string { return strings.ReplaceAll(text, Control, "") }

// A Call asks for a tool.
type Call struct {
	ID, Name  string
	Arguments json.RawMessage // an object
}

// A Pair holds the markers before and after a part of a reply. A part with no closing one lasts to the end.
type Pair struct{ Open, Close string }

// A Family names a way to write tool calls.
type Family int

// The families. Plain has no tool calls.
const (
	Plain Family = iota
	Hermes
	QwenXML
	Harmony
	GLM
	MiniMax
	DeepSeek
	DSML
	Kimi
	Gemma
	Granite
	Mistral
)

// A Format is a model's way to write a reply. Its markers are marked text.
type Format struct {
	Family  Family
	Think   Pair
	Section Pair   // around all calls
	Calls   []Pair // around each, in any of these ways
	Padding Padding
	read    func(body string, s syntax) []Call
	mark    func(string) string
}

// Padding is the white space that a template writes itself, and so belongs to no part of a reply.
type Padding struct{ BeforeReasoning, AfterReasoning, BeforeContent, BeforeCalls string }

// formats are tried in order. Each is known by a sign in the template.
var formats = []struct {
	sign string
	Format
}{
	{"<|channel|>", Format{Family: Harmony}},
	{"<|tool_call>", Format{Family: Gemma, Think: Pair{"<|channel>thought", "<channel|>"}, Calls: []Pair{{"<|tool_call>", "<tool_call|>"}}, read: readGemma}},
	{"<｜DSML｜ calls>", dsml(" ", "calls")},
	{"function_calls>", dsml("", "function_calls")},
	{"｜DSML｜", dsml("", "tool_calls")},
	{"<｜tool▁call▁begin｜>", Format{Family: DeepSeek, Section: Pair{"<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"},
		Calls: []Pair{{"<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"}}, read: readDeepSeek}},
	{"<|tool_call_begin|>", Format{Family: Kimi, Section: Pair{"<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"},
		Calls: []Pair{{"<|tool_call_begin|>", "<|tool_call_end|>"}}, read: readKimi}},
	{"<minimax:tool_call>", Format{Family: MiniMax, Section: Pair{"<minimax:tool_call>", "</minimax:tool_call>"},
		Calls: []Pair{{`<invoke name="`, "</invoke>"}}, read: readMiniMax}},
	{"<arg_key>", Format{Family: GLM, Calls: []Pair{{"<tool_call>", "</tool_call>"}}, read: readGLM}},
	{"<function=", Format{Family: QwenXML, Calls: []Pair{{"<tool_call>", "</tool_call>"}}, read: readQwenXML}},
	{"<|tool_call|>", Format{Family: Granite, Calls: []Pair{{"<|tool_call|>", ""}, {"<tool_call>", ""}}, read: readJSON}},
	{"<tool_call>", Format{Family: Hermes, Calls: []Pair{{"<tool_call>", "</tool_call>"}}, read: readJSON}},
	{"[TOOL_CALLS]", Format{Family: Mistral, Calls: []Pair{{"[TOOL_CALLS]", ""}}, read: readJSON}},
}

func dsml(gap, section string) Format {
	tag := "｜DSML｜" + gap
	return Format{Family: DSML, Section: Pair{"<" + tag + section + ">", "</" + tag + section + ">"},
		Calls: []Pair{{"<" + tag + `invoke name="`, "</" + tag + "invoke>"}},
		read:  func(body string, s syntax) []Call { return readDSML(body, tag, s) }}
}

// Detect returns the format that a template is written for. mark turns text into marked text.
func Detect(source string, mark func(string) string) *Format {
	var f Format
	for _, known := range formats {
		if strings.Contains(source, known.sign) && (known.Family != DSML || strings.Contains(source, "｜DSML｜")) {
			f = known.Format
			break
		}
	}
	if think := "<think>"; f.Think.Open == "" && (strings.Contains(source, "</think>") || mark(think) != think) {
		f.Think = Pair{think, "</think>"}
	}
	markPair := func(p Pair) Pair { return Pair{mark(p.Open), mark(p.Close)} }
	calls := make([]Pair, len(f.Calls))
	for i, p := range f.Calls {
		calls[i] = markPair(p)
	}
	f.Think, f.Section, f.Calls, f.mark = markPair(f.Think), markPair(f.Section), calls, mark
	f.Padding = Padding{BeforeReasoning: "\n", AfterReasoning: "\n", BeforeContent: "\n\n"}
	return &f
}

// syntax is what the reader of a call needs besides its text.
type syntax struct {
	mark    func(string) string
	schemas map[string]json.RawMessage // of each tool's parameters
}
