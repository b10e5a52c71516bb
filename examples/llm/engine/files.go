package engine

import (
	"context"
	"sync"

	"github.com/sluice/sluice/examples/llm/chat"
	"github.com/sluice/sluice/examples/llm/sample"
	"github.com/sluice/sluice/examples/llm/tokenizer"
	"github.com/sluice/sluice/moe/checkpoint"
)

// Files is what a model's files say about text, which is enough to make prompts before any weight is
// read. It is safe for concurrent use.
type Files struct {
	ckpt *checkpoint.Checkpoint

	tok    *tokenizer.Tokenizer
	noText error // why tok is nil
	ends   []int

	sampling sample.Config
	ignored  []string

	mu       sync.Mutex
	template *chat.Template // once it has been asked for
}

// Inspect reads a checkpoint's tokenizer and sampling settings. A model whose tokenizer cannot be read
// still works with ids.
func Inspect(ckpt *checkpoint.Checkpoint) (_ *Files, err error) {
	f := &Files{ckpt: ckpt}
	if f.sampling, f.ignored, err = sample.Declared(ckpt.Path()); err != nil {
		return nil, err
	}
	if f.tok, f.noText = tokenizer.Open(ckpt.Path()); f.noText == nil {
		f.ends = f.tok.Ends()
	} else if f.ends, err = tokenizer.EndTokens(ckpt.Path()); err != nil {
		return nil, err
	}
	return f, nil
}

// Tokenizer returns the model's tokenizer, or why there is none.
func (f *Files) Tokenizer() (*tokenizer.Tokenizer, error) { return f.tok, f.noText }

// Sampling returns the model's own settings, as [sample.Declared] does.
func (f *Files) Sampling() (c sample.Config, ignored []string) { return f.sampling, f.ignored }

// Template returns the model's chat template, which the first call loads.
func (f *Files) Template(ctx context.Context) (_ *chat.Template, err error) {
	if f.noText != nil {
		return nil, f.noText
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.template == nil {
		f.template, err = chat.Load(ctx, f.tok)
	}
	return f.template, err
}

// A Prompt is what a reply follows. One that holds only IDs is continued as text is.
type Prompt struct {
	IDs []int

	template *chat.Template // nil unless it is a conversation
	rendered chat.Prompt
}

// Encode returns the prompt for a text, after one BOS token if the model wants it. The text may spell
// control tokens, so put what users write through [Files.Render].
func (f *Files) Encode(text string) (Prompt, error) {
	if f.noText != nil {
		return Prompt{}, f.noText
	}
	ids, err := f.tok.EncodePrompt(text)
	return Prompt{IDs: ids}, err
}

// Render returns the prompt for the assistant's next message in a conversation.
func (f *Files) Render(ctx context.Context, conversation chat.Request) (Prompt, error) {
	template, err := f.Template(ctx)
	if err != nil {
		return Prompt{}, err
	}
	rendered, err := template.Prompt(ctx, conversation)
	return Prompt{rendered.IDs, template, rendered}, err
}

// endsOf returns the tokens that end the reply to p.
func (f *Files) endsOf(p Prompt) []int {
	if p.template != nil {
		return p.template.Ends()
	}
	return f.ends
}

// stable counts the ids that a later prompt is likely to start with. The last is left out, since every
// prompt has to read its own for the logits.
func (p Prompt) stable() int {
	if p.template != nil {
		return min(p.rendered.Stable, len(p.IDs)-1)
	}
	return len(p.IDs) - 1
}
