package chat

import (
	"context"
	"slices"
	"strings"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/examples/llm/chat/internal/render"
	"github.com/sluice/sluice/examples/llm/tokenizer"
)

var (
	// ErrNoTemplate is returned for a model that has no chat template.
	ErrNoTemplate = errors.New("the model has no chat template")
	// ErrRunaway is matched by the error for a template that takes too much time or memory.
	ErrRunaway = render.ErrRunaway
)

// maxTemplateBytes is several times the longest published template.
const maxTemplateBytes = 128 << 10

// A Template is a model's way to hold a conversation. It is immutable, and so safe for concurrent use.
type Template struct {
	tok   *tokenizer.Tokenizer
	jinja tokenizer.Template
	ends  []int
}

// Load prepares the model's template, and runs it to learn how the model ends its turn.
func Load(ctx context.Context, tok *tokenizer.Tokenizer) (*Template, error) {
	t := &Template{tok: tok, jinja: tok.Template(), ends: tok.Ends()}
	if size := len(t.jinja.Source); size == 0 {
		return nil, ErrNoTemplate
	} else if size > maxTemplateBytes {
		return nil, errors.Errorf("chat template: %d bytes exceed the limit of %d", size, maxTemplateBytes)
	}
	if err := t.findEndOfTurn(ctx); err != nil {
		return nil, err
	}
	return t, nil
}

// Ends returns the ids that end a reply: the tokenizer's, and the one that the template closes a reply with.
func (t *Template) Ends() []int { return slices.Clone(t.ends) }

// findEndOfTurn takes the control token that follows a last reply or, if none does, one that is
// followed by a question. The model was trained to write it, whatever its settings name.
func (t *Template) findEndOfTurn(ctx context.Context) error {
	const reply = "8675309"
	turns := []render.Message{{Role: "user", Content: "a"}, {Role: "assistant", Content: reply}, {Role: "user", Content: "b"}}
	for n := 2; n <= len(turns); n++ {
		text, err := t.render(ctx, turns[:n], n > 2)
		if errors.Is(err, ErrRunaway) || ctx.Err() != nil {
			return err
		}
		// Other errors show in a conversation, unless the template only dislikes this one.
		before, after, _ := strings.Cut(text, reply)
		if strings.Contains(before, "<|channel|>") && strings.HasPrefix(after, "<|end|>") {
			return nil // that ends each channel, reasoning too
		}
		if ids, _ := t.tok.Encode(strings.TrimSpace(after)); len(ids) > 0 && t.tok.IsControl(ids[0]) {
			if !slices.Contains(t.ends, ids[0]) {
				t.ends = append(t.ends, ids[0])
			}
			return nil
		}
	}
	return nil
}

func (t *Template) render(ctx context.Context, messages []render.Message, openReply bool) (string, error) {
	text, err := render.Render(ctx, &render.Request{Source: t.jinja.Source, Tokens: t.jinja.Tokens, Messages: messages, OpenReply: openReply})
	return text, errors.Wrap(err, "chat template")
}
