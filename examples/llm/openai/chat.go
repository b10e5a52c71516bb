package openai

import (
	"cmp"
	"context"
	"crypto/rand"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/examples/llm/chat"
)

func (h *Handler) chat(x *exchange, o *object) (answer func() error, err error) {
	c, conversation := h.readCall(o), readConversation(o)
	c.readLimit(o, "max_completion_tokens")
	take(o, "logprobs", &c.settings.Logprobs)
	c.readTopLogprobs(o, "top_logprobs")
	o.need(c.settings.Logprobs || c.settings.TopLogprobs == 0, "top_logprobs", "it needs logprobs to be true")
	c.oneToolCall = o.only("parallel_tool_calls", "true", "false") == "false"
	o.only("response_format", `{"type":"text"}`)
	o.only("modalities", `["text"]`)
	o.only("verbosity", `"medium"`)
	o.only("service_tier", `"auto"`, `"default"`)
	o.only("store", "false")
	o.ignore("metadata", "safety_identifier", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention")
	if err := cmp.Or(o.end(), h.checkModel(c.model)); err != nil {
		return nil, err
	}
	_, noText := h.engine.Files().Tokenizer()
	switch c.prompt, err = h.engine.Files().Render(x.Context(), conversation); {
	case noText != nil, errors.Is(err, chat.ErrNoTemplate):
		return nil, badParam("messages", "unsupported_parameter", "%v; use /v1/completions", err)
	case errors.Is(err, chat.ErrInvalid):
		return nil, badParam(h.culprit(x.Context(), conversation), "invalid_value", "%v", err)
	case err != nil:
		return nil, err
	}
	if err := h.check(c, "messages"); err != nil {
		return nil, err
	}
	w := &chatWriter{h: h, call: c}
	f := format[chatChoice]{"chatcmpl-", "chat.completion", "chat.completion.chunk", w.choice}
	return func() error { return respond(h, x, c, f) }, nil
}

// culprit names the parameter that makes the template refuse a conversation, whose options it uses up.
func (h *Handler) culprit(ctx context.Context, r chat.Request) string {
	renders := func() bool {
		_, err := h.engine.Files().Render(ctx, r)
		return err == nil
	}
	if r.Options[effortVariable] != nil {
		if delete(r.Options, effortVariable); renders() {
			return effortVariable
		}
	}
	if len(r.Options) > 0 {
		if r.Options = nil; renders() {
			return "chat_template_kwargs"
		}
	}
	if len(r.Tools) > 0 {
		if r.Tools = nil; renders() {
			return "tools"
		}
	}
	return "messages"
}

type chatChoice struct {
	Index    int           `json:"index"`
	Message  *message      `json:"message,omitempty"`
	Delta    *message      `json:"delta,omitempty"`
	Logprobs *chatLogprobs `json:"logprobs"`
	Finish   *string       `json:"finish_reason"`
}

type message struct {
	Role      chat.Role  `json:"role,omitempty"`
	Content   *string    `json:"content"`
	Reasoning string     `json:"reasoning_content,omitempty"`
	ToolCalls []toolCall `json:"tool_calls,omitempty"`
}

type toolCall struct {
	Index    *int     `json:"index,omitempty"` // in a stream
	ID       string   `json:"id"`
	Type     string   `json:"type"`
	Function function `json:"function"`
}

type function struct {
	Name      string `json:"name"`
	Arguments string `json:"arguments"`
}

type chatLogprobs struct {
	Content []chosenLogprob `json:"content"`
}

type chosenLogprob struct {
	logprob
	Top []logprob `json:"top_logprobs"`
}

type logprob struct {
	Token   string  `json:"token"`
	Logprob float64 `json:"logprob"`
	Bytes   []int   `json:"bytes"`
}

// A chatWriter makes the choices of one chat completion.
type chatWriter struct {
	h *Handler
	*call
	calls int // so far
}

func (w *chatWriter) choice(p *part) chatChoice {
	c := chatChoice{Message: w.message(p), Finish: p.finish}
	if w.stream {
		c.Message, c.Delta = nil, c.Message
	}
	if w.settings.Logprobs {
		c.Logprobs = &chatLogprobs{[]chosenLogprob{}}
	}
	for _, token := range p.tokens {
		chosen := chosenLogprob{w.logprob(token.ID, token.Logprob), []logprob{}}
		for _, other := range token.Top {
			chosen.Top = append(chosen.Top, w.logprob(other.ID, other.Logprob))
		}
		c.Logprobs.Content = append(c.Logprobs.Content, chosen)
	}
	return c
}

func (w *chatWriter) message(p *part) *message {
	m := &message{Reasoning: p.reasoning.String()}
	if p.first {
		m.Role = chat.Assistant
	}
	if p.text.Len() > 0 || p.first && len(p.calls) == 0 {
		m.Content = new(p.text.String())
	}
	for _, call := range p.calls {
		c := toolCall{ID: "call_" + rand.Text(), Type: "function", Function: function{call.Name, string(call.Arguments)}}
		if w.stream {
			c.Index = new(w.calls)
		}
		m.ToolCalls, w.calls = append(m.ToolCalls, c), w.calls+1
	}
	return m
}

func (w *chatWriter) logprob(id int, value float64) logprob {
	text := w.h.spell(id)
	l := logprob{nameToken(text), value, make([]int, len(text))}
	for i := range l.Bytes {
		l.Bytes[i] = int(text[i])
	}
	return l
}
