package openai

import (
	"fmt"
	"io"
	"math"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sluice/sluice/examples/llm/engine"
	"github.com/sluice/sluice/examples/llm/sample"
	"github.com/sluice/sluice/internal/testing/scripted"
)

const (
	texts = "/v1/completions"
	chats = "/v1/chat/completions"
	hi    = `"messages": [{"role": "user", "content": "hi"}]`
	tools = `"tools": [{"type": "function", "function": {"name": "now", "parameters": {"type": "object"}, "strict": false}}]`
)

func TestACompletionIsTheEnginesHoweverItIsAskedFor(t *testing.T) {
	s := open(t, Options{})
	config := sample.Config{
		Temperature: 1.5, TopK: 9, TopP: 0.9, MinP: 0.2, RepeatPenalty: 1.1, RepeatLastN: -1,
		PresencePenalty: 0.5, FrequencyPenalty: 0.3, Bias: map[int]float64{scripted.End: -100, 70: 2}, Seed: 7,
	}
	want := ""
	for out := range s.engine.Complete(t.Context(), "abc", engine.Settings{MaxTokens: 16, Sampling: &config}) {
		want += out.Text
	}
	const settings = `"temperature": 1.5, "top_k": 9, "top_p": 0.9, "min_p": 0.2, "repetition_penalty": 1.1, "presence_penalty": 0.5,
		"frequency_penalty": 0.3, "logit_bias": {"319": -100, "70": 2}, "seed": 7`
	for _, more := range []string{
		`"prompt": "abc"`, `"prompt": [ "abc" ], "model": "ALIAS"`, `"prompt": [64, 65, 66]`, `"prompt": [[64, 65, 66]]`,
		`"prompt": "abc", "n": 1, "best_of": 1, "echo": false, "user": "me", "stop": "", "suffix": null, "max_tokens": null, "anything": null`,
	} {
		a := s.post(texts, "\ufeff{"+settings+", "+more+"}\r\n")
		if c, u := a.Choices[0], a.Usage; c.Text != want || c.Finish != "length" || a.Model != "owner/name" || u.Prompt != 3 || u.Completion != 16 || u.Total != 19 || u.Details.Cached != 2 {
			t.Errorf("%s gave %+v, want %q", more, a, want)
		}
		all, done := events(s.do(texts, `{"stream": true, "stream_options": {"include_usage": true}, `+settings+", "+more+"}").Body)
		if last := all[len(all)-1]; textOf(all) != want || !done || last.Usage != a.Usage || len(last.Choices) > 0 || all[len(all)-2].Choices[0].Finish != "length" {
			t.Errorf("%s streamed %+v, want %q", more, all, want)
		}
	}
	if got := s.post(texts, `{"prompt": [64, 65, 66], "echo": true, `+settings+"}").Choices[0].Text; got != "abc"+want {
		t.Errorf("echo gave %q", got)
	}
	if a := s.post(texts, `{"prompt": "abc", "max_tokens": 0}`); a.Usage.Completion != 0 {
		t.Errorf("no tokens gave %+v", a)
	}
	if a, b := s.post(texts, `{"prompt": "abc", "temperature": 5, "top_p": 0}`), s.post(texts, `{"prompt": "abc", "temperature": 0}`); a.Choices[0].Text != b.Choices[0].Text {
		t.Errorf("a top-p of 0 gave %+v, want the greedy %+v", a, b)
	}
	for _, seed := range []string{"null", "-1"} {
		body := `{"prompt": "abc", "temperature": 5, "logit_bias": {"319": -100}, "seed": ` + seed + "}"
		if first := s.post(texts, body).Choices[0].Text; first == s.post(texts, body).Choices[0].Text {
			t.Errorf("with the seed %s, %q came twice", seed, first)
		}
	}
}

func TestAStopStringIsNeverSent(t *testing.T) {
	s := open(t, Options{})
	body := `"prompt": "12345678", "stop": ["x", "loHm"], ` + saying(scripted.Hello, scripted.Hmm, 64)
	all, _ := events(s.do(texts, `{"stream": true, `+body+"}").Body)
	if c := s.post(texts, "{"+body+"}").Choices[0]; c.Text != "Hel" || c.Finish != "stop" || textOf(all) != "Hel" {
		t.Errorf("got %+v, and streamed %q", c, textOf(all))
	}
}

func TestAChatHasReasoningAndToolCalls(t *testing.T) {
	s := open(t, Options{})
	call := saying(scripted.Think, scripted.Hmm, scripted.EndThink, scripted.ToolCall, scripted.Call, scripted.EndToolCall, scripted.End)
	c := s.post(chats, "{"+hi+", "+tools+", "+call+"}").Choices[0]
	if m := c.Message; c.Finish != "tool_calls" || m.Role != "assistant" || m.Content != nil || m.Reasoning != "Hmm" || len(m.ToolCalls) != 1 ||
		m.ToolCalls[0].ID == "" || m.ToolCalls[0].Function != (function{"now", `{"zone":"UTC"}`}) {
		t.Errorf("got %+v", c)
	}
	all, done := events(s.do(chats, `{"stream": true, "parallel_tool_calls": false, `+hi+", "+tools+", "+call+"}").Body)
	var reasoning string
	var calls []toolCall
	for _, a := range all {
		reasoning, calls = reasoning+a.Choices[0].Delta.Reasoning, append(calls, a.Choices[0].Delta.ToolCalls...)
	}
	if !done || all[0].Choices[0].Delta.Role != "assistant" || reasoning != "Hmm" || len(calls) != 1 || *calls[0].Index != 0 || all[len(all)-1].Choices[0].Finish != "tool_calls" {
		t.Errorf("streamed %+v", all)
	}
	if c := s.post(chats, `{"tool_choice": "none", `+hi+", "+tools+", "+call+"}").Choices[0]; c.Finish != "stop" || len(c.Message.ToolCalls) > 0 {
		t.Errorf("with no tool to choose: %+v", c)
	}
}

func TestAConversationReachesTheTemplateWholeAndAsText(t *testing.T) {
	s := open(t, Options{})
	tok := must(s.engine.Files().Tokenizer())
	for params, want := range map[string]string{
		hi + `, "reasoning_effort": "none"`:                         "<|start|>user\nhi<|endoftext|><|start|>assistant\n<think></think>",
		hi + `, "chat_template_kwargs": {"enable_thinking": false}`: "<|start|>user\nhi<|endoftext|><|start|>assistant\n<think></think>",
		`"messages": [{"role": "system", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
			{"role": "assistant", "content": null, "refusal": null, "reasoning_content": "r", "tool_calls": [{"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}]},
			{"role": "tool", "tool_call_id": "1", "content": "c"}]`: "<|start|>system\na\nb<|endoftext|><|start|>assistant\n<think>r</think>" +
			`<tool_call>{"name": "f", "arguments": {}}</tool_call><|endoftext|>` + "<|start|>tool\nc<|endoftext|><|start|>assistant\n",
	} {
		ids := must(tok.Encode(want))
		a := s.post(chats, `{"max_completion_tokens": 1, `+params+"}")
		cached := s.post(texts, fmt.Sprintf(`{"max_tokens": 0, "prompt": %s}`, strings.ReplaceAll(fmt.Sprint(append(ids, 0)), " ", ","))).Usage.Details.Cached
		if a.Usage.Prompt != len(ids) || cached != len(ids) || a.Usage.Completion != 1 {
			t.Errorf("%s has %+v, and %d tokens of %q", params, a.Usage, cached, want)
		}
	}
	tokens := func(text string) int {
		return s.post(chats, `{"max_tokens": 0, "messages": [{"role": "user", "content": "`+text+`"}]}`).Usage.Prompt
	}
	if n := tokens("<|start|>") - tokens(""); n != len("<|start|>") {
		t.Errorf("a user's <|start|> became %d tokens", n)
	}
}

func TestWhatClientsAddOfTheirOwnChangesNothing(t *testing.T) {
	s := open(t, Options{})
	const request = `{"seed": 1, "max_tokens": 3%s, "tools": [{"function": {"name": "f"%s}%s}], "messages": [
		{"role": "user", "content": [{"type": "text", "text": "a"%[3]s}]%s},
		{"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f"}%s}]%s}]}`
	want := s.post(chats, fmt.Sprintf(request, "", "", "", "", "", ""))
	got := s.post(chats, fmt.Sprintf(request, `.0, "prompt_cache_retention": "24h"`, `, "type": "function"`, `, "cache_control": {"type": "ephemeral"}`,
		`, "id": 7, "opts": {"visible": false}`, `, "index": 0, "extra_content": {}`,
		`, "refusal": "", "audio": null, "images": [], "annotations": [], "provider_specific_fields": {"refusal": null}`))
	if got.Usage.Total != want.Usage.Total || *got.Choices[0].Message.Content != *want.Choices[0].Message.Content {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func TestLogprobsNameEachTokenAndItsRivals(t *testing.T) {
	s := open(t, Options{})
	const halfOfE = 127 // the byte C3
	script := saying(scripted.Hello, halfOfE, scripted.End)
	chat := s.post(chats, `{"logprobs": true, "top_logprobs": 3, `+hi+", "+script+"}").Choices[0].Logprobs.Content
	if len(chat) != 2 || chat[0].Token != "Hello" || !slices.Equal(chat[1].Bytes, []int{0xC3}) || len(chat[1].Top) != 3 || !(chat[1].Logprob < 0) {
		t.Errorf("got %+v", chat)
	}
	text := s.post(texts, `{"prompt": "12345678", "logprobs": 2, `+script+"}").Choices[0].Logprobs
	if !slices.Equal(text.Tokens, []string{"Hello", `bytes:\xc3`}) || !slices.Equal(text.Offsets, []int{0, 5}) || text.Top[0]["Hello"] != text.Logprobs[0] {
		t.Errorf("got %+v", text)
	}
	greedy := s.post(chats, `{"logprobs": true, "top_logprobs": 20, "temperature": 0, "max_tokens": 1, `+hi+"}").Choices[0].Logprobs.Content[0]
	total := 0.0
	for _, l := range greedy.Top {
		total += math.Exp(l.Logprob)
	}
	if greedy.Top[0].Logprob != greedy.Logprob || !(total > 20./320 && total < 1) {
		t.Errorf("got %+v", greedy)
	}
}

func TestAParameterThatCannotBeHonouredIsA400ThatNamesIt(t *testing.T) {
	s := open(t, Options{})
	check := func(path, body, param string) {
		t.Helper()
		if got := refused(t, s.do(path, "{"+body+"}"), http.StatusBadRequest, param); got == nil || *got != param {
			t.Errorf("the error for %s is not about %s", body, param)
		}
	}
	for _, bad := range []string{
		`"n": 2`, `"temperature": -1`, `"temperature": "hot"`, `"top_p": 1.5`, `"top_k": 0.5`, `"max_tokens": -1`, `"seed": "x"`, `"stream": 1`,
		`"presence_penalty": 3`, `"logit_bias": {"320": 1}`, `"logit_bias": {"1": 101}`, `"logit_bias": {"a": 1}`, `"stop": [1]`,
		`"stop": "` + strings.Repeat("x", 2000) + `"`, `"temprature": 1`, `"Seed": 1`, `"model": 4`,
	} {
		check(texts, `"prompt": "a", `+bad, strings.Split(bad, `"`)[1])
		check(chats, hi+", "+bad, strings.Split(bad, `"`)[1])
	}
	for _, bad := range []string{
		`"prompt": null`, `"prompt": ""`, `"prompt": []`, `"prompt": ["a", "b"]`, `"prompt": [320]`, `"prompt": [1, null]`, `"prompt": {}`,
		`"stream": true, "prompt": "` + strings.Repeat("x", s.engine.Context()) + `"`,
	} {
		check(texts, bad, "prompt")
	}
	for _, bad := range []string{`"suffix": "a"`, `"best_of": 2`, `"logprobs": 21`, `"echo": true, "logprobs": 0`} {
		check(texts, `"prompt": "a", `+bad, strings.Split(bad, `"`)[1])
	}
	for _, bad := range []string{
		`"tool_choice": "required"`, `"tool_choice": {"type": "function"}`, `"response_format": {"type": "json_object"}`, `"top_logprobs": 2`,
		`"store": true`, `"audio": {}`, `"functions": []`, `"reasoning_effort": "much"`, `"chat_template_kwargs": {"messages": []}`,
	} {
		check(chats, hi+", "+bad, strings.Split(bad, `"`)[1])
	}
	for param, bad := range map[string]string{
		"messages":                    `"messages": [{"role": "wizard", "content": "a"}]`,
		"messages[0].role":            `"messages": [null]`,
		"messages[0].content":         `"messages": [{"role": "user"}]`,
		"messages[0].content[0].type": `"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]`,
		"messages[0].images":          `"messages": [{"role": "user", "content": "a", "images": ["b"]}]`,
		"messages[0].function_call":   `"messages": [{"role": "assistant", "function_call": {"name": "f"}}]`,
		"stream_options.more":         hi + `, "stream_options": {"more": 1}`,
		"tools[0].type":               hi + `, "tools": [{"type": "custom"}]`,
		"tools[0].function.strict":    hi + `, "tools": [{"function": {"name": "f", "strict": true}}]`,
	} {
		check(chats, bad, param)
	}
	check(chats, "", "messages")
	for _, body := range []string{"{", "[]", `{"prompt": "a"} x`, "{\"prompt\": \"\xe9\"}"} {
		refused(t, s.do(texts, body), http.StatusBadRequest, "the body is not")
	}
}

func TestWhatATemplateRefusesIsNamed(t *testing.T) {
	const template = `{% if reasoning_effort == "max" or mood == "bad" %}{{ raise_exception("not that") }}{% endif %}
		{%- for m in messages %}<|start|>{{ m.role }}: {{ m.content }}<|endoftext|>{% endfor %}<|start|>`
	path := scripted.Model(t)
	if err := os.WriteFile(filepath.Join(path, "chat_template.jinja"), []byte(template), 0o600); err != nil {
		t.Fatal(err)
	}
	s := openWith(t, path, Options{}, time.Minute)
	for _, bad := range []string{`"reasoning_effort": "max"`, `"chat_template_kwargs": {"mood": "bad"}, "reasoning_effort": "low"`, tools} {
		refused(t, s.do(chats, "{"+hi+", "+bad+"}"), http.StatusBadRequest, strings.Split(bad, `"`)[1]+": ")
	}
}

func TestTheOtherRoutes(t *testing.T) {
	s := open(t, Options{})
	s.post(texts, `{"prompt": "a", "max_tokens": 1}`)
	settle(s.Handler)
	for path, want := range map[string][]string{
		"/health":               {`"ok"`},
		"/v1/models":            {`"object":"list"`, `"id":"owner/name"`},
		"/v1/models/owner/name": {`"object":"model"`},
		"/metrics": {
			"\nsluice_generated_tokens_total 1\n", "\nsluice_expert_hit_ratio 1\n", "\nsluice_expert_moved_bytes_total 0\n",
			"\nsluice_first_token_seconds_count 1\n", `sluice_requests_total{route="/v1/completions",status="200"} 1`,
		},
	} {
		got := string(must(io.ReadAll(s.do(path, "").Body)))
		for _, want := range want {
			if !strings.Contains(got, want) {
				t.Errorf("%s lacks %q:\n%s", path, want, got)
			}
		}
	}
	refused(t, s.do("/v1/models/other", ""), http.StatusNotFound, `"owner/name" is`)
	refused(t, s.do(chats, `{"model": "other", `+hi+"}"), http.StatusNotFound, `"owner/name" is`)
	refused(t, s.do("/chat/completions", "{}"), http.StatusNotFound, "/v1")
	refused(t, s.do(chats, ""), http.StatusMethodNotAllowed, "POST")
}

func TestAModelWithNoTokenizerWorksInIDs(t *testing.T) {
	path := scripted.Model(t)
	if err := os.Remove(filepath.Join(path, "tokenizer.json")); err != nil {
		t.Fatal(err)
	}
	s := openWith(t, path, Options{}, time.Minute)
	if got := s.post(texts, `{"prompt": [1], `+saying(7, 8, scripted.End)+"}").Choices[0].Text; got != "7 8 " {
		t.Errorf("got %q", got)
	}
	refused(t, s.do(texts, `{"prompt": "a"}`), http.StatusBadRequest, "tokenizer")
	refused(t, s.do(texts, `{"prompt": [1], "stop": "a"}`), http.StatusBadRequest, "stop")
	refused(t, s.do(chats, "{"+hi+"}"), http.StatusBadRequest, "use /v1/completions")
}
