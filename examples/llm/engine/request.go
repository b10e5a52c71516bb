package engine

import (
	"context"
	"iter"
	"slices"
	"time"
	"unicode/utf8"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/examples/llm/chat"
	"github.com/sluice/sluice/examples/llm/sample"
)

// NoTokens is the Settings.MaxTokens that reads the prompt and generates nothing.
const NoTokens = -1

// Settings say how to generate one reply. The zero value samples as the model declares, until it ends.
//
// The functions are called by the goroutine that ranges over the reply. One that is slow holds up only
// its own request, and an error or a panic in one fails only that.
type Settings struct {
	MaxTokens int            // 0 for no limit but the context
	Sampling  *sample.Config // nil for the model's own, with a new seed
	// Stop ends the reply before the first of these strings, of which no part is output. In a conversation
	// they apply to the content, and not to reasoning or tool calls.
	Stop []string

	// Logprobs asks for each token's log-probability, and TopLogprobs for so many of the likeliest tokens'
	// too. They are those of the logits after Hook, and before any bias, penalty or temperature.
	Logprobs    bool
	TopLogprobs int

	// Hook may change the logits before each choice, and rules a token out with -Inf. It is given the
	// tokens chosen so far, and may keep neither slice.
	Hook func(chosen []int, logits []float32) error
	// PromptLogits is given the logits of every position of the prompt, in order and some rows at a time.
	// The prompt is then read whole, whatever is cached.
	PromptLogits func(rows []float32) error
	// Progress is told how many of the prompt's tokens have been read.
	Progress func(done, total int)
}

// An Output is the next part of a reply. There is one for each token, and then one with the Summary.
type Output struct {
	Token *Token // nil in the last

	// These are what has become known, and may lag behind the tokens. Text is always valid UTF-8, and is
	// empty if the model has no tokenizer.
	Text      string
	Reasoning string
	ToolCalls []chat.ToolCall

	// Summary is set in the last, even beside an error, unless the request was refused.
	Summary *Summary
}

// A Token is one that was chosen.
type Token struct {
	ID      int
	End     bool             // it ends the reply, and stands for no text
	Logprob float64          // given Settings.Logprobs
	Top     []sample.Logprob // given Settings.TopLogprobs
}

// A Summary says how a reply ended, and what it took.
type Summary struct {
	Finish Finish // empty beside an error

	// Of the prompt's tokens, some were cached and the others were read. Both are 0 until all have been.
	CachedTokens, ReadTokens int
	ReadTime                 time.Duration

	Tokens     int           // that were generated
	DecodeTime time.Duration // from the first of them to the last
}

// A Finish is why a reply ended.
type Finish string

// The reasons.
const (
	EndToken    Finish = "end"
	StopString  Finish = "stop"
	MaxTokens   Finish = "length"
	FullContext Finish = "context"
)

// Complete continues a text: see [Files.Encode] and [Engine.Generate].
func (e *Engine) Complete(ctx context.Context, text string, settings Settings) iter.Seq2[Output, error] {
	return e.generate(ctx, func() (Prompt, error) { return e.files.Encode(text) }, settings)
}

// Chat writes the assistant's next message: see [Files.Render] and [Engine.Generate].
func (e *Engine) Chat(ctx context.Context, conversation chat.Request, settings Settings) iter.Seq2[Output, error] {
	return e.generate(ctx, func() (Prompt, error) { return e.files.Render(ctx, conversation) }, settings)
}

// Generate returns the reply to a prompt. Each range over it is a request, which lasts until the reply or
// ctx ends, or the loop is left. An error comes last.
//
// The engine does not wait for a slow loop, but keeps the tokens for it.
func (e *Engine) Generate(ctx context.Context, prompt Prompt, settings Settings) iter.Seq2[Output, error] {
	return e.generate(ctx, func() (Prompt, error) { return prompt, nil }, settings)
}

func (e *Engine) generate(ctx context.Context, prepare func() (Prompt, error), settings Settings) iter.Seq2[Output, error] {
	return func(yield func(Output, error) bool) {
		prompt, err := prepare()
		if err == nil {
			err = e.Check(prompt, settings)
		}
		if err != nil {
			yield(Output{}, err)
			return
		}
		e.stream(ctx, prompt, settings, yield)
	}
}

// Check returns the error, which matches [ErrInvalid], that [Engine.Generate] would refuse a request with.
func (e *Engine) Check(prompt Prompt, s Settings) error {
	vocabulary := e.Vocabulary()
	outside := func(id int) bool { return id < 0 || id >= vocabulary }
	switch n, bad := len(prompt.IDs), slices.IndexFunc(prompt.IDs, outside); {
	case n == 0:
		return invalid("the prompt is empty")
	case n > e.Context():
		return refusal{errors.Errorf("the prompt has %d tokens, but the context is %d", n, e.Context()), ErrTooLong}
	case bad >= 0:
		return invalid("token id %d is outside the vocabulary of %d tokens", prompt.IDs[bad], vocabulary)
	case s.MaxTokens < NoTokens || s.TopLogprobs < 0:
		return invalid("MaxTokens and TopLogprobs cannot be %d and %d", s.MaxTokens, s.TopLogprobs)
	case slices.ContainsFunc(s.Stop, func(stop string) bool { return stop == "" || !utf8.ValidString(stop) }):
		return invalid("a stop string is empty, or is not UTF-8")
	case len(s.Stop) > 0 && e.files.noText != nil:
		return invalid("stop strings need a tokenizer: %v", e.files.noText)
	}
	sampling := e.sampling(s)
	for id := range sampling.Bias {
		if outside(id) {
			return invalid("the logit bias has token id %d, which is outside the vocabulary of %d tokens", id, vocabulary)
		}
	}
	if err := sampling.Check(); err != nil {
		return refusal{err, ErrInvalid}
	}
	return nil
}

// A refusal is an error that matches a sentinel, without its words.
type refusal struct {
	error
	kind error
}

func (r refusal) Unwrap() error { return r.kind }

func invalid(format string, args ...any) error {
	return refusal{errors.Errorf(format, args...), ErrInvalid}
}
