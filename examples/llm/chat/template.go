package chat

import (
	"cmp"
	"context"
	_ "embed"
	"slices"
	"strings"
	"time"

	"github.com/pkg/errors"

	"github.com/sluice/sluice/examples/llm/chat/internal/render"
	"github.com/sluice/sluice/examples/llm/chat/internal/reply"
	"github.com/sluice/sluice/examples/llm/tokenizer"
)

// maxTemplateBytes is several times the longest published template.
const maxTemplateBytes = 128 << 10

//go:embed deepseek4.jinja
var deepSeek4 string

// A Template is a model's way to hold a conversation. It is immutable, and so safe for concurrent use.
type Template struct {
	tok    *tokenizer.Tokenizer
	jinja  tokenizer.Template
	format *reply.Format
	sought []render.Search // those that may fail once a text is quoted
	traits
}

// Load prepares the model's template, and runs it to learn what it takes and how a reply is written.
func Load(ctx context.Context, tok *tokenizer.Tokenizer) (*Template, error) {
	t := &Template{tok: tok, jinja: tok.Template()}
	if t.jinja.Source == "" && t.jinja.ModelType == "deepseek_v4" && t.spellsControl("<｜Assistant｜>") {
		t.jinja.Source = deepSeek4
	}
	if size := len(t.jinja.Source); size == 0 {
		return nil, ErrNoTemplate
	} else if size > maxTemplateBytes {
		return nil, errors.Errorf("chat template: %d bytes exceed the limit of %d", size, maxTemplateBytes)
	}
	t.format = reply.Detect(t.jinja.Source, t.markText)
	t.sought = slices.DeleteFunc(render.Searches(t.jinja.Source), func(s render.Search) bool {
		return s.Finds(tok.Quote(s.Text)) || t.spellsControl(s.Text)
	})
	if err := t.probe(ctx); err != nil {
		return nil, err
	}
	return t, nil
}

// Ends returns the ids that end a reply: the tokenizer's, and the one that the template closes a reply with.
func (t *Template) Ends() []int { return slices.Clone(t.ends) }

func (t *Template) mentions(text string) bool { return strings.Contains(t.jinja.Source, text) }

// render runs the template on a request whose texts have passed through quote.
func (t *Template) render(ctx context.Context, r Request, m mode, quote func(string) string) (string, error) {
	variables, err := t.variables(r, m, quote)
	if err != nil {
		return "", err
	}
	text, err := render.Render(ctx, &render.Request{Source: t.jinja.Source, Variables: variables, Now: cmp.Or(r.Now, time.Now())})
	if errors.As(err, new(render.Exception)) || errors.Is(err, ErrRunaway) {
		return "", invalidf("chat template: %w", err)
	}
	return text, errors.Wrap(err, "chat template")
}
