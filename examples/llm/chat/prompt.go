package chat

import (
	"context"
	"encoding/json"
	"slices"

	"github.com/sluice/sluice/examples/llm/chat/internal/render"
)

// A Prompt is what the model must have read before it replies.
type Prompt struct {
	IDs []int
	// Stable counts the ids before the opening of the reply, which later prompts
	// may spell differently. It is the place to snapshot recurrent state.
	Stable int

	schemas map[string]json.RawMessage // of each tool's parameters; nil if no call is expected
}

// Prompt returns the prompt for the assistant's next reply. Its cost is that of one rendering and one encoding.
func (t *Template) Prompt(ctx context.Context, r Request) (Prompt, error) {
	r, err := t.prepare(r)
	if err != nil {
		return Prompt{}, err
	}
	ids, err := t.encode(ctx, r, mode{open: true, textArguments: t.takesText})
	if err != nil {
		return Prompt{}, err
	}
	p := Prompt{IDs: ids, Stable: t.stable(ids)}
	if len(r.Tools) > 0 || !t.listsTools && t.writesCalls { // then a system message describes them
		p.schemas = map[string]json.RawMessage{}
	}
	for _, f := range r.Tools {
		p.schemas[f.Name] = f.Parameters
	}
	return p, nil
}

// stable finds the opening of the reply by its first id. Options may lengthen it, and after a tool's
// message some templates write none.
func (t *Template) stable(ids []int) int {
	const slack = 8
	for i := len(ids) - 1; len(t.opening) > 0 && i >= max(len(ids)-len(t.opening)-slack, 0); i-- {
		if ids[i] == t.opening[0] {
			return i
		}
	}
	return len(ids)
}

// encode renders a request with its texts quoted, so that only the template can make control tokens.
// Quoting may hide from the template something that it looks for. Only then is the request rendered
// as it is too, and that is used unless it would bring in a control token.
func (t *Template) encode(ctx context.Context, r Request, m mode) ([]int, error) {
	var changed []string
	quoted, err := t.render(ctx, r, m, func(text string) string {
		quoted := t.tok.Quote(text)
		if quoted != text {
			changed = append(changed, text)
		}
		return quoted
	})
	if err != nil {
		return nil, err
	}
	safe, err := t.tok.EncodeQuoted(quoted)
	if err != nil {
		return nil, invalid{err}
	}
	if !slices.ContainsFunc(changed, t.isSought) || slices.ContainsFunc(changed, t.spellsControl) {
		return safe, nil
	}
	text, err := t.render(ctx, r, m, verbatim)
	if err != nil {
		return nil, err
	}
	if plain, err := t.tok.Encode(text); err == nil && slices.Equal(t.controls(plain), t.controls(safe)) {
		return plain, nil
	}
	return safe, nil
}

func verbatim(text string) string { return text }

func (t *Template) isSought(text string) bool {
	return slices.ContainsFunc(t.sought, func(s render.Search) bool { return s.Finds(text) })
}

func (t *Template) spellsControl(text string) bool {
	ids, _ := t.tok.Encode(text)
	return slices.ContainsFunc(ids, t.tok.IsControl)
}

func (t *Template) controls(ids []int) []int {
	return slices.DeleteFunc(slices.Clone(ids), func(id int) bool { return !t.tok.IsControl(id) })
}
