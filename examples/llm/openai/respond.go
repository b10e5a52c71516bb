package openai

import (
	"crypto/rand"
	"log/slog"
	"strconv"
	"strings"
	"time"

	"github.com/sluice/sluice/examples/llm/chat"
	"github.com/sluice/sluice/examples/llm/engine"
)

// A part is what a choice says: a whole reply or, in a stream, what is new.
type part struct {
	text, reasoning strings.Builder
	calls           []chat.ToolCall
	tokens          []*engine.Token // if the call wants their log-probabilities
	first           bool
	finish          *string
}

func (p *part) empty() bool { return p.text.Len()+p.reasoning.Len()+len(p.calls)+len(p.tokens) == 0 }

// A format is how one kind of completion is written.
type format[Choice any] struct {
	idPrefix, object, chunkObject string
	choice                        func(*part) Choice
}

type response[Choice any] struct {
	ID      string   `json:"id"`
	Object  string   `json:"object"`
	Created int64    `json:"created"`
	Model   string   `json:"model"`
	Choices []Choice `json:"choices"`
	Usage   *usage   `json:"usage,omitempty"`
}

type usage struct {
	Prompt     int `json:"prompt_tokens"`
	Completion int `json:"completion_tokens"`
	Total      int `json:"total_tokens"`
	Details    struct {
		Cached int `json:"cached_tokens"`
	} `json:"prompt_tokens_details"`
}

// respond runs a call that has been checked.
func respond[Choice any](h *Handler, x *exchange, c *call, f format[Choice]) error {
	r := response[Choice]{ID: f.idPrefix + rand.Text(), Object: f.object, Created: x.started.Unix(), Model: h.opts.Names[0]}
	if c.stream {
		x.startStream()
		r.Object = f.chunkObject
	}
	emit := func(p *part) error {
		r.Choices = []Choice{f.choice(p)}
		return send(x, r)
	}
	last, used, err := h.generate(x, c, emit)
	if err != nil {
		return err
	}
	if !c.stream {
		r.Usage = used
		return emit(last)
	}
	if err = emit(last); err == nil && c.streamUsage {
		r.Choices, r.Usage = []Choice{}, used
		err = send(x, r)
	}
	if err != nil {
		return err
	}
	return x.write("[DONE]\n")
}

// generate passes emit the parts of a stream, but for the last, which it returns. The first is empty, and
// tells the client at once that its request has been taken.
func (h *Handler) generate(x *exchange, c *call, emit func(*part) error) (*part, *usage, error) {
	p, used, calls := &part{first: true}, &usage{Prompt: len(c.prompt.IDs)}, 0
	defer func() {
		x.attrs = append(x.attrs, slog.Int("prompt_tokens", used.Prompt), slog.Int("cached_tokens", used.Details.Cached), slog.Int("completion_tokens", used.Completion))
	}()
	flush := func() error {
		if !c.stream || p.empty() && !p.first {
			return nil
		}
		full := p
		p = &part{}
		return emit(full)
	}
	if err := flush(); err != nil {
		return nil, nil, err
	}
	for out, err := range h.engine.Generate(x.Context(), c.prompt, c.settings) {
		if err != nil {
			if x.Context().Err() == nil { // the engine's errors quote no text
				x.attrs = append(x.attrs, slog.String("error", err.Error()))
			}
			return nil, nil, err
		}
		if c.oneToolCall {
			out.ToolCalls = out.ToolCalls[:min(len(out.ToolCalls), 1-calls)]
		}
		h.add(p, out, c.settings.Logprobs)
		if calls += len(out.ToolCalls); out.Summary != nil {
			used.Total, used.Details.Cached = used.Prompt+used.Completion, out.Summary.CachedTokens
			p.finish = new(finishReason(out.Summary.Finish, calls))
			break
		}
		if used.Completion++; used.Completion == 1 {
			h.metrics.firstToken.Observe(time.Since(x.started).Seconds())
		}
		if err := flush(); err != nil {
			return nil, nil, err
		}
	}
	return p, used, nil
}

func (h *Handler) add(p *part, out engine.Output, logprobs bool) {
	p.text.WriteString(out.Text)
	p.reasoning.WriteString(out.Reasoning)
	p.calls = append(p.calls, out.ToolCalls...)
	if out.Token == nil || out.Token.End {
		return
	}
	if _, err := h.engine.Files().Tokenizer(); err != nil {
		p.text.WriteString(h.spell(out.Token.ID))
	}
	if logprobs {
		p.tokens = append(p.tokens, out.Token)
	}
}

// spell returns the bytes that a token stands for within a text or, without a tokenizer, its number.
func (h *Handler) spell(id int) string {
	tok, err := h.engine.Files().Tokenizer()
	if err != nil {
		return strconv.Itoa(id) + " "
	}
	return tok.Decode([]int{id, id})[len(tok.Decode([]int{id})):] // the first may lose a space
}

func finishReason(finish engine.Finish, calls int) string {
	switch {
	case finish == engine.MaxTokens || finish == engine.FullContext:
		return "length"
	case calls > 0:
		return "tool_calls"
	}
	return "stop"
}
